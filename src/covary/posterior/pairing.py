"""The covariance between test and training points, from a ``forward`` that only ever sees one set at a time.

Usually both sets give the same expression, and the leaves are paired by position. A ``forward`` that returns an opaque
matrix, or lets rows influence each other, must be run on both sets joined. A probe finds out which it is.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto

import torch
from torch import Tensor

from covary._runtime.capture import capturing, static_shape, unwrapped
from covary._runtime.tensors import broadcast_shapes
from covary.covariance import Anchor, Covariance, NotPairable, anchors_of, pair
from covary.distributions import MultivariateNormal

FORWARD_ERRORS = (ValueError, RuntimeError, IndexError, AssertionError)

Forward = Callable[..., MultivariateNormal]
Prior = tuple[MultivariateNormal, Covariance]
"""The prior at test points, and their covariance with the training points."""


class Route(Enum):
    """How to get the covariance between test and training points from a ``forward``, cheapest first."""

    PAIRED = auto()
    """``forward`` runs on the test points alone, and its leaves are paired with the stored training features."""
    JOINED = auto()
    """The matrix is opaque, but a test point's prior does not depend on the others, so they can come in blocks."""
    COUPLED = auto()
    """Rows influence each other, as under batch norm, so all test points are joined at once."""


def paired(forward: Forward, anchors: Sequence[Anchor], inputs: Sequence[Tensor]) -> Prior:
    """Run ``forward`` on the test points alone, and pair each leaf with its stored training features."""
    prior = forward(*inputs)
    covariance, cross = pair(prior.lazy_covariance, anchors)
    return prior.with_moments(prior.loc, covariance), cross


def joined(forward: Forward, train_inputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Prior:
    """Run ``forward`` on the training and test points concatenated, and slice the result."""
    joint = forward(*[join(old, new) for old, new in zip(train_inputs, inputs, strict=True)])
    known = static_shape(train_inputs[0])[-2]
    # A plain normal may have several rows for each point too.
    count = known * (joint.outputs_per_point if capturing() else joint.loc.shape[-1] // (known + inputs[0].shape[-2]))
    train, test = slice(0, count), slice(count, None)
    return joint.with_moments(
        joint.loc[..., test], joint.lazy_covariance.submatrix(test, test)
    ), joint.lazy_covariance.submatrix(test, train)


def join(first: Tensor, second: Tensor) -> Tensor:
    """Two sets of points ``[..., n, d]`` as one, with their batches broadcast."""
    batch = broadcast_shapes(first.shape[:-2], second.shape[:-2])
    return torch.cat([first.expand(*batch, -1, -1), second.expand(*batch, -1, -1)], -2)


def choose_route(forward: Forward, prior: MultivariateNormal, train_inputs: Sequence[Tensor]) -> Route:
    """The cheapest route that agrees with joining on a few probe points."""
    probes = list(_probes(forward, train_inputs))
    try:
        anchors = anchors_of(prior.lazy_covariance)
        if all(agree(_moments(paired(forward, anchors, inputs)), expected) for inputs, expected in probes):
            return Route.PAIRED
    except (NotPairable, ValueError):  # batch norm, for one, refuses a single row
        pass
    inputs, together = probes[-1]
    alone = _moments(joined(forward, train_inputs, [x[..., :1, :] for x in inputs]))
    (mean, covariance, cross), rows = together, prior.outputs_per_point
    independent = agree(alone, [mean[..., :rows], covariance[..., :rows, :rows], cross[..., :rows, :]])
    return Route.JOINED if independent else Route.COUPLED


def _probes(forward: Forward, train_inputs: Sequence[Tensor]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Test inputs, each with its moments by joining: one training row, then rows inside and outside their range."""
    count = train_inputs[0].shape[-2]
    inside = [torch.cat([x.narrow(-2, row, 1) for row in (count // 2, 0, count - 1)], -2) for x in train_inputs]
    single = [x[..., :1, :] for x in inside]
    yield single, _moments(joined(forward, train_inputs, single))
    # Outside its range a forward may rightly fail, as a logarithm or an index does.
    for keep_integers in (False, True):
        mixed = [
            torch.cat([rows, outside(x, 2, keep_integers)], -2) for rows, x in zip(inside, train_inputs, strict=True)
        ]
        with suppress(*FORWARD_ERRORS):
            moments = _moments(joined(forward, train_inputs, mixed))
            if all(unwrapped(moment).isfinite().all() for moment in moments):
                yield mixed, moments
                return
    yield inside, _moments(joined(forward, train_inputs, inside))


def outside(points: Tensor, ranges: int, keep_integers: bool) -> Tensor:
    """Two points ``[..., 2, d]``, beyond each end of the points' range by ``ranges`` times its width.

    With ``keep_integers``, integer-valued columns stay at the ends of their range, as they may serve as indices.
    """
    low, high = points.amin(-2, keepdim=True), points.amax(-2, keepdim=True)
    ends = torch.cat([low, high], -2)
    if points.dtype == torch.bool:
        return ends
    # On a GPU a bad index is a fatal assertion, not an exception.
    kept = (points == points.round()).all(-2, keepdim=True) & (keep_integers or points.device.type != "cpu")
    return torch.where(kept, ends, ends + ranges * torch.cat([low - high, high - low], -2))


def _moments(prior: Prior) -> list[Tensor]:
    test, cross = prior
    return [test.loc, test.lazy_covariance.to_dense(), cross.to_dense()]


def agree(found: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Whether two lists of tensors have the same shapes, and the same values up to rounding."""
    for a, b in zip(found, expected, strict=True):
        tolerance = torch.finfo(b.dtype).eps ** 0.6 * b.abs().amax(-1, keepdim=True)
        if a.shape != b.shape or not unwrapped((a - b).abs() <= tolerance).all():
            return False
    return True
