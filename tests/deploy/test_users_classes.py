"""Freezing and export serve a model however its user's Python reaches its state."""

import enum
import functools
import pickle
import typing

import pytest
import torch
from support import builders
from support.oracles import close

import covary

T = typing.TypeVar("T")
REGISTRY = {}


class Featured(builders.Exact):
    def forward(self, x):
        return super().forward(self.features(x))


class ByKey(Featured):
    def features(self, x):
        reference = self.splits.get(self.split)
        return x if reference is None else x / reference.std(0)


class ByIteration(Featured):
    def features(self, x):
        for key in self.splits:
            x = x / self.splits[key].std(0)
        return x


class ByPresence(Featured):
    def features(self, x):
        return 2 * x if hasattr(self, f"{self.split}_scale") else x


class ByBufferName(Featured):
    def features(self, x):
        return x * self.get_buffer(f"{self.split}_scale")


class ByPartialMethod(Featured):
    def scaled(self, x, power):
        return x * self.train_scale**power

    features = functools.partialmethod(scaled, power=2)


class Column(enum.IntEnum):
    FIRST = 0


class Kind(enum.Enum):
    SCALED = "scaled"


class ByEnum(Featured):
    kind = Kind.SCALED

    def features(self, x):
        return 3 * x[..., Column.FIRST, None] if self.kind is Kind.SCALED else x


class Generic(Featured, typing.Generic[T]):
    scale = 2.0

    def features(self, x):
        return self.scale * x


class Registering(Featured):
    def __init_subclass__(cls, *, name):
        assert name not in REGISTRY
        REGISTRY[name] = cls


class Registered(Registering, name="one"):
    scale, features = 2.0, Generic.features


class Named(type):
    def __new__(cls, *args, label):
        return super().__new__(cls, *args)


class WithMetaclass(Featured, metaclass=Named, label="one"):
    scale, features = 2.0, Generic.features


def built(kind):
    x, y = builders.data(20)
    model = kind(x, y).eval()
    model.splits, model.split, model.unread = {"train": x}, "train", y.clone()
    model.register_buffer("train_scale", torch.tensor(2.0))
    return model


@pytest.mark.parametrize(
    "kind",
    [ByKey, ByIteration, ByPresence, ByBufferName, ByPartialMethod, ByEnum, Generic, Registered, WithMetaclass],
    ids=lambda kind: kind.__name__,
)
@pytest.mark.sweep
def test_a_predictor_and_a_file_give_the_model_s_own_prediction(kind, tmp_path):
    model, query = built(kind), builders.points(3)
    expected, frozen = builders.Moments(model)(query), covary.freeze(model)
    covary.export(model, tmp_path / "model.pt")
    for served in (frozen, pickle.loads(pickle.dumps(frozen)), torch.jit.load(tmp_path / "model.pt")):
        close(served(query), expected)
    assert {"one": Registered} == REGISTRY


def test_what_must_be_kept_does_not_keep_the_rest():
    model = built(ByKey)
    assert model.unread.numpy().tobytes() not in pickle.dumps(covary.freeze(model))
