"""Running conformance suites. A suite is an object, and each public method checks one promise by raising."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from covary._runtime import randomness


class ConformanceError(AssertionError):
    """Some promises are broken. ``failures`` maps the name of each to its exception."""

    failures: dict[str, Exception]

    def __init__(self, message: str, failures: dict[str, Exception] | None = None) -> None:
        super().__init__(message)
        self.failures = failures or {}


@contextmanager
def with_gradients() -> Iterator[None]:
    """Enable autograd whatever the caller's mode, since the checks differentiate their own copies."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def require_instance(subject: object, kind: type) -> None:
    if not isinstance(subject, kind):
        found = f"the class {subject.__name__}" if isinstance(subject, type) else f"a {type(subject).__name__}"
        raise TypeError(f"Expected an instance of covary's {kind.__name__}, not {found}.")


def check(subject: object, suites: list[Any], skip: Collection[str]) -> None:
    """Run every promise of the suites but those to ``skip``, and raise one `ConformanceError` for all that fail."""
    promises = {
        name: getattr(suite, name) for suite in suites for name in vars(type(suite)) if not name.startswith("_")
    }
    skip = [skip] if isinstance(skip, str) else skip
    if unknown := sorted(set(skip) - promises.keys()):
        raise ValueError(f"Cannot skip {', '.join(unknown)}: the promises are {', '.join(promises)}.")
    failures: dict[str, Exception] = {}
    for name in (name for name in promises if name not in skip):
        try:
            seeded(promises[name])
        except Exception as error:
            failures[name] = error
    if failures:
        lines: list[str] = []
        first_with: dict[str, str] = {}
        for name, failure in failures.items():
            text = f"{type(failure).__name__}: {' '.join(str(failure).split())}"
            first = first_with.setdefault(text, name)
            lines.append(f"- {name}: {inspect.getdoc(promises[name])}\n    {text if first == name else f'As {first}.'}")
        message = "\n".join([f"{type(subject).__name__} breaks {len(lines)} of {len(promises)} promises.", *lines])
        raise ConformanceError(message, failures) from next(iter(failures.values()))


def seeded(function: Callable[..., Any], *args: Any) -> Any:
    """The result under a fixed seed, with torch's generators left as they were."""
    with randomness.seeded(0, *randomness.accelerators_in_use()):
        return function(*args)


def floats_as(tensor: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """A copy, which is cast unless it holds labels or indices."""
    return tensor.detach().to(dtype if tensor.is_floating_point() else None, copy=True)


def require(holds: Any, complaint: str) -> None:
    if not holds:
        raise AssertionError(complaint)


def require_close(found: Any, expected: Any, tolerance: float = 1e-7) -> None:
    """Equal shapes, and values that agree relative to the largest of each tensor, or to 1."""
    for a, b in [(found, expected)] if isinstance(found, Tensor) else zip(found, expected, strict=True):
        scale = max(b.abs().max().item(), 1)
        torch.testing.assert_close(a, b, atol=tolerance * scale, rtol=0, check_dtype=False)


def require_error(kind: type[Exception], function: Callable[..., Any], *args: Any) -> None:
    try:
        function(*args)
    except kind:
        return
    raise AssertionError(f"No {kind.__name__} was raised.")


def require_true_gradient(function: Callable[[], Tensor], tensors: list[Tensor], tolerance: float = 1e-4) -> None:
    """The gradient of a scalar agrees with a central difference, along a random direction for each tensor."""
    if not tensors:
        return
    value = seeded(function) + 0 * tensors[0].sum()  # so that a detached result has a gradient, of zero
    gradients = torch.autograd.grad(value, tensors, materialize_grads=True)
    for tensor, gradient in zip(tensors, gradients, strict=True):
        require(gradient.isfinite().all(), f"The gradient of shape {tuple(tensor.shape)} is not finite.")
        start, direction, ends = tensor.detach().clone(), torch.randn_like(tensor), []
        for step in (1e-6, -1e-6):
            tensor.data.copy_(start + step * direction)
            ends.append(seeded(function).detach())
        tensor.data.copy_(start)
        require_close((gradient * direction).sum(), (ends[0] - ends[1]) / 2e-6, tolerance)
