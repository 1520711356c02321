"""A fit resumes from its own checkpoint, and refuses any other."""

import json
import zipfile

import pytest
import torch
from support.job import Exact, Variational, at_call, data, raising, result, sgpr, vecchia
from support.resuming import assert_identical, interrupted_at_write

import covary
from covary.errors import CheckpointError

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
    "restarts": (lambda: Exact(*data(slice(40))), {"restarts": 2, "max_iterations": 6}, (3, 5, 4)),
    "stages": (vecchia, {"max_iterations": 4}, (2, 4, 2)),
    "list": (Pair, {"max_iterations": 5}, (2, 3, 3)),
    "variational": (sampled, {"batch_size": 50, "max_iterations": 30}, (10, 11, 4)),
}


@pytest.mark.parametrize("name", RESUMABLE)
@pytest.mark.sweep
def test_a_fit_that_is_stopped_again_and_again_ends_as_an_unbroken_one(name, tmp_path):
    build, options, stops = RESUMABLE[name]
    given, path = data() if name == "variational" else (), tmp_path / "fit"
    expected = result(build(), *given, **options)
    for writes in stops:
        with interrupted_at_write(writes):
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
    stored = """best best_point best_state box centers errors evaluations first_value history information is_assigned
        is_direct jitter model opening outcomes own_best points progress scales stage"""
    assert (contents["version"], sorted(contents["fits"][0]["state"])) == (2, stored.split())
    with zipfile.ZipFile(checkpoint, "w") as archive:
        archive.writestr("fit.json", json.dumps(contents | {"version": 3}))
    assert_refused(checkpoint, "version 3")


def test_a_checkpoint_that_cannot_be_written_fails_before_the_fit(tmp_path):
    with at_call(1, raising(AssertionError)), pytest.raises(FileNotFoundError, match="folder"):
        covary.fit(Exact(*data()), checkpoint=tmp_path / "missing" / "fit")
