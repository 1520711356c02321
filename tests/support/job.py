"""What each process of a job does in test_distributed.py. It writes what it saw, and the tests judge that.

``python job.py FOLDER`` forks two jobs of two processes, since importing takes longer than all their work. The first
ends with one process killed, and the second resumes. Under torchrun it is one process of a job that fits once.
"""

import copy
import gc
import multiprocessing
import os
import signal
import socket
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch

import covary
from covary import kernels, likelihoods, variational
from covary._runtime import processes, sizes
from covary.solvers.vecchia import loops
from covary.training.distributed import shards
from covary.training.distributed.shards import divided
from covary.training.stochastic.stepper import Stepper

SHARDS = slice(0, 83), slice(83, None)
EVERYTHING = slice(None)


def data(rows=EVERYTHING):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(120, 2, generator=generator)
    return x[rows], ((4 * x).sin().sum(-1) + 0.1 * torch.randn(120, generator=generator))[rows]


class _Parts:
    calls, on_call = 0, None

    def forward(self, x):
        _Parts.calls += 1
        if _Parts.on_call is not None:
            _Parts.on_call()
        return covary.distributions.MultivariateNormal(self.mean(x), self.kernel(x))


def at_call(count, action):
    """Act in the middle of a model's forward, that many calls from now."""
    due = _Parts.calls + count
    return mock.patch.object(_Parts, "on_call", lambda: action() if _Parts.calls == due else None)


def raising(error):
    return mock.Mock(side_effect=error)


class Exact(_Parts, covary.models.ExactGP):
    def __init__(self, x, y, solver=None, likelihood=None):
        super().__init__(x, y, likelihood or likelihoods.GaussianLikelihood(), solver)
        self.mean = covary.means.ConstantMean()
        prior = covary.priors.GammaPrior(3.0, 6.0)
        self.kernel = kernels.ScaleKernel(kernels.MaternKernel(ard_num_dims=2, lengthscale_prior=prior))


def sgpr(rows=EVERYTHING, known=False):
    noise = likelihoods.FixedNoiseGaussianLikelihood(torch.linspace(0.01, 0.1, 120)[rows], True) if known else None
    model = Exact(*data(rows), likelihood=noise)
    model.kernel = kernels.InducingPointKernel(model.kernel, data()[0][:8], model.likelihood)
    return model


def vecchia(rows=EVERYTHING):
    return Exact(*data(rows), covary.solvers.Vecchia(6))


class Variational(_Parts, covary.models.ApproximateGP):
    """If it is ``started``, nothing is left at its default, so the first step of `fit` is taken from here."""

    def __init__(self, kind=variational.CholeskyVariationalDistribution, started=True):
        super().__init__(variational.VariationalStrategy(self, data()[0][:8], kind(8, mean_init_std=0)))
        floor = covary.constraints.GreaterThan(1e-4) if started else None
        self.mean, self.likelihood = covary.means.ZeroMean(), likelihoods.GaussianLikelihood(noise_constraint=floor)
        self.kernel = kernels.RBFKernel(lengthscale_prior=covary.priors.GammaPrior(3.0, 6.0))
        if started:
            self.kernel.lengthscale, self.likelihood.noise = 0.4, 0.2


def result(model, *args, **options):
    report = covary.fit(model, *args, **options)
    with torch.no_grad():
        prediction = model(data()[0][:5] + 0.01)
        return {
            "report": (report.objective, report.evaluations, report.iterations, report.converged),
            "parameters": torch.cat([p.flatten() for p in model.parameters()]),
            "prediction": torch.stack([prediction.mean, prediction.variance]),
        }


def slope(model, objective):
    value = objective(model(*model.train_inputs), model.train_targets)
    return torch.cat([t.flatten() for t in (value.detach(), *torch.autograd.grad(value, [*model.parameters()]))])


def shared_slope(model):
    usual = covary.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    with processes.across_processes(), divided(model, usual) as (objective, _):
        found = slope(model, objective)
        processes.all_reduce_sum([found])
        return found / processes.rank_and_size()[1]


def first_variational_slope(rows):
    model, seen = Variational(), []
    with mock.patch.object(Stepper, "step", lambda _: seen.extend(-p.grad.flatten() for p in model.parameters())):
        report = covary.fit(model, *data(rows), max_iterations=1)
    return torch.cat([torch.tensor([report.objective]), *seen])


def failure(*args, **options):
    try:
        covary.fit(*args, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def minibatches(rank, **options):
    return result(Variational(), *data(SHARDS[rank]), batch_size=32, max_iterations=30, **options)


def refusal(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)


def without_gathering(own, folder):
    """Fits of more rows than every process is sent."""
    seen, x = {}, data()[0][:5] + 0.01
    with (
        mock.patch.object(sizes, "SHARED_SAMPLE_ROWS", 30),
        mock.patch.object(shards, "all_gather_rows", wraps=shards.all_gather_rows) as gather,
    ):
        seen["fit"], seen["copies"] = result(model := sgpr(own), max_iterations=5), result(sgpr(), max_iterations=5)
        seen["again"] = result(model, max_iterations=2)
        seen["known noise"] = result(sgpr(own, known=True), max_iterations=5)
        with at_call(12, raising(KeyError("a bug"))):
            failure(unfinished := sgpr(own))
    seen["held"], seen["sent"] = len(model.train_targets), max(len(call.args[0]) for call in gather.call_args_list)
    with torch.no_grad():
        fantasy = model.get_fantasy_model(x + 0.1, torch.ones(5))
    covary.export(model, path := folder / f"sgpr-{own.start}.script.pt")
    seen["exported"], seen["fantasy"] = (torch.stack([*f(x)]) for f in (torch.jit.load(path), covary.freeze(fantasy)))
    path.unlink()
    seen["unfinished"] = refusal(lambda: unfinished.eval()(x))
    moving = x.clone().requires_grad_()
    (seen["slope"],) = torch.autograd.grad(model(moving).mean.sum(), moving)
    seen["gradient"] = refusal(lambda: model(x).mean.sum().backward())
    seen["evidence"] = refusal(lambda: covary.fit(copy.deepcopy(model), distributed=False))
    model.likelihood.noise = 1.01 * model.likelihood.noise
    seen["changed"] = refusal(lambda: model(x))
    return seen


def first_job(rank, folder):
    own, seen = SHARDS[rank], {}
    seen["apart"] = result(Exact(*data(own)), max_iterations=3, distributed=False)
    seen["started early"] = torch.distributed.is_initialized()

    model = sgpr(own)
    model.kernel.inducing_points.data += rank  # rank 0's are the start
    seen["sgpr"] = result(model, max_iterations=5)
    seen["frozen"] = torch.stack([*covary.freeze(model)(data()[0][:5] + 0.01)])
    seen["sgpr again"] = result(model, max_iterations=2)
    seen["known noise"] = result(sgpr(own, known=True), max_iterations=5)
    seen["summarized"] = without_gathering(own, folder)
    seen["vecchia"] = result(vecchia(), max_iterations=3)
    seen["variational"] = result(Variational(), *data(own), max_iterations=5)
    seen["variational copies"] = result(Variational(), *data(), max_iterations=5)
    seen["tiny shard"] = result(
        Variational(), *data((slice(117), slice(117, None))[rank]), batch_size=16, max_iterations=8
    )
    seen["variational start"] = result(Variational(started=False), *data(own), max_iterations=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen["dense"] = result(Exact(*data()), max_iterations=3)
    seen["warnings"] = [str(warning.message) for warning in caught]

    seen["sgpr slope"], seen["vecchia slope"] = shared_slope(sgpr(own)), shared_slope(vecchia())
    seen["known noise slope"] = shared_slope(sgpr(own, known=True))
    seen["variational slope"] = first_variational_slope(own)

    x, y = data(own)
    spoilt = sgpr(own)
    spoilt.train_targets[3] = y[3] = torch.nan if rank else 0
    seen["NaN in sgpr"], seen["NaN in variational"] = failure(spoilt), failure(Variational(), x, y)
    seen["dense shards"], seen["vecchia shards"] = failure(Exact(*data(own))), failure(vecchia(own))
    seen["other models"] = failure(sgpr() if rank else Exact(*data()))
    seen["other options"] = failure(sgpr(own), restarts=rank)
    with at_call(35 * rank, raising(KeyError("a bug"))):
        seen["bug"] = failure(sgpr(own))
    with at_call(20 * rank, raising(covary.errors.NotPSDError("a bad step"))):
        seen["bad step"] = result(Variational(), *data(own), max_iterations=24)
    sum_up = loops.add_conditionals
    effects = [covary.errors.NotPSDError("a bad step") if rank and i == 10 else mock.DEFAULT for i in range(999)]
    with mock.patch.object(loops, "add_conditionals", wraps=sum_up, side_effect=effects):
        seen["bad factor"] = result(vecchia(), max_iterations=3)

    seen["unbroken"] = minibatches(rank)
    torch.save(seen, folder / f"first-{rank}.pt")
    with at_call(26 * rank, lambda: os.kill(os.getpid(), signal.SIGKILL)):
        minibatches(rank, checkpoint=folder / f"checkpoint-{rank}", checkpoint_every=0)


def second_job(rank, folder):
    torch.distributed.init_process_group("gloo")
    with mock.patch.object(Stepper, "step", autospec=True, side_effect=Stepper.step) as step:
        resumed = minibatches(rank, checkpoint=folder / f"checkpoint-{rank}")
    torch.save({"resumed": resumed, "steps": step.call_count}, folder / f"second-{rank}.pt")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _as_rank(job, rank, port, folder):
    signal.alarm(240)  # a hang must not outlive the test
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    torch.manual_seed(rank)
    job(rank, folder)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    folder = Path(sys.argv[1])
    if "RANK" in os.environ:
        rank = int(os.environ["RANK"])
        torch.save(result(sgpr(SHARDS[rank]), max_iterations=5), folder / f"torchrun-{rank}.pt")
        sys.exit()
    torch.optim.Adam([torch.zeros(1)])  # so that each fork need not import what these do
    assert callable(covary.freeze)
    gc.freeze()
    for job in first_job, second_job:
        port, fork = free_port(), multiprocessing.get_context("fork")
        workers = [fork.Process(target=_as_rank, args=(job, rank, port, folder)) for rank in range(2)]
        for process in workers:
            process.start()
        for process in workers:
            process.join()
        print(*(process.exitcode for process in workers))
