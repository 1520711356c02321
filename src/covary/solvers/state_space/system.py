"""Terms as one linear system: ``k(gap) = h . A(gap) p`` with ``A = exp(gap F)``, for ``gap >= 0``.

Each term is a block of F, ``rate (N - I) + frequency J``, where N shifts the powers of s and J turns by a right angle.
These commute, so A has a closed form, and so has its gradient.
"""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from covary._runtime.tensors import broadcast_shapes
from covary.solvers.state_space.terms import Term


class Layout:
    """Where everything is in a state of D numbers, for blocks of ``(powers, 2 if it oscillates else 1)``."""

    def __init__(self, blocks: tuple[tuple[int, int], ...]) -> None:
        sizes = [powers * parts for powers, parts in blocks]
        self.size, self.powers, self.turns = sum(sizes), max(blocks)[0], any(parts > 1 for _, parts in blocks)
        self.block = np.repeat(np.arange(len(blocks)), sizes)
        firsts, square = np.cumsum([0, *sizes[:-1]]), (self.size, self.size)
        self.h = np.isin(np.arange(self.size), firsts).astype(float)
        # For each entry of A, its row of `entries`. The last is zero.
        self.zero = (1 + 2 * self.turns) * self.powers * len(blocks)
        self.index = np.full(square, self.zero)
        decay, turn = np.zeros(square), np.zeros(square)
        for block, ((powers, parts), first) in enumerate(zip(blocks, firsts, strict=True)):
            for (low, row), (high, column) in product(product(range(powers), range(parts)), repeat=2):
                at = first + low * parts + row, first + high * parts + column
                if high >= low:
                    self.index[at] = ((row - column) % 3 * self.powers + high - low) * len(blocks) + block
                decay[at] = (row == column) * ((high == low + 1) - (high == low))
                turn[at] = (high == low) * (row - column)
        # The recursions see a band: W columns of each row, from `start`.
        self.width = max(sizes)
        self.start = np.minimum(firsts[self.block], self.size - self.width)
        self.forward, self.backward, self.decay, self.turn = (
            np.take_along_axis(matrix, self.start[:, None] + np.arange(self.width), 1).copy()
            for matrix in (self.index, self.index.T, decay, turn)
        )


_layout = lru_cache(64)(Layout)


class System(NamedTuple):
    """The system's parameters: ``rates`` and ``frequencies [..., blocks]``, and ``p = Cov(state, f) [..., D]``."""

    layout: Layout
    rates: Tensor
    frequencies: Tensor
    p: Tensor

    @classmethod
    def of(cls, terms: list[Term]) -> System:
        blocks = tuple((len(term.coefficients), 1 if term.frequency is None else 2) for term in terms)
        zero, p = terms[0].rate.new_zeros(()), []
        for term, (_, parts) in zip(terms, blocks, strict=True):
            for power, c in enumerate(term.coefficients):
                c = c * math.factorial(power)
                p += [c.real, c.imag] if c.is_complex() else [c, zero][:parts]
        frequencies = [zero if term.frequency is None else term.frequency for term in terms]
        return cls(_layout(blocks), _stacked([term.rate for term in terms]), _stacked(frequencies), _stacked(p))


def _stacked(tensors: list[Tensor]) -> Tensor:
    batch = broadcast_shapes(*[tensor.shape for tensor in tensors])
    return torch.stack([tensor.expand(batch) for tensor in tensors], -1)


def entries(rates: Tensor, frequencies: Tensor | None, powers: int, gaps: Tensor) -> Tensor:
    """``[..., rows, m]``: the distinct entries of A for each of ``gaps [..., m]``, in the order of `Layout.index`."""
    gaps = gaps.unsqueeze(-2)
    s = (rates.unsqueeze(-1) * gaps).clamp_max(150 if gaps.dtype == torch.float64 else 40)  # underflow is slow
    found = [torch.exp(-s)]
    for power in range(1, powers):
        found.append(found[-1] * (s / power if power > 1 else s))
    if frequencies is not None:
        angles = frequencies.unsqueeze(-1) * gaps
        sine = torch.sin(angles)
        found = [decay * wave for wave in (torch.cos(angles), sine, -sine) for decay in found]
    return torch.cat([*found, torch.zeros_like(found[0][..., :1, :])], -2)
