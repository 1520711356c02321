"""`make gpu-check`: the CUDA tests, then a race against GPyTorch whose table goes into docs/performance.md.

It keeps to ten minutes: the tests are stopped after five, and no race starts after nine. With ``--device cpu`` it is a
rehearsal at small sizes, which writes to a copy of the page under build/.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import gpytorch
import sparse_steps
import torch
from common import HEADER, Ratio, markdown, matern_model, problem, race
from headline import PAGE, hardware, with_section
from training_step import stepper
from variational import svgp

import covary

ROOT = PAGE.parents[1]
TEST_SECONDS, LAST_START_SECONDS, RACE_SECONDS = 300, 540, 3

Work = Callable[[], Any]
"""One library's side of a race. It returns what the two must agree on."""


def exact_step(gp: Any, place: dict[str, Any], count: int, batch: int = 0) -> Work:
    return stepper(gp, count, batch=batch, **place)


def svgp_step(gp: Any, place: dict[str, Any], count: int, inducing: int, batch: int = 0) -> Work:
    x, y = (tensor.to(**place) for tensor in problem(count))
    points = problem(inducing * max(batch, 1), seed=1)[0]
    model = svgp(gp, points.view(batch, inducing, -1) if batch else points).to(**place)
    model(x)  # starts q(u), at the prior with some noise
    model.variational_strategy._variational_distribution.variational_mean.data.fill_(0.1)
    objective = gp.mlls.VariationalELBO(model.likelihood, model, num_data=10 * count)
    return sparse_steps.stepper(model, lambda *args: objective(*args).sum(), x, y)


def sgpr_step(gp: Any, place: dict[str, Any], count: int, inducing: int) -> Work:
    x, y = (tensor.to(**place) for tensor in problem(count))
    model = matern_model(gp, x, y)
    model.covar_module = gp.kernels.InducingPointKernel(model.covar_module, x[:inducing].clone(), model.likelihood)
    return sparse_steps.stepper(model, gp.ExactMarginalLogLikelihood(model.likelihood, model), x, y)


def prediction(gp: Any, place: dict[str, Any], queries: int, count: int) -> Work:
    x, y, query = (tensor.to(**place) for tensor in (*problem(count), problem(queries, seed=1)[0]))
    model = matern_model(gp, x, y).eval()

    def moments() -> list[torch.Tensor]:
        with torch.no_grad(), gpytorch.settings.fast_pred_var(), gpytorch.settings.max_cholesky_size(10**6):
            found = model(query)
            return [found.mean, found.variance]

    return moments


# The largest come last, so that a slow GPU loses only those.
RACES: list[tuple[str, Callable[..., Work], list[int], torch.dtype]] = [
    ("Exact step, {:,} points", exact_step, [1000], torch.float64),
    ("Exact step, {:,} points in each of {} models", exact_step, [500, 64], torch.float64),
    ("SVGP step, {:,} points, {:,} inducing", svgp_step, [4096, 1000], torch.float32),
    ("SVGP step, {:,} points, {:,} inducing in each of {} models", svgp_step, [1024, 128, 40], torch.float32),
    ("Prediction, {:,} from {:,}", prediction, [10, 2000], torch.float64),
    ("Prediction, {:,} from {:,}", prediction, [10_000, 2000], torch.float64),
    ("SGPR step, {:,} points, {:,} inducing", sgpr_step, [100_000, 500], torch.float64),
    ("Exact step, {:,} points", exact_step, [4000], torch.float64),
    ("Exact step, {:,} points", exact_step, [10_000], torch.float32),
    ("Exact step, {:,} points", exact_step, [10_000], torch.float64),
]


def raced(name: str, sides: list[Work], dtype: torch.dtype, seconds: float) -> Ratio:
    """The two sides' times, once they are seen to agree."""
    ours, theirs = (side() for side in sides)
    pairs = (
        [(ours[key], theirs[key]) for key in theirs] if isinstance(theirs, dict) else [*zip(ours, theirs, strict=True)]
    )
    tolerance = (1e-2 if dtype == torch.float32 else 1e-6) * max(expected.abs().max().item() for _, expected in pairs)
    for found, expected in pairs:
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, msg=lambda text: f"{name}: {text}")
    return Ratio(name, "GPyTorch, Cholesky", *race(dict(zip(("ours", "theirs"), sides, strict=True)), seconds).values())


def rows(device: str, began: float) -> Iterator[list[object]]:
    for title, build, counts, dtype in RACES:
        counts = [max(count // 16, 2) for count in counts] if device == "cpu" else counts
        name = f"{title.format(*counts)}, {str(dtype).removeprefix('torch.')}"
        row: list[object] = [name, "not run: out of time", "", "", ""]
        if time.monotonic() - began < LAST_START_SECONDS:
            place = {"device": device, "dtype": dtype}
            try:
                sides = [build(gp, place, *counts) for gp in (covary, gpytorch)]
                row = raced(name, sides, dtype, 0 if device == "cpu" else RACE_SECONDS).cells()
            except torch.OutOfMemoryError:
                row[1] = "not run: out of memory"
            sides = []
            torch.cuda.empty_cache()
        print(*row, sep=" | ", flush=True)
        yield row


def run_tests(device: str) -> None:
    """The tests that need CUDA have it in their names. A rehearsal takes the CPU's side of two that run on both."""
    chosen = ["-k", "cuda or from_a_gpu"] if device != "cpu" else ["tests/devices", "-k", "autocast and cpu and sgpr"]
    try:
        done = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "", *chosen], cwd=ROOT, timeout=TEST_SECONDS)
    except subprocess.TimeoutExpired:
        sys.exit(f"The tests did not finish in {TEST_SECONDS} s, so there was no race.")
    if done.returncode:
        sys.exit("The tests failed, so there was no race.")


def main(device: str) -> None:
    began = time.monotonic()
    if device != "cpu" and not torch.cuda.is_available():
        sys.exit(
            f"gpu-check needs a CUDA GPU, and torch {torch.__version__} finds none here. Nothing was run or written.\n"
            "To rehearse it at small sizes, run: make gpu-check DEVICE=cpu"
        )
    run_tests(device)
    lines = "\n".join(markdown(HEADER, [*rows(device, began)]))
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "gpytorch"))
    text = with_section("cuda", f"Measured on {hardware(device)}, with {versions}. The tests passed there.\n\n{lines}")
    page = ROOT / "build" / "gpu-check-rehearsal.md" if device == "cpu" else PAGE
    page.parent.mkdir(exist_ok=True)
    page.write_text(text)
    print(f"Wrote {page.relative_to(ROOT)} after {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="CUDA_VISIBLE_DEVICES picks the GPU")
    main(parser.parse_args().device)
