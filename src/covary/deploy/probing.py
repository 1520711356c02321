"""Points like a model's data, at which a conversion or an exported file is compared with its source."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from covary.posterior.pairing import outside


def probe_points(
    rows: Sequence[Tensor], count: int, places: Collection[str], spare_whole: bool, seed: int = 0
) -> list[Tensor]:
    """Points ``[..., count, d]`` for each input, in the dtype and on the device of its ``rows [..., n, d]``.

    Args:
        rows: The model's data, a tensor for each input.
        count: How many points to make.
        places: Where they lie: any of "on", "between" and "beyond" the rows. The last three points are those beyond.
        spare_whole: Whether integer-valued columns, which may hold task indices, keep to the values that the rows have.
            Otherwise they only stay integers.
        seed: Picks the rows.
    """
    size, position = rows[0].shape[-2], torch.arange(count, device="cpu")
    order = torch.randperm(size, generator=torch.Generator().manual_seed(seed), device="cpu")
    stride = 1 + position // size % max(size - 1, 1)  # each lap through the rows pairs them differently
    first, second = order[position % size], order[(position + stride) % size]
    shares = [0.37, 0.01, 0] if "on" in places else [0.2, 0.37, 0.45]
    share = torch.tensor(shares, dtype=torch.float64, device="cpu")[position % 3, None]

    def probed(x: Tensor) -> Tensor:
        start = x[..., first, :].cpu()
        if x.dtype == torch.bool:
            return start
        whole = (x == x.round()).all(-2, keepdim=True).cpu()

        def towards(here: Tensor, there: Tensor, share: Tensor | float) -> Tensor:
            step = share * (there - here)
            return here + torch.where(whole, step.round(), step).to(x.dtype)

        points = towards(start, x[..., second, :].cpu(), share if "between" in places else 0.0)
        if "beyond" in places:
            # One far out at each end, and one near enough to feel the data.
            ends = outside(x, ranges=1, keep_integers=spare_whole).cpu()
            near = towards(x.amax(-2, keepdim=True).cpu(), ends[..., 1:, :], 0.1)
            points[..., -3:, :] = torch.cat([ends, near], -2)
        return torch.where(whole, start, points) if spare_whole else points

    return [probed(x).to(x.device) for x in rows]
