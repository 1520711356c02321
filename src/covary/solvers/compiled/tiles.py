r"""Factorizing and inverting a matrix in place, a tile at a time, by SciPy's BLAS and LAPACK.

This file sees the matrix as they do, by columns. Its upper triangle holds K, then U with $K = U^T U$, then
$V = U^{-1}$, then $K^{-1} = V V^T$. Takahashi's recurrence would save a stage, but loses all digits on sorted inputs
with little noise. After the matrix comes a column for a right-hand side. Nothing here reads an entry, so one
compilation serves both dtypes.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from covary._runtime import sizes
from covary._runtime.jit import call_fortran, doubles_at, inlined, routine

# A matrix is an int64 array of these: its address, the bytes of an entry and of a column, its order, the side of a
# tile, the entries from one column to the next, and the addresses of two numbers and of the routines in its dtype.
START, ITEM, PITCH, SIZE, SIDE, _LEAD, _ONE, _MINUS_ONE = range(8)
_GEMM, _SYRK, _TRMM, _TRSM, _TRSV, _POTRF, _TRTRI, _LAUUM = range(8, 16)
_L, _N, _R, _T, _U = b"LNRTU"
_NUMBERS: dict[int, np.ndarray] = {4: np.array([1, -1], np.float32), 8: np.array([1, -1], np.float64)}


def layout(size: int, threads: int) -> tuple[int, int]:
    """The side of a tile, and the entries from one column to the next, for a matrix of this order."""
    narrowest, widest = sizes.COMPILED_TILE_RANGE
    # About a third as many tasks as there are tiles along a side can run at once. Up to four threads, the cut is one.
    wanted = min(size // (2 * narrowest), 3 * max(threads, 4))
    side = math.ceil(size / max(min(size // narrowest, 8), wanted, math.ceil(size / widest), 1))
    # An odd number of cache lines keeps the columns from evicting one another.
    return side + (-side % 8 if narrowest >= 8 else 0), (math.ceil(size / 8) | 1) * 8


def matrix_header(size: int, side: int, lead: int, item: int) -> np.ndarray:
    """A matrix of entries with ``item`` bytes, all but its address. It takes ``size + 1`` columns."""
    return np.array([0, item, item * lead, size, side, lead, *_addresses(item)], np.int64)


@cache
def _addresses(item: int) -> list[int]:
    names = {"blas": ["gemm", "syrk", "trmm", "trsm", "trsv"], "lapack": ["potrf", "trtri", "lauum"]}
    return [_NUMBERS[item].ctypes.data + i * item for i in range(2)] + [
        get_cython_function_address(f"scipy.linalg.cython_{library}", ("s" if item == 4 else "d") + name)
        for library, own in names.items()
        for name in own
    ]


@inlined
def _entry(m: Any, row: int, column: int) -> Any:
    return doubles_at(m[START] + row * m[ITEM] + column * m[PITCH])


@routine("IiiI")
def factor_tile(m: Any, k: int, j: int, info: Any) -> None:
    """Turn the tile that starts at (k, j) into U's, given those above it and to its left. ``info`` is LAPACK's."""
    rows, columns, lead = min(m[SIDE], m[SIZE] - k), min(m[SIDE], m[SIZE] - j), m[_LEAD]
    one, minus_one = doubles_at(m[_ONE]), doubles_at(m[_MINUS_ONE])
    tile, left, right = _entry(m, k, j), _entry(m, 0, k), _entry(m, 0, j)
    if k == j:
        call_fortran(m[_SYRK], (_U, _T, rows, k, minus_one, left, lead, one, tile, lead))
        call_fortran(m[_POTRF], (_U, rows, tile, lead, info))
    else:
        call_fortran(m[_GEMM], (_T, _N, rows, columns, k, minus_one, left, lead, right, lead, one, tile, lead))
        call_fortran(m[_TRSM], (_L, _U, _T, _N, rows, columns, one, _entry(m, k, k), lead, tile, lead))


@routine("Ii")
def solve_with_factor(m: Any, transposed: int) -> None:
    """Overwrite the right-hand side b with ``U^-1 b`` or ``U^-T b``."""
    call_fortran(
        m[_TRSV], (_U, _T if transposed else _N, _N, m[SIZE], _entry(m, 0, 0), m[_LEAD], _entry(m, 0, m[SIZE]), 1)
    )


@routine("IiiI")
def invert_tile(m: Any, k: int, j: int, info: Any) -> None:
    """Turn a tile of U into V's. Those to its left must be V's, and those below it still U's."""
    rows, columns, lead = min(m[SIDE], m[SIZE] - k), min(m[SIDE], m[SIZE] - j), m[_LEAD]
    one, minus_one = doubles_at(m[_ONE]), doubles_at(m[_MINUS_ONE])
    tile, left, below = _entry(m, k, j), _entry(m, k, k + rows), _entry(m, k + rows, j)
    if k == j:
        call_fortran(m[_TRTRI], (_U, _N, rows, tile, lead, info))
    else:
        call_fortran(m[_TRMM], (_L, _U, _N, _N, rows, columns, one, _entry(m, k, k), lead, tile, lead))
        call_fortran(m[_GEMM], (_N, _N, rows, columns, j - k - rows, one, left, lead, below, lead, one, tile, lead))
        call_fortran(m[_TRSM], (_R, _U, _N, _N, rows, columns, minus_one, _entry(m, j, j), lead, tile, lead))


@routine("IiiI")
def square_tile(m: Any, k: int, j: int, info: Any) -> None:
    """Turn a tile of V into that of ``V V^T``. Rows k and j must still be V's from column j on."""
    rows, columns, lead = min(m[SIDE], m[SIZE] - k), min(m[SIDE], m[SIZE] - j), m[_LEAD]
    one, rest = doubles_at(m[_ONE]), m[SIZE] - j - columns
    tile, own, other = _entry(m, k, j), _entry(m, k, j + columns), _entry(m, j, j + columns)
    if k == j:
        call_fortran(m[_LAUUM], (_U, rows, tile, lead, info))
        call_fortran(m[_SYRK], (_U, _N, rows, rest, one, own, lead, one, tile, lead))
    else:
        call_fortran(m[_TRMM], (_R, _U, _T, _N, rows, columns, one, _entry(m, j, j), lead, tile, lead))
        call_fortran(m[_GEMM], (_N, _T, rows, columns, rest, one, own, lead, other, lead, one, tile, lead))
