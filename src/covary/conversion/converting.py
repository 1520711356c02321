"""`from_gpytorch`: translate, and refuse unless the translation predicts as its source does."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from covary._tensors import as_points, float64_device
from covary.conversion import checking
from covary.conversion.checking import Reading
from covary.conversion.copying import Copier
from covary.conversion.folding import Folder
from covary.conversion.names import derives_from
from covary.conversion.reference import exactly, kept_rows, reference_for, released
from covary.conversion.twins import WAY_OUT, refusal
from covary.errors import ConversionError
from covary.models import GP, ExactGP, IndependentModelList

Example = Tensor | Sequence[Tensor] | None

# The error allowed, as a share of the predictions' spread: always, and at most if rounding explains it.
_TOLERANCE = {True: (1e-8, 1e-4), False: (1e-4, 1e-2)}  # by whether it is all in float64
_ROUNDINGS = 20
_KNOWN = {
    "AdditiveGridInterpolationVariationalStrategy": "GPyTorch mixes the features of different points.",
    "GridKernel": "GPyTorch takes a grid's axes in reverse, and as evenly spaced.",
    "InducingPointKernel": "Over a kernel of your own, covary adds more jitter to nearly dependent inducing points.",
}


def from_gpytorch(model: torch.nn.Module, *, example: Example = None) -> Any:
    """A covary model with the code, parameters and data of a live GPyTorch or BoTorch one, which is left as it is.

    Its predictions are checked against the source's exact ones, in float64.

    Args:
        model: A GP, a list of them, a module that holds one, or a likelihood. BoTorch's transforms are folded in.
        example: Some inputs, for a model that holds none of its own, and for a likelihood that needs them.

    Raises:
        ConversionError: If a part has no counterpart, or the predictions differ. It names the part.
    """
    if not is_foreign(model):
        raise TypeError(f"Expected a module with something of GPyTorch's in it, not this {type(model).__name__}.")
    alone = derives_from(model, "gpytorch", "_Likelihood")
    return converted(None, model, example)[1] if alone else converted(model, None, example)[0]


def is_foreign(module: Any) -> bool:
    return isinstance(module, torch.nn.Module) and any(derives_from(part, "gpytorch") for part in module.modules())


def converted(model: Any, likelihood: Any, example: Example = None) -> tuple[Any, Any]:
    """Both as they are, but for what is GPyTorch's. What they shared, they still do."""
    roots = {name: part for name, part in (("model", model), ("likelihood", likelihood)) if is_foreign(part)}
    if not roots:
        return model, likelihood
    given = [example] if isinstance(example, Tensor) else list(example or ())
    with exactly(list(roots.values())):
        result = _translated(roots)[0]
        if "model" in roots:
            for path, _, known, by_first in _members("model", model, result["model"], given):
                _verify(roots, path, known, by_first)
        else:
            _verify(roots, None, given, False)
    return result.get("model", model), result.get("likelihood", likelihood)


def _translated(roots: dict[str, Any]) -> tuple[dict[str, Any], Folder]:
    translator = Folder(roots)
    result = {name: translator(root) for name, root in roots.items()}
    translator.finish()
    return result, translator


def _members(path: str, source: Any, twin: Any, given: list[Tensor]) -> Iterator[tuple[str, Any, list[Tensor], bool]]:
    """Each model that predicts by itself, with points like those that it takes, and whether they are rows first."""
    if isinstance(twin, IndependentModelList):
        for i, pair in enumerate(zip(source.models, twin.models, strict=True)):
            yield from _members(f"{path}.models.{i}", *pair, given)
        return
    own, targets = twin._known_points() if isinstance(twin, GP) else (None, None)
    own = [x[..., kept_rows(own, targets), :] for x in own] if own and isinstance(twin, ExactGP) else own
    known = list(own if own and own[0].numel() and (isinstance(twin, ExactGP) or not given) else given)
    if not known:
        advice = "Pass some: covary.from_gpytorch(model, example=x)."
        raise refusal(path, source, f"it holds no inputs at which to check the result.\n{advice}")
    yield path, source, known, not isinstance(twin, GP) and not derives_from(source, "gpytorch", "Kernel", "Mean")


def _verify(roots: dict[str, Any], path: str | None, known: Sequence[Tensor], by_first: bool) -> None:
    """Check the model at ``path``, or else the likelihood, by converting a float64 copy."""

    def predict(copies: dict[str, Any], points: list[Tensor], with_likelihood: bool) -> list[Reading]:
        likelihood: Any = copies.get("likelihood")
        if path is None:
            members = getattr(likelihood, "likelihoods", [likelihood])
            return [found for each in members for found in checking.on_its_own(each, points, _like(copies))]
        model = copies["model"].get_submodule(path.removeprefix("model").removeprefix("."))
        for number in path.split(".")[2::2]:
            likelihood = likelihood.likelihoods[int(number)] if hasattr(likelihood, "likelihoods") else None
        likelihood = getattr(model, "likelihood", None) if likelihood is None else likelihood
        return checking.predictions(model, likelihood if with_likelihood else None, points)

    source = roots["likelihood"] if path is None else roots["model"].get_submodule(path[len("model.") :])
    failure: Exception | None = None
    # A forward may be written for float32 alone, and a likelihood may take further arguments.
    for dtype, with_likelihood, places in _attempts(_like(roots)):
        points = checking.probes(Copier(dtype)(list(known)), by_first, places) if known else []
        try:
            reference = reference_for(roots, dtype)
            predict(reference, points, False)  # a first call may draw features, or start a variational distribution
            expected = predict(reference, points, with_likelihood)
            if not all(reading.value.isfinite().all() for reading in expected):
                raise ValueError("its predictions are not finite")
        except Exception as error:
            failure = error
            continue

        def again(copies: dict[str, Any], points: list[Tensor] = points, also: bool = with_likelihood) -> Any:
            return predict(copies, points, also)

        return _compare(reference, path or "likelihood", source, expected, again, points)
    raise refusal(
        path or "likelihood",
        source,
        f"the source itself fails, so there is nothing to check against. {type(failure).__name__}: {failure}\n"
        "It must predict in eval mode from positional inputs alone. If it takes others than it holds, pass example=.",
    ) from failure


def _like(roots: dict[str, Any]) -> Tensor:
    tensors = (tensor for root in roots.values() for tensor in chain(root.parameters(), root.buffers()))
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros((), dtype=torch.float64))


def _attempts(like: Tensor) -> list[tuple[torch.dtype | None, bool, Sequence[str]]]:
    dtypes = [torch.float64, None] if float64_device(like.device) == like.device else [None]
    return [(dtype, also, places) for dtype in dtypes for also in (True, False) for places in checking.PLACES]


def _compare(
    reference: dict[str, Any],
    path: str,
    source: Any,
    expected: list[Reading],
    predict: Callable[[dict[str, Any]], list[Reading]],
    points: list[Tensor],
) -> None:
    twins, translator = _translated(released(reference))
    root = next(iter(reference.values()))

    def refused(reason: str, differs: bool = True) -> ConversionError:
        x = as_points(points[0]) if points else None
        part = None if x is None else checking.culprit(root, translator, x)
        suspects = (module for module in root.modules() if derives_from(module, "gpytorch", *_KNOWN))
        part = next(suspects, None) if part is None and differs else part
        known = [advice for name, advice in _KNOWN.items() if differs and derives_from(part, "gpytorch", name)]
        reason = "\n".join([reason, *known, WAY_OUT])
        return refusal(path, source, reason) if part is None else translator.refusal(part, reason)

    try:
        errors = checking.differences(predict(twins), expected)
    except Exception as error:
        cause = str(error) if isinstance(error, ConversionError) else f"{type(error).__name__}: {error}"
        raise refused(f"its code does not run on covary. {cause}", differs=False) from error
    usual, most = _TOLERANCE[all(reading.value.dtype == torch.float64 for reading in expected)]
    by_quadrature = any(derives_from(module, "gpytorch", "CiqVariationalStrategy") for module in root.modules())
    # GPyTorch has no exact path for that strategy, and with a natural distribution gives only the variances.
    allowed = [(torch.inf if "covariance" in r.name else most) if by_quadrature else usual for r in expected]
    # An ill-conditioned model cannot agree with anything more closely than it agrees with itself.
    for trial in range(3):
        if all(error <= limit for error, limit in zip(errors, allowed, strict=True)):
            return
        nudged = reference_for(reference, None)
        torch.default_generator.manual_seed(trial)
        checking.nudge(torch.nn.ModuleDict(nudged))
        own = checking.differences(predict(nudged), expected)
        allowed = [max(limit, min(_ROUNDINGS * error, most)) for limit, error in zip(allowed, own, strict=True)]
    for share, limit, reading in zip(errors, allowed, expected, strict=True):
        if share > limit:
            raise refused(f"the {reading.name} differs by {share:.1e} of its scale, where {limit:.0e} is allowed.")
