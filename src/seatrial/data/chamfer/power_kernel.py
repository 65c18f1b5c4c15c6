"""Sums of |a - b|^p for every pair, roughly and without calling `pow`. Importing this loads numba.

A float's bits, read as an integer, are a piecewise linear log2 of it. So multiplying the upper 16 bits of a squared
gap by p / 2 raises it to that power, but for a constant factor. The inner loop is written as
vectors, which LLVM fits to the processor: numba's own loops keep their sums in memory, and ran three times slower.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

TILE = 64
"""How many reference rows are held side by side."""
_REALS, _WORDS = ir.VectorType(ir.FloatType(), TILE), ir.VectorType(ir.IntType(32), TILE)


def _splat(builder: Any, value: Any, kind: Any) -> Any:
    first = builder.insert_element(kind(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _WORDS([0] * TILE))


def _rough_power(builder: Any, gaps: Any, multiplier: Any) -> Any:
    upper_bits = builder.lshr(builder.bitcast(builder.fmul(gaps, gaps), _WORDS), _WORDS([16] * TILE))
    return builder.bitcast(builder.mul(upper_bits, _splat(builder, multiplier, _WORDS)), _REALS)


def _magnitude(builder: Any, gaps: Any, _: Any) -> Any:
    return builder.bitcast(builder.and_(builder.bitcast(gaps, _WORDS), _WORDS([0x7FFFFFFF] * TILE)), _REALS)


def _tile_summer(term: Any) -> Any:
    """A function that writes `scale` times the sums of `term` for one query and one tile, all given by address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        query, tile, out, columns, multiplier, scale = arguments
        query = builder.inttoptr(query, ir.FloatType().as_pointer())
        tile, out = (builder.inttoptr(address, _REALS.as_pointer()) for address in (tile, out))
        sums = cgutils.alloca_once(builder, _REALS)
        builder.store(_REALS([0.0] * TILE), sums)
        with cgutils.for_range(builder, columns) as column:
            value = _splat(builder, builder.load(builder.gep(query, [column.index])), _REALS)
            gaps = builder.fsub(value, builder.load(builder.gep(tile, [column.index]), align=4))
            builder.store(builder.fadd(builder.load(sums), term(builder, gaps, multiplier)), sums)
        builder.store(builder.fmul(builder.load(sums), _splat(builder, scale, _REALS)), out, align=4)
        return context.get_dummy_value()

    signature = types.void(types.intp, types.intp, types.intp, types.intp, types.int32, types.float32)
    return intrinsic(lambda typing, query, tile, out, columns, multiplier, scale: (signature, generate))


_sum_powers, _sum_magnitudes = _tile_summer(_rough_power), _tile_summer(_magnitude)


@njit(cache=True, nogil=True)
def power_sums(queries: NDArray[np.float32], tiles: NDArray[np.float32], p: float, out: NDArray[np.float32]) -> None:
    """Fill `out` (n, t * TILE) from `queries` (n, d) and `tiles` (t, d, TILE), all contiguous.

    A term is between 0.9 and 1.0615 times the true one, and exact for p = 1.
    """
    columns, multiplier, scale = queries.shape[1], int(p * 32768), 2.0 ** (127 * (1 - p / 2))
    for t in range(len(tiles)):
        tile = np.intp(tiles.ctypes.data) + 4 * t * columns * TILE
        for i in range(len(queries)):
            query = np.intp(queries.ctypes.data) + 4 * i * columns
            sums = np.intp(out.ctypes.data) + 4 * (i * out.shape[1] + t * TILE)
            if p == 1:
                _sum_magnitudes(query, tile, sums, columns, 0, 1.0)
            else:
                _sum_powers(query, tile, sums, columns, multiplier, scale)
