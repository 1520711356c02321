"""Fitting with two real processes on loopback, and resuming from checkpoints."""

import json
import os
import signal
import subprocess
import sys
import zipfile
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import job
from support.job import Exact, Variational, at_call, data, raising, result, sgpr, vecchia
from support.oracles import close

import covary
from covary.errors import CheckpointError

forks = pytest.mark.skipif(sys.platform != "linux", reason="the job forks, and names Linux's loopback interface")


def run(*command):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, *map(str, command)], env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    done = run(job.__file__, folder)
    assert len([*folder.glob("*.pt")]) == 4, done.stderr
    seen = [torch.load(folder / f"first-{rank}.pt") | torch.load(folder / f"second-{rank}.pt") for rank in range(2)]
    return SimpleNamespace(seen=seen, folder=folder, exits=[*map(int, done.stdout.split())], stderr=done.stderr)


def assert_identical(found, expected):
    assert found["report"] == expected["report"]
    assert torch.equal(found["parameters"], expected["parameters"])
    assert torch.equal(found["prediction"], expected["prediction"])


def assert_alike(found, expected):
    assert found["report"] == pytest.approx(expected["report"], rel=1e-7)
    close(found["parameters"], expected["parameters"], 1e-6)
    close(found["prediction"], expected["prediction"], 1e-6)


@forks
@pytest.mark.parametrize("build", [sgpr, vecchia])
def test_two_processes_give_one_process_s_objective_and_gradient(jobs, build):
    model = build()
    expected = job.slope(model, covary.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
    for seen in jobs.seen:
        close(seen[f"{build.__name__} slope"], expected, 1e-10)


@forks
def test_unequal_shards_give_the_elbo_of_all_the_data_and_its_gradient(jobs):
    model, (x, y) = Variational(), data()
    value = covary.mlls.VariationalELBO(model.likelihood, model, len(y))(model(x), y)
    expected = torch.cat([t.flatten() for t in (value, *torch.autograd.grad(value, [*model.parameters()]))])
    for seen in jobs.seen:
        close(seen["variational slope"], expected, 1e-10)


def fitted_twice():
    model = sgpr()
    covary.fit(model, max_iterations=5)
    return result(model, max_iterations=2)


ALONE = {
    "sgpr": lambda: result(sgpr(), max_iterations=5),
    "sgpr again": fitted_twice,
    "known noise": lambda: result(sgpr(known=True), max_iterations=5),
    "vecchia": lambda: result(vecchia(), max_iterations=3),
    "variational": lambda: result(Variational(), *data(), max_iterations=5),
    "variational copies": lambda: result(Variational(), *data(), max_iterations=5),
    "variational start": lambda: result(Variational(started=False), *data(), max_iterations=2),
    "dense": lambda: result(Exact(*data()), max_iterations=3),
}


@forks
@pytest.mark.parametrize("name", ALONE)
def test_every_process_ends_with_the_model_that_one_would_fit_to_all_the_data(jobs, name):
    assert_identical(*(seen[name] for seen in jobs.seen))
    assert_alike(jobs.seen[0][name], ALONE[name]())


@forks
def test_every_process_freezes_the_posterior_of_all_the_shards(jobs):
    for seen in jobs.seen:
        close(seen["frozen"][0], seen["sgpr"]["prediction"][0])


@forks
def test_rank_0_says_when_the_work_is_not_split(jobs):
    assert [sum("cannot be split" in text for text in seen["warnings"]) for seen in jobs.seen] == [1, 0]


@forks
def test_processes_that_opt_out_fit_their_own_models(jobs):
    for seen, rows in zip(jobs.seen, job.SHARDS, strict=True):
        assert not seen["started early"]
        assert_alike(seen["apart"], result(Exact(*data(rows)), max_iterations=3))


@forks
@pytest.mark.parametrize("name", ["bad step", "bad factor", "tiny shard"])
def test_processes_stay_in_step_when_one_cannot_take_a_step(jobs, name):
    assert_identical(*(seen[name] for seen in jobs.seen))
    assert jobs.seen[0][name]["prediction"].isfinite().all()


@forks
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("NaN in sgpr", ["NanError", "train_targets"]),
        ("NaN in variational", ["NanError", "targets y"]),
        ("bug", ["KeyError", "a bug"]),
        ("dense shards", ["different data", "distributed=False"]),
        ("vecchia shards", ["different data", "Vecchia"]),
        ("other models", ["differ in their models", "distributed=False"]),
        ("other options", ["restarts is 0 on process 0 and 1 on process 1"]),
    ],
)
def test_an_error_reaches_every_process(jobs, name, words):
    assert all(word in seen[name] for word in words for seen in jobs.seen), [seen[name] for seen in jobs.seen]


@forks
def test_a_job_killed_midway_resumes_to_the_same_result(jobs):
    assert jobs.exits == [1, -signal.SIGKILL, 0, 0]
    assert "lost touch with the others" in jobs.stderr
    assert [path.name for path in jobs.folder.glob("checkpoint-*")] == ["checkpoint-0"]
    for seen in jobs.seen:
        assert_identical(seen["resumed"], seen["unbroken"])
        assert 5 < seen["steps"] <= 12  # of 30: the kill came after 18


@forks
@pytest.mark.slow
def test_torchrun_needs_nothing_of_the_script(tmp_path):
    where = "--master-addr", "127.0.0.1", "--master-port", job.free_port()
    done = run("-m", "torch.distributed.run", "--nproc-per-node", 2, *where, job.__file__, tmp_path)
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        assert_alike(torch.load(tmp_path / f"torchrun-{rank}.pt"), ALONE["sgpr"]())


# Checkpoints, in one process.


class Pair(covary.models.IndependentModelList):
    def __init__(self):
        super().__init__(Exact(*data(slice(40))), Exact(*data(slice(40, 80))))

    def __call__(self, x):
        return self.models[1](x)


def sampled():
    """Its likelihood draws random numbers at each step, and its q(u) has a stand-in during the fit."""

    class Sampled(covary.likelihoods.Likelihood):
        def forward(self, function_samples):
            return torch.distributions.Normal(function_samples, 0.3)

    model = Variational(covary.variational.NaturalVariationalDistribution)
    model.likelihood = Sampled()
    return model


RESUMABLE = {
    "restarts": (lambda: Exact(*data(slice(40))), {"restarts": 2, "max_iterations": 6}, (12, 9, 8)),
    "stages": (vecchia, {"max_iterations": 4}, (11, 6, 3)),
    "list": (Pair, {"max_iterations": 5}, (11, 8, 12)),
    "variational": (sampled, {"batch_size": 50, "max_iterations": 30}, (10, 11, 4)),
}


@pytest.mark.parametrize("name", RESUMABLE)
def test_a_fit_that_is_stopped_again_and_again_ends_as_an_unbroken_one(name, tmp_path):
    build, options, stops = RESUMABLE[name]
    given, path = data() if name == "variational" else (), tmp_path / "fit"
    expected = result(build(), *given, **options)
    for evaluations in stops:
        stop = [*[mock.DEFAULT] * evaluations, KeyboardInterrupt]
        with mock.patch("tqdm.tqdm.update", side_effect=stop), pytest.raises(KeyboardInterrupt):
            covary.fit(build(), *given, checkpoint=path, checkpoint_every=0, **options)
        assert path.exists()
    for _ in range(2):  # the second finds it finished
        assert_identical(result(build(), *given, checkpoint=path, **options), expected)
    assert [*tmp_path.iterdir()] == [path]


@pytest.fixture
def checkpoint(tmp_path):
    covary.fit(Exact(*data(slice(30))), max_iterations=2, checkpoint=tmp_path / "fit")
    return tmp_path / "fit"


def assert_refused(path, words, model=None, **options):
    model, before = model or Exact(*data(slice(30))), path.read_bytes()
    start = [p.clone() for p in model.parameters()]
    with pytest.raises(CheckpointError, match=words):
        covary.fit(model, **{"max_iterations": 2, "checkpoint": path} | options)
    assert path.read_bytes() == before
    assert all(map(torch.equal, start, model.parameters()))


def test_the_checkpoint_of_another_fit_is_refused_and_left_intact(checkpoint):
    assert_refused(checkpoint, "other options: seed", seed=1)
    assert_refused(checkpoint, "other data", Exact(*data(slice(1, 31))))
    assert_refused(checkpoint, "another model", sgpr(slice(30)))
    rough, shifted = Exact(*data(slice(30))), Exact(*data(slice(30)))
    rough.kernel.base_kernel.nu = 0.5
    assert_refused(checkpoint, "nu differs", rough)
    shifted.mean.register_forward_hook(lambda module, inputs, output: output + 1)
    assert_refused(checkpoint, "the objective at the same parameters", shifted)


def test_a_damaged_checkpoint_is_refused_and_left_intact(checkpoint):
    whole = checkpoint.read_bytes()
    flipped = whole[:40] + bytes([whole[40] ^ 1]) + whole[41:]
    for contents in whole[: len(whole) // 2], whole[:-1], flipped, b"", b"notes":
        checkpoint.write_bytes(contents)
        assert_refused(checkpoint, "damaged")


def test_a_checkpoint_is_json_and_raw_numbers_with_a_version(checkpoint):
    with zipfile.ZipFile(checkpoint) as archive:
        contents = json.loads(archive.read("fit.json"))
    # Whoever changes these names must raise the version, and go on reading this one.
    stored = "best best_point best_state box evaluations first_value history jitter model opening outcomes points"
    assert (contents["version"], sorted(contents["fits"][0]["state"])) == (
        1,
        [*stored.split(), "progress", "scales", "stage"],
    )
    with zipfile.ZipFile(checkpoint, "w") as archive:
        archive.writestr("fit.json", json.dumps(contents | {"version": 2}))
    assert_refused(checkpoint, "version 2")


def test_a_checkpoint_that_cannot_be_written_fails_before_the_fit(tmp_path):
    with at_call(1, raising(AssertionError)), pytest.raises(FileNotFoundError, match="folder"):
        covary.fit(Exact(*data()), checkpoint=tmp_path / "missing" / "fit")
