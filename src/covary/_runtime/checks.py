"""Checks on what users hand in. They raise the same errors on every device, and stay out of captured graphs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial

import torch
from torch import Tensor

from covary import settings
from covary._runtime import sizes
from covary._runtime.capture import capturing, needs_plain_autograd, unwrapped
from covary._runtime.speculation import read_flag
from covary.errors import DeviceError, NanError, ShapeError

DROP_OR_MASK = 'Drop those rows, or treat them as missing with settings.observation_nan_policy("mask").'

Check = Callable[[], None]
_postponed: ContextVar[list[Check] | None] = ContextVar("postponed", default=None)


def all_finite(*tensors: Tensor) -> bool:
    """Whether all entries are finite, with one synchronization for each device. False too if their sum overflows."""
    if len(tensors) == 1:
        total = unwrapped(tensors[0]).sum()
        if total.is_cpu:
            return math.isfinite(total.item())
        return (total.is_meta and type(total) is Tensor) or read_flag(total.abs() < math.inf, usually=True)
    groups: dict[torch.device, list[Tensor]] = {}
    on_cpu = 0.0  # where a read costs less than joining tensors does
    for tensor in map(unwrapped, tensors):
        if tensor.is_cpu:
            on_cpu += (tensor if tensor.numel() == 1 else tensor.data.sum()).item()
            continue
        flat = tensor.data.reshape(-1)
        groups.setdefault(tensor.device, []).append(
            flat if flat.numel() < sizes.FINITE_CHECK_ENTRIES else flat.sum(0, keepdim=True)
        )
    return math.isfinite(on_cpu) and all(all_finite(torch.cat(group)) for group in groups.values())


def deferring_checks(checks: list[Check], like: Tensor) -> AbstractContextManager[None]:
    """If ``like`` is off the CPU, append the block's checks to ``checks``, since running each would stall the device.

    The caller must run them, unless it learns in another way that all is finite. If the block raises, they run first.
    """
    return (
        nullcontext() if like.is_cpu or needs_plain_autograd() or torch.compiler.is_compiling() else _collecting(checks)
    )


@contextmanager
def _collecting(checks: list[Check]) -> Iterator[None]:
    token = _postponed.set(checks)
    try:
        yield
    except Exception:
        _postponed.set(None)
        run_checks(checks)
        raise
    finally:
        _postponed.reset(token)


def defer_check(check: Check, like: Tensor) -> bool:
    """Hand a check to an enclosing `deferring_checks`. False if the caller must run it now."""
    checks = None if like.is_cpu else _postponed.get()
    if checks is not None:
        checks.append(check)
    return checks is not None


def run_checks(checks: Iterable[Check]) -> None:
    """Run deferred checks in order, so that the first cause is the one reported."""
    for check in checks:
        check()


def require_finite(tensors: Mapping[str, Tensor], advice: str, can_wait: bool = False) -> None:
    """Raise `NanError` for the first tensor with a NaN or infinite entry, giving its name, the count and where.

    Args:
        tensors: By the names that the user knows them by.
        advice: The last line of the message.
        can_wait: Whether the check may be deferred, because such an entry would show in the objective anyway.
    """
    if can_wait and defer_check(partial(require_finite, tensors, advice), next(iter(tensors.values()))):
        return
    if capturing() or all_finite(*tensors.values()):
        return
    for name, tensor in tensors.items():
        found = unwrapped(tensor).detach().cpu()
        bad = ~found.isfinite()
        if not bad.any():
            continue
        kinds = [kind for kind, test in (("NaN", torch.isnan), ("infinite", torch.isinf)) if test(found).any()]
        count, first = int(bad.sum()), bad.nonzero()[0].tolist() or [0]
        error = NanError(
            f"{name} holds {count} {' or '.join(kinds)} value{'s' * (count > 1)} of {found.numel()}, "
            f"the first at index {first[0] if len(first) == 1 else tuple(first)}.\n{advice}"
        )
        # Inside a hand-written gradient, nothing shows that it requires one.
        error._depends_on_parameters = tensor.requires_grad or not torch.is_grad_enabled()
        raise error


def require_one_device(tensors: Mapping[str, Tensor]) -> None:
    """Raise `DeviceError`, with each tensor's name and device, unless all are on the same one."""
    if len({tensor.device for tensor in tensors.values()}) > 1:
        places = ", ".join(f"{name} on {tensor.device}" for name, tensor in tensors.items())
        raise DeviceError(
            f"Mixed devices: {places}.\nMove the model, its likelihood and the data to one device with .to(device)."
        )


def nan_is_missing() -> bool:
    """Whether NaN targets count as missing."""
    return settings.observation_nan_policy.value() != "ignore"


def observed_targets(targets: Tensor, mean: Tensor, name: str) -> Tensor | None:
    """Check targets against the ``[..., n]`` mean that models them; return which are observed, or None for all."""
    if capturing():
        return ~targets.isnan() if nan_is_missing() else None
    require_one_device({"the model": mean, name: targets})
    count = mean.shape[-1]
    if targets.shape[-1:] != (count,):
        column = targets.shape[-2:] == (count, 1)
        advice = "Flatten that column with .squeeze(-1)." if column else "Give one target for each input row."
        raise ShapeError(
            f"{name} has shape {tuple(targets.shape)}, but there are {count} points, "
            f"so its last dimension must have length {count}.\n{advice}"
        )
    if any(a != b and 1 not in (a, b) for a, b in zip(targets.shape[::-1], mean.shape[::-1], strict=False)):
        raise ShapeError(f"{name} has shape {tuple(targets.shape)}, but the model's batch has {tuple(mean.shape)}.")
    if not nan_is_missing():
        require_finite({name: targets}, DROP_OR_MASK, can_wait=True)
        return None
    missing = targets.isnan()
    require_finite({name: targets.masked_fill(missing, 0)}, "Only NaN marks a missing target. Drop those rows.")
    return ~missing if read_flag(unwrapped(missing).any()) else None
