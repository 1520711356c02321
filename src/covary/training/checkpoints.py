"""Keeping a fit's progress in a file, from which a restarted job goes on.

The file is a zip archive. ``fit.json`` holds the format's version, and for each fit begun (a list has several) what it
is a fit of and how far it got. A tensor appears there as its dtype, its shape and the member that holds its bytes.

Beside its ``identity`` and ``state``, a fit may have ``changed``, the buffers that it has written to, and ``notes``.
The earliest files of version 1 have neither. From version 2, each fit has the ``version`` in which its state was saved.
Version 2 changed the state of an exact GP's search, so of an earlier one only the parameters are used.
"""

import io
import json
import math
import os
import time
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from covary._runtime import processes
from covary._runtime.files import CHECKPOINT, atomic_write, require_replaceable
from covary.errors import CheckpointError
from covary.training.distributed.job import first_difference
from covary.training.earlier_objectives import with_first_release_noise_floor
from covary.training.state import State, digest, fixed_values, known_noise, named_tensors, structure, untrained_digests

_FORMAT, _VERSION = "covary checkpoint", 2
_WAY_OUT = "It is left as it is. To start afresh, delete it or name another file."


class Checkpoint:
    """The checkpoint of one call of `fit`. Only rank 0 touches the file, so machines need no shared disk.

    Args:
        path: The file, which is read if it exists. With None, nothing is saved.
        interval: The seconds between writes.
    """

    def __init__(self, path: str | os.PathLike[str] | None, interval: float) -> None:
        self.path, self.interval = None if path is None else Path(path), interval
        self.fits: list[dict[str, Any]] = []
        self.position, self.written = -1, -math.inf
        if self.path is None:
            return
        if not interval >= 0:
            raise ValueError(f"checkpoint_every is a number of seconds, so it cannot be {interval}.")
        first, data = processes.rank_and_size()[0] == 0, b""
        if first:
            if (target := self.path.resolve()).is_file():
                data = target.read_bytes()
                self.fits = self._decoded(data)
            require_replaceable(self.path, CHECKPOINT)
        data = processes.all_gather(_from_bytes(data))[0].numpy().tobytes()
        if data and not first:
            self.fits = self._decoded(data)

    def began_with(self, trained: torch.nn.Module) -> bool:
        """Whether the file's next fit is of a model with the same modules, shapes and dtypes."""
        following = self.fits[self.position + 1 : self.position + 2]
        return any(fit["identity"]["another model"] == structure(trained) for fit in following)

    def begin(self, trained: torch.nn.Module, data: Sequence[Tensor], options: dict[str, Any]) -> None:
        """Advance to the next fit. If the file has one in that position, its options, model and data must match."""
        if self.path is None:
            return
        self.position += 1
        tensors = [*data, *known_noise(trained)]
        shards = processes.all_gather_objects(digest(tensors))
        identity = {
            "other options": options | {"the number of processes": len(shards)},
            "another model": structure(trained),
            "other data": {f"the data of process {rank}": shard for rank, shard in enumerate(shards)},
            "a model with other fixed values": processes.all_gather_objects(fixed_values(trained))[0],
        }
        self.trained, self.initial = trained, untrained_digests(trained)
        if self.position == len(self.fits):
            self.fits.append({"identity": identity, "state": None})
        stored = self.fits[self.position]["identity"]
        if self.is_from_first_release:
            earlier = processes.all_gather_objects(digest(with_first_release_noise_floor(tensors, trained)))
            if earlier == [*stored["other data"].values()]:
                stored["other data"] = identity["other data"]
        for what, now in identity.items():
            if (name := first_difference(now, stored[what])) is not None:
                raise self.mismatch(what, name)

    @property
    def is_from_first_release(self) -> bool:
        """Whether the first release saved the current fit."""
        return self.saved is not None and "changed" not in self.fits[self.position]

    @property
    def version(self) -> int:
        """The version of the format in which the current fit was saved."""
        return self.fits[self.position].get("version", 1)

    def require_same_buffers(self, state: State, *earlier: State) -> None:
        """Before ``state`` is restored, check that it differs only in what the fit changes.

        Call this after the model's first evaluation, which shows the buffers that it updates, such as running
        statistics. So do the file's record and its ``earlier`` states.
        """
        stored, changed = untrained_digests(self.trained, state), self._changed()
        for other in earlier:
            changed |= _differing(stored, untrained_digests(self.trained, other))
        shapes = [
            {name: tensor.shape for name, tensor in each.items()} for each in (named_tensors(self.trained), state)
        ]
        names = sorted(_differing(*shapes) | (_differing(stored, untrained_digests(self.trained)) - changed))
        if names := processes.all_gather_objects(names)[0]:  # the other processes take rank 0's values
            raise self.mismatch("a model with other fixed values", _as_the_user_names_it(names[0]))

    def _changed(self) -> set[str]:
        return _differing(self.initial, untrained_digests(self.trained)) | {
            *self.fits[self.position].get("changed", ())
        }

    def mismatch(self, what: str, name: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is the checkpoint of a fit with {what}: {name} differs.\n{_WAY_OUT}")

    @property
    def saved(self) -> dict[str, Any] | None:
        """The current fit's saved state, if any. Its tensors are on the CPU."""
        return self.fits[self.position]["state"] if self.fits else None

    @property
    def notes(self) -> dict[str, Any]:
        """Optional details of the current fit, which the earliest files lack."""
        return self.fits[self.position].get("notes", {})

    def offer(
        self, state: Callable[[], dict[str, Any]], last: bool = False, notes: Callable[[], dict[str, Any]] = dict
    ) -> None:
        """Write ``state()`` if it is the ``last`` or the interval has passed on rank 0. Every rank must call this."""
        # A fit that is not the file's last has finished. Leave the file alone: a later one may yet be refused.
        if self.path is None or self.position < len(self.fits) - 1:
            return
        due = torch.tensor(last or time.monotonic() - self.written >= self.interval, device="cpu")
        processes.broadcast_from_rank0([due])
        if due:
            saved = {"state": state(), "changed": sorted(self._changed()), "notes": notes(), "version": _VERSION}
            self.fits[self.position] |= saved
            if processes.rank_and_size()[0] == 0:
                self._write(self.path)
            self.written = time.monotonic()

    def _write(self, path: Path) -> None:
        with atomic_write(path, CHECKPOINT) as draft, zipfile.ZipFile(draft, "w") as archive:

            def stored(tensor: Tensor) -> dict[str, Any]:
                name = f"tensors/{len(archive.filelist)}"
                archive.writestr(name, processes.as_bytes(tensor).cpu().numpy().tobytes())
                return {"$tensor": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": tensor.shape}

            contents = {"format": _FORMAT, "version": _VERSION, "fits": self.fits}
            archive.writestr("fit.json", json.dumps(contents, default=stored))

    def _decoded(self, data: bytes) -> list[dict[str, Any]]:
        def loaded(entry: dict[str, Any]) -> Any:
            if "$tensor" not in entry:
                return entry
            flat, dtype = _from_bytes(archive.read(entry["$tensor"])), getattr(torch, entry["dtype"])
            return (flat.view(dtype) if len(flat) else flat.to(dtype)).view(entry["shape"])

        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                text = archive.read("fit.json")
                header = json.loads(text)
                if header["format"] == _FORMAT and header["version"] in range(1, _VERSION + 1):
                    return json.loads(text, object_hook=loaded)["fits"]
        except Exception as error:  # damage can fail in any of zipfile's ways
            raise CheckpointError(f"{self.path} is damaged, or is not a checkpoint ({error}).\n{_WAY_OUT}") from error
        raise CheckpointError(
            f"{self.path} has version {header['version']} of the format, and this covary reads up to {_VERSION}. "
            f"Upgrade covary to resume from it.\n{_WAY_OUT}"
        )


def _differing(one: dict[str, Any], other: dict[str, Any]) -> set[str]:
    return {name for name in (*one, *other) if one.get(name) != other.get(name)}


def _as_the_user_names_it(name: str) -> str:
    """Without the path from the objective to the model."""
    return name.removeprefix("0.").removeprefix("1.").removeprefix("model.")


def tolerance_for(trained: torch.nn.Module) -> float:
    """The relative difference allowed between one model's results on two machines."""
    return 1e-6 if all(parameter.dtype == torch.float64 for parameter in trained.parameters()) else 1e-4


def _from_bytes(data: bytes) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
