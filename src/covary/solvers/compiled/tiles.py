r"""Factorizing and inverting a matrix in place, a tile at a time, by SciPy's BLAS and LAPACK.

This file sees the matrix as they do, by columns: the upper triangle holds K, then U with $K = U^T U$, then
$Z = K^{-1}$. With $Y = U_{11}^{-1} U_{12}$, the inverse grows from the last tile (Takahashi's recurrence):

$$Z_{12} = -Y Z_{22}, \qquad Z_{11} = (U_{11}^T U_{11})^{-1} - Z_{12} Y^T$$

The lower triangle holds $Y^T$. After the matrix comes a column for a right-hand side, and then a column of tiles for
each $U_{11}^{-1}$. Nothing here reads an entry, so one compilation serves both dtypes.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from covary._runtime import sizes
from covary._runtime.jit import call_fortran, doubles_at, inlined, routine

# A matrix is an int64 array of these: its address, the bytes of an entry and of a column, its order, the side of a
# tile, the entries from one column to the next, and the addresses of three numbers and of the routines in its dtype.
START, ITEM, PITCH, SIZE, SIDE, _LEAD, _ZERO, _ONE, _MINUS_ONE = range(9)
_GEMM, _SYRK, _TRSM, _TRSV, _POTRF, _LASET = range(9, 15)
_A, _L, _N, _T, _U = b"ALNTU"
_NUMBERS = {4: np.array([0, 1, -1], np.float32), 8: np.array([0, 1, -1], np.float64)}


def layout(size: int) -> tuple[int, int]:
    """The side of a tile, and the entries from one column to the next, for a matrix of this order."""
    narrowest, widest = sizes.COMPILED_TILE_RANGE
    blocks = max(min(size // narrowest, 8), math.ceil(size / widest), 1)
    side = math.ceil(size / blocks)
    # An odd number of cache lines keeps the columns from evicting one another.
    return side + (-side % 8 if narrowest >= 8 else 0), (math.ceil(size / 8) | 1) * 8


def matrix_header(size: int, side: int, lead: int, item: int) -> np.ndarray:
    """A matrix of entries with ``item`` bytes, all but its address. It takes ``size + 1 + side`` columns."""
    return np.array([0, item, item * lead, size, side, lead, *_addresses(item)], np.int64)


@cache
def _addresses(item: int) -> list[int]:
    names = {"blas": ["gemm", "syrk", "trsm", "trsv"], "lapack": ["potrf", "laset"]}
    return [_NUMBERS[item].ctypes.data + i * item for i in range(3)] + [
        get_cython_function_address(f"scipy.linalg.cython_{library}", ("s" if item == 4 else "d") + name)
        for library, own in names.items()
        for name in own
    ]


@inlined
def _entry(m: Any, row: int, column: int) -> Any:
    return doubles_at(m[START] + row * m[ITEM] + column * m[PITCH])


@routine("IiiiI")
def factor_tile(m: Any, k: int, j: int, with_inverse: int, info: Any) -> None:
    """Turn the tile that starts at (k, j) into U's, given those above it and to its left. ``info`` is LAPACK's."""
    rows, columns, lead = min(m[SIDE], m[SIZE] - k), min(m[SIDE], m[SIZE] - j), m[_LEAD]
    zero, one, minus_one = doubles_at(m[_ZERO]), doubles_at(m[_ONE]), doubles_at(m[_MINUS_ONE])
    tile, pivot, above, inverse = _entry(m, k, j), _entry(m, k, k), _entry(m, 0, k), _entry(m, k, m[SIZE] + 1)
    if k == j:
        call_fortran(m[_SYRK], (_U, _T, rows, k, minus_one, above, lead, one, tile, lead))
        call_fortran(m[_POTRF], (_U, rows, tile, lead, info))
        if with_inverse:
            call_fortran(m[_LASET], (_A, rows, rows, zero, one, inverse, lead))
            call_fortran(m[_TRSM], (_L, _U, _N, _N, rows, rows, one, pivot, lead, inverse, lead))
        return
    call_fortran(m[_GEMM], (_T, _N, rows, columns, k, minus_one, above, lead, _entry(m, 0, j), lead, one, tile, lead))
    call_fortran(m[_TRSM], (_L, _U, _T, _N, rows, columns, one, pivot, lead, tile, lead))
    if with_inverse:
        y = _entry(m, j, k)
        call_fortran(m[_GEMM], (_T, _T, columns, rows, rows, one, tile, lead, inverse, lead, zero, y, lead))


@routine("Ii")
def solve_with_factor(m: Any, transposed: int) -> None:
    """Overwrite the right-hand side b with ``U^-1 b`` or ``U^-T b``."""
    call_fortran(
        m[_TRSV], (_U, _T if transposed else _N, _N, m[SIZE], _entry(m, 0, 0), m[_LEAD], _entry(m, 0, m[SIZE]), 1)
    )


@routine("Iii")
def invert_tile(m: Any, k: int, j: int) -> None:
    """Turn the tile that starts at (k, j) into Z's, given those below it, or on the diagonal those to its right."""
    rows, columns, lead = min(m[SIDE], m[SIZE] - k), min(m[SIDE], m[SIZE] - j), m[_LEAD]
    zero, one, minus_one = doubles_at(m[_ZERO]), doubles_at(m[_ONE]), doubles_at(m[_MINUS_ONE])
    tile, below, after = _entry(m, k, j), k + rows, j + columns
    rest, y_rest, z_rest = m[SIZE] - after, _entry(m, after, k), _entry(m, j, after)
    if k < j:
        y, z = _entry(m, below, k), _entry(m, below, j)
        call_fortran(m[_GEMM], (_T, _N, rows, columns, after - below, minus_one, y, lead, z, lead, zero, tile, lead))
        call_fortran(m[_GEMM], (_T, _T, rows, columns, rest, minus_one, y_rest, lead, z_rest, lead, one, tile, lead))
        return
    inverse = _entry(m, k, m[SIZE] + 1)
    call_fortran(m[_GEMM], (_N, _T, rows, rows, rows, one, inverse, lead, inverse, lead, zero, tile, lead))
    call_fortran(m[_GEMM], (_N, _N, rows, rows, rest, minus_one, z_rest, lead, y_rest, lead, one, tile, lead))
