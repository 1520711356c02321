"""How much memory is left, so that what cannot fit is refused instead of being killed by the system."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from covary import settings
from covary.errors import OutOfMemoryError

UNCHECKED_BYTES = 2**25
_FULL = re.compile(r"(MPS backend|(CUDA|HIP)( error:)?) out of memory|^Invalid buffer size|_STATUS_ALLOC_FAILED")
_ROOT = Path("/")
# For cgroup v2 and v1: the controller's name, where it is mounted, its limit, its usage, and its cache's prefix.
_CGROUPS = (
    ("", "sys/fs/cgroup", "memory.max", "memory.current", ""),
    ("memory", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def require_memory(needed: float, device: torch.device, what: str, advice: str) -> None:
    """Raise `OutOfMemoryError` unless ``needed`` more bytes fit on the device."""
    if needed >= UNCHECKED_BYTES and needed > (left := available_bytes(device)):
        raise OutOfMemoryError(
            f"{what} needs about {_format_bytes(needed)} of memory, "
            f"and {_format_bytes(left)} is available on {device}.\n"
            f"{advice}\nTo try regardless, use settings.available_memory(math.inf)."
        )


class DeviceFullError(OutOfMemoryError, torch.OutOfMemoryError):
    """An allocation failed on a GPU. It is torch's error too, which programs catch to try a smaller batch."""


def is_device_full(error: BaseException) -> bool:
    """Whether an allocation failed on a GPU. Apple's backend and CUDA's libraries say so only in the message."""
    if not isinstance(error, RuntimeError):
        return False
    return isinstance(error, torch.OutOfMemoryError) or _FULL.search(str(error)) is not None


def explain_device_full(error: BaseException) -> DeviceFullError:
    """A failed allocation on a GPU, as one line that names the way out."""
    # The first sentence stays as it is, since libraries that retry look for its words.
    first = re.split(r"\.\s|\n| \(", str(error))[0].rstrip(".")
    asked = re.search(r"Tried to allocate ([\d.]+ \w+)", str(error))
    return DeviceFullError(
        f"{first}. The GPU has no room for {f'another {asked[1]}' if asked else 'this work'}: use fewer points at a "
        "time, inducing points or solver=covary.solvers.Vecchia(), or move the model and its data to the CPU."
    )


def _format_bytes(count: float) -> str:
    power = min(max(int(math.log(max(count, 1), 1000)), 2), 4)
    return f"{count / 1000**power:,.1f} {'MGT'[power - 2]}B"


def available_bytes(device: torch.device) -> float:
    """The bytes that can still be allocated on the device, without swap. Infinite if the system does not tell."""
    if (stated := settings.available_memory.value()) is not None:
        return stated
    if device.type == "cuda":  # what torch has cached is free too
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return max(min([*_free_ram(), *_linux_limits()], default=math.inf), 0) if device.type == "cpu" else math.inf


def _number(path: Path, name: str = "") -> int:
    """The whole number that follows a name at the start of a line."""
    found = re.search(rf"^{name}:?\s*(\d+)", path.read_text(), re.MULTILINE)
    if found is None:  # "max" or "unlimited"
        raise LookupError(name)
    return int(found[1])


def _free_ram() -> Iterator[int]:
    import psutil  # small models never ask

    with suppress(OSError):
        yield psutil.virtual_memory().available


def _linux_limits() -> Iterator[int]:
    """The bytes left under each ``ulimit`` and cgroup limit. psutil sees the whole machine, even in a container."""
    own = _ROOT / "proc/self"
    for limit, used in (("Max address space", "VmSize"), ("Max data size", "VmData")):
        with suppress(OSError, LookupError):
            yield _number(own / "limits", limit) - 1024 * _number(own / "status", used)
    for controller, mount, limit, usage, prefix in _CGROUPS:
        for group in _groups(controller):
            with suppress(OSError, LookupError):
                folder = _ROOT / mount / group
                left = _number(folder / limit) - _number(folder / usage)
                # Cached files count as used, and are dropped before anything is killed.
                with suppress(OSError, LookupError):
                    left += sum(
                        _number(folder / "memory.stat", f"{prefix}{age}_file") for age in ("active", "inactive")
                    )
                yield left


def _groups(controller: str) -> list[Path]:
    """This process's cgroup and all above it, since each may set a limit. A container sees its own as the top."""
    with suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                return [group, *group.parents]
    return []
