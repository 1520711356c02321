"""Fitting with two real processes on loopback."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from support import job
from support.job import Exact, Variational, data, result, sgpr, vecchia
from support.oracles import close
from support.resuming import assert_identical

import covary

forks = pytest.mark.skipif(sys.platform != "linux", reason="the job forks, and names Linux's loopback interface")


def run(*command):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run([sys.executable, *map(str, command)], env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The job runs once, however many workers share these tests."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "jobs"
    record = folder.with_suffix(".json")
    with FileLock(folder.with_suffix(".lock")):
        if not record.exists():
            folder.mkdir()
            done = run(job.__file__, folder)
            record.write_text(json.dumps([done.stdout, done.stderr]))
    stdout, stderr = json.loads(record.read_text())
    assert len([*folder.glob("*.pt")]) == 4, stderr
    seen = [torch.load(folder / f"first-{rank}.pt") | torch.load(folder / f"second-{rank}.pt") for rank in range(2)]
    return SimpleNamespace(seen=seen, folder=folder, exits=[*map(int, stdout.split())], stderr=stderr)


def assert_alike(found, expected):
    assert found["report"] == pytest.approx(expected["report"], rel=1e-7)
    close(found["parameters"], expected["parameters"], 1e-6)
    close(found["prediction"], expected["prediction"], 1e-6)


@forks
@pytest.mark.parametrize("name", ["sgpr", "known noise", "vecchia"])
def test_two_processes_give_one_process_s_objective_and_gradient(jobs, name):
    model = vecchia() if name == "vecchia" else sgpr(known=name == "known noise")
    expected = job.slope(model, covary.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
    for seen in jobs.seen:
        close(seen[f"{name} slope"], expected, 1e-10)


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
def test_no_process_holds_or_is_sent_more_of_a_large_table_than_a_sample(jobs):
    assert [seen["summarized"]["held"] for seen in jobs.seen] == [83, 37]
    assert sum(seen["summarized"]["sent"] for seen in jobs.seen) == 30


@forks
def test_shards_that_are_never_gathered_give_the_fit_and_the_posterior_of_all_the_rows(jobs, set_sizes):
    set_sizes(SHARED_SAMPLE_ROWS=30)
    plain, known = ALONE["sgpr"](), ALONE["known noise"]()
    for seen in (each["summarized"] for each in jobs.seen):
        for name, expected in ("fit", plain), ("copies", plain), ("known noise", known):
            assert_alike(seen[name], expected)
        whole, x = sgpr(), data()[0][:5] + 0.01
        covary.fit(whole, max_iterations=1)  # for the noise floor, which is no parameter
        torch.nn.utils.vector_to_parameters(seen["again"]["parameters"], whole.parameters())
        close(
            seen["slope"], torch.autograd.grad(whole(moving := x.clone().requires_grad_()).mean.sum(), moving)[0], 1e-7
        )
        with torch.no_grad():
            expected, fantasy = whole(x), whole.get_fantasy_model(x + 0.1, torch.ones(5))(x)
            close(seen["again"]["prediction"], torch.stack([expected.mean, expected.variance]), 1e-7)
            close(seen["exported"][0], expected.mean, 1e-7)
            close(seen["fantasy"][0], fantasy.mean, 1e-7)


@forks
@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("unfinished", "did not finish"),
        ("gradient", "no gradient"),
        ("evidence", "evidence"),
        ("changed", "out of date"),
    ],
)
def test_what_needs_the_other_shards_rows_is_refused(jobs, name, words):
    assert all(words in seen["summarized"][name] for seen in jobs.seen)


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
