"""Checking a conversion: a float64 copy of the source is converted too, and the two must predict alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import chain, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covary._runtime.copying.copier import Copier
from covary._runtime.copying.origins import derives_from, parts_of
from covary._runtime.randomness import generators
from covary._runtime.tensors import as_points, float64_device
from covary.compat.conversion.quantities import PROBE_COUNT, Quantity, differences, likelihood_outputs, predictions
from covary.compat.conversion.reference import float64_sums, kept_rows, reference_for, with_dynamic_grids
from covary.compat.conversion.translator import ADVICE, Translator, conversion_error
from covary.deploy.probing import probe_points
from covary.errors import ConversionError
from covary.models import GP, ExactGP, IndependentModelList
from covary.models.serving import serving

Roots = dict[str, Any]
"""The "model", the "likelihood" or both."""

# Tolerances, relative to a quantity's scale: the usual one, and the largest that ill-conditioning can justify.
_IN_FLOAT64, _IN_FLOAT32 = (1e-8, 1e-4), (1e-4, 1e-2)
_ROUNDINGS = 20
# A forward may rightly fail beyond its data or between whole numbers, and GPyTorch's at a repeated point.
_PLACES = (("on", "between", "beyond"), ("between", "beyond"), ("on", "between"), ("between",), ("on",))
_KNOWN_DIFFERENCES = {
    "AdditiveGridInterpolationVariationalStrategy": "GPyTorch mixes the features of different points.",
    "GridKernel": "GPyTorch takes a grid's axes in reverse, and as evenly spaced.",
    "InducingPointKernel": "Over a kernel of your own, covary adds more jitter to nearly dependent inducing points.",
}


class _Subject(NamedTuple):
    """One model or likelihood to check, identified by its position so that it can be found in any copy of the roots."""

    root: str
    translator: type[Translator]
    positions: tuple[int, ...] = ()
    """In a list of models, and in any list inside that."""

    def within(self, roots: Roots) -> Any:
        return reduce(lambda listed, i: listed.models[i], self.positions, roots[self.root])

    def conversion_error(self, roots: Roots, reason: str) -> ConversionError:
        return conversion_error(self.root + "".join(f".models.{i}" for i in self.positions), self.within(roots), reason)

    def quantities(self, roots: Roots, points: list[Tensor], observed: bool) -> list[Quantity]:
        likelihood: Any = roots.get("likelihood")
        if self.root == "likelihood":
            members = getattr(likelihood, "likelihoods", [likelihood])
            return [found for each in members for found in likelihood_outputs(each, points, _like(roots))]
        model = self.within(roots)
        for i in self.positions:
            likelihood = likelihood.likelihoods[i] if hasattr(likelihood, "likelihoods") else None
        likelihood = getattr(model, "likelihood", None) if likelihood is None else likelihood
        with float64_sums(model):
            return predictions(model, likelihood if observed else None, points)


def verify(roots: Roots, twins: Roots, given: list[Tensor], translator: type[Translator]) -> None:
    """Check each model among the ``roots``, or else the likelihood. ``given`` are the user's example inputs."""
    if "model" not in roots:
        _check(_Subject("likelihood", translator), roots, given, points_first=False)
        return
    for subject in _models(_Subject("model", translator), twins):
        source, twin = subject.within(roots), subject.within(twins)
        if not (known := _example_points(twin, given)):
            advice = "Pass some: covary.from_gpytorch(model, example=x)."
            raise subject.conversion_error(roots, f"it holds no inputs at which to check the result.\n{advice}")
        takes_points = isinstance(twin, GP) or derives_from(source, "gpytorch", "Kernel", "Mean")
        _check(subject, roots, known, points_first=not takes_points)


def _models(subject: _Subject, twins: Roots) -> Iterator[_Subject]:
    """The subject itself, or each member if it is a list of models."""
    if isinstance(twin := subject.within(twins), IndependentModelList):
        for i in range(len(twin.models)):
            yield from _models(subject._replace(positions=(*subject.positions, i)), twins)
    else:
        yield subject


def _example_points(twin: Any, given: list[Tensor]) -> list[Tensor]:
    """An exact GP's training inputs, or else the user's examples, or else the inducing points."""
    own, targets = serving(twin).example_data() if isinstance(twin, GP) else (None, None)
    if own and isinstance(twin, ExactGP):
        own = [x[..., kept_rows(own, targets), :] for x in own]
    elif given:
        return given
    return list(own) if own and own[0].numel() else given


def _check(subject: _Subject, roots: Roots, known: list[Tensor], points_first: bool) -> None:
    """Compare the subject with its twin, under the first of the `_attempts` in which the source itself runs."""
    failure: Exception | None = None
    for dtype, observed, places in _attempts(roots):
        points = _probes(Copier(dtype)(known), points_first, places) if known else []
        try:
            reference = reference_for(roots, dtype)
            # A first call may draw features, or start a variational distribution.
            subject.quantities(reference, points, observed=False)
            expected = subject.quantities(reference, points, observed)
            if not all(quantity.value.isfinite().all() for quantity in expected):
                raise ValueError("its predictions are not finite")
        except Exception as error:
            failure = error
        else:
            return _compare(subject, reference, points, observed, expected)
    raise subject.conversion_error(
        roots,
        f"the source itself fails, so there is nothing to check against. {type(failure).__name__}: {failure}\n"
        "It must predict in eval mode from positional inputs alone. If it takes others than it holds, pass example=.",
    ) from failure


def _attempts(roots: Roots) -> Iterator[tuple[torch.dtype | None, bool, Sequence[str]]]:
    """Each dtype, whether to apply the likelihood, and where to probe. The strictest check comes first.

    The looser ones exist because a forward may work in float32 alone, and a likelihood may take further arguments.
    """
    device = _like(roots).device
    dtypes = [torch.float64, None] if float64_device(device) == device else [None]
    # The check fixes a dynamic grid, and in its outermost cells GPyTorch does not interpolate.
    dynamic = any(getattr(module, "grid_is_dynamic", False) for root in roots.values() for module in root.modules())
    return product(dtypes, (True, False), [places for places in _PLACES if not (dynamic and "beyond" in places)])


def _like(roots: Roots) -> Tensor:
    """A tensor with the dtype and device of the roots."""
    tensors = (tensor for root in roots.values() for tensor in chain(root.parameters(), root.buffers()))
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros((), dtype=torch.float64))


def _probes(known: list[Tensor], points_first: bool, places: Sequence[str]) -> list[Tensor]:
    """Test points like the ``known`` ones.

    Those lie along dimension -2, or with ``points_first`` along dimension 0, as images do.
    """
    rows = [x.detach().reshape(len(x), -1) if points_first else as_points(x.detach()) for x in known]
    count = PROBE_COUNT + (rows[0].shape[-2] == PROBE_COUNT)  # or GPyTorch would add the training points' known noise
    points = probe_points(rows, count, places, spare_whole=True)
    return (
        [x.reshape(count, *like.shape[1:]) for x, like in zip(points, known, strict=True)] if points_first else points
    )


def _compare(
    subject: _Subject, reference: Roots, points: list[Tensor], observed: bool, expected: list[Quantity]
) -> None:
    """Convert the reference, and raise a `ConversionError` unless its twin predicts the ``expected`` quantities."""
    translator = subject.translator(with_dynamic_grids(reference))
    twins, root = translator.translate(), next(iter(reference.values()))
    read = partial(subject.quantities, points=points, observed=observed)

    def refused(reason: str, suspects: Sequence[Any] = ()) -> ConversionError:
        part = _first_mismatch(root, translator, as_points(points[0])) if points else None
        part = next(iter(suspects), None) if part is None else part
        causes = [
            cause for name, cause in _KNOWN_DIFFERENCES.items() if suspects and derives_from(part, "gpytorch", name)
        ]
        reason = "\n".join([reason, *causes, ADVICE])
        return (
            subject.conversion_error(reference, reason) if part is None else translator.conversion_error(part, reason)
        )

    try:
        errors = differences(read(twins), expected)
    except Exception as error:
        cause = str(error) if isinstance(error, ConversionError) else f"{type(error).__name__}: {error}"
        raise refused(f"its code does not run on covary. {cause}") from error
    for share, limit, quantity in zip(errors, _allowed(reference, read, expected, errors), expected, strict=True):
        if share > limit:
            reason = f"the {quantity.name} differs by {share:.1e} of its scale, where {limit:.0e} is allowed."
            raise refused(reason, parts_of([root], "gpytorch", *_KNOWN_DIFFERENCES))


def _allowed(
    reference: Roots, read: Callable[[Roots], list[Quantity]], expected: list[Quantity], errors: list[float]
) -> list[float]:
    """The tolerance for each quantity.

    For an ill-conditioned model it grows with the change that perturbing the parameters by rounding errors causes.
    """
    usual, most = _IN_FLOAT64 if all(quantity.value.dtype == torch.float64 for quantity in expected) else _IN_FLOAT32
    allowed = [usual] * len(expected)
    if parts_of(reference.values(), "gpytorch", "CiqVariationalStrategy"):
        # GPyTorch has no exact path for that strategy, and with a natural distribution gives only the variances.
        allowed = [torch.inf if "covariance" in quantity.name else most for quantity in expected]
    for trial in range(3):
        if all(error <= limit for error, limit in zip(errors, allowed, strict=True)):
            break
        own = differences(read(_perturbed(reference, trial)), expected)
        allowed = [max(limit, min(_ROUNDINGS * error, most)) for limit, error in zip(allowed, own, strict=True)]
    return allowed


def _perturbed(reference: Roots, seed: int) -> Roots:
    """A copy with each parameter moved at random by a few units in the last place."""
    perturbed = Copier()(reference)
    for generator in generators(*[each.device for each in torch.nn.ModuleDict(perturbed).parameters()]):
        generator.manual_seed(seed)
    for parameter in torch.nn.ModuleDict(perturbed).parameters():
        step = 4 * torch.finfo(parameter.dtype).eps * torch.randn_like(parameter)
        parameter.add_((step * parameter.abs().clamp_min(1)).nan_to_num(0, 0, 0))
    return reference_for(perturbed, None)  # last, since the matrices that it caches must be perturbed too


def _first_mismatch(source: torch.nn.Module, twin_of: Callable[[Any], Any], x: Tensor) -> Any:
    """The innermost kernel or mean that disagrees with its twin by itself, if there is one."""
    for module in reversed(list(source.modules())):
        if derives_from(module, "gpytorch", "Kernel", "Mean") and (sample := _sample(module, x)):
            points, expected = sample
            try:
                if not torch.allclose(twin_of(module)(points).to_dense(), expected, rtol=1e-7, atol=1e-8):
                    return module
            except Exception:
                return module
    return None


def _sample(module: Any, x: Tensor) -> tuple[Tensor, Tensor] | None:
    """Points that a kernel or mean takes, and its values there. After a network it has other features than ``x``."""
    widths = filter(None, (getattr(module, name, None) for name in ("num_dims", "ard_num_dims")))
    for points in (
        x.reshape(-1, x.shape[-1])[:PROBE_COUNT],
        *(torch.rand(PROBE_COUNT, width).to(x) for width in widths),
    ):
        with suppress(Exception):
            return points, module(points).to_dense()
    return None
