"""The working tree beside an earlier commit, on the work of `make bench` and a live model's predictions.

Each side runs in a process of its own, and they take turns, so a slow spell of the machine hits both.
Usage: ``python benchmarks/against_commit.py COMMIT [--only TEXT]``.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from functools import partial
from io import BytesIO
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from common import DATA, machine, matern_model, problem, splits, table

ROOT = Path(__file__).resolve().parents[1]
Work = Callable[[], object]


def workloads() -> dict[str, Callable[[], Work]]:
    """How to set up each piece of work, with whichever covary is first on the path."""
    import sparse_steps
    from training_step import deep, stepper, sum_and_product

    import covary

    def predictor(n: int, m: int, frozen: bool) -> Work:
        model, query = matern_model(covary, *problem(n)).eval(), problem(m, seed=1)[0]
        return torch.no_grad()(partial(covary.freeze(model), query) if frozen else lambda: model(query).variance)

    def sparse(build: Callable[..., sparse_steps.Setup], dtype: torch.dtype) -> Work:
        return sparse_steps.stepper(*build(covary, *(tensor.to(dtype) for tensor in problem(sparse_steps.POINTS))))

    def whole_fit() -> None:
        x, y, query, _ = map(torch.from_numpy, splits("concrete")[0])
        model = matern_model(covary, x, y)
        covary.fit(model, progress=False)
        with torch.no_grad():
            model(query)

    def acquisition() -> Work:
        from botorch.acquisition import LogExpectedImprovement

        from covary.botorch import StandardSurrogate

        (x, y), query = problem(100), problem(8, seed=1)[0].unsqueeze(-2).requires_grad_()
        value = LogExpectedImprovement(StandardSurrogate(x, y.unsqueeze(-1)), y.max())
        return lambda: torch.autograd.grad(value(query).sum(), query)

    return {
        **{f"Exact step, {n:,} points": partial(stepper, covary, n) for n in (100, 500, 2000, 4000)},
        "Sum-and-product kernel, 2,000": partial(stepper, covary, 2000, build=sum_and_product),
        "Deep kernel, 2,000": partial(stepper, covary, 2000, build=deep),
        "Float32, 2,000": partial(stepper, covary, 2000, dtype=torch.float32),
        "16 models of 200 points": partial(stepper, covary, 200, batch=16),
        "Frozen prediction, 1 from 500": partial(predictor, 500, 1, True),
        "Frozen prediction, 1,000 from 2,000": partial(predictor, 2000, 1000, True),
        **{
            f"{name}, {dtype}": partial(sparse, build, getattr(torch, dtype))
            for name, build, _ in sparse_steps.CASES
            for dtype in ("float32", "float64")
        },
        **({"Whole fit on concrete": lambda: whole_fit} if DATA.is_dir() else {}),
        "Live prediction, 1 from 500": partial(predictor, 500, 1, False),
        "LogEI and its gradient, 8 from 100": acquisition,
    }


def serve(source: Path, pipe: Connection) -> None:
    """Answer each name with the times of one turn at that work."""
    sys.path.insert(0, str(source))
    setups, current = workloads(), None
    pipe.send(list(setups))
    for name in iter(pipe.recv, None):
        if name != current:
            current, work = name, setups[name]()
            work()
        times: list[float] = []
        while sum(times) < 0.2:
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
        pipe.send(times)


def row(name: str, pipes: list[Connection], seconds: float) -> list[object]:
    times: list[list[float]] = [[], []]
    rounds = 0
    while rounds < 4 or sum(map(sum, times)) < seconds:
        for side in (0, 1) if rounds % 2 else (1, 0):
            time.sleep(0.03)  # until the other side's threads have stopped spinning
            pipes[side].send(name)
            times[side] += pipes[side].recv()
        rounds += 1
    before, now = (1e3 * statistics.median(samples) for samples in times)
    return [name, f"{before:.4g}", f"{now:.4g}", f"{now / before - 1:+.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", default="", help="time only the work whose name holds this text")
    parser.add_argument("--seconds", type=float, default=4.0, help="the least time for each piece of work")
    options = parser.parse_args()
    archive = subprocess.check_output(["git", "archive", options.commit, "src"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
        context, pipes = multiprocessing.get_context("spawn"), []
        for source in (Path(folder) / "src", ROOT / "src"):
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(source, theirs), daemon=True).start()
            theirs.close()  # so that a worker's failure ends the wait for it
            pipes.append(ours)
        names, _ = (pipe.recv() for pipe in pipes)
        rows = (row(name, pipes, options.seconds) for name in names if options.only in name)
        table(machine(), ["work", f"{options.commit}, ms", "now, ms", "change"], rows)
        for pipe in pipes:
            pipe.send(None)


if __name__ == "__main__":
    main()
