"""The read and the write-back, for the tokens `start` to `stop`.

`x` is `[tokens, n, C]` and `fn` is `[2n + n^2, n, C]`. The read works on LANES tokens at a time, which stay in
cache between its two passes.
"""

import math

from .gates import Constants, Slots, gates
from .jit import helper, inline_helper, kernel
from .memory import View, arrays
from .simd import LANES, REGISTERS, Array, Edge, load, prefetch, splat, spread, store, total, zero_bank

# The block of dot products that the projection keeps in registers.
_TOKENS, _ROWS = 4, 6 if REGISTERS == 32 else 3


@helper
def _project(x: Array, fn: Array, first: int, last: int, edge: Edge, z: Array, lane: int) -> None:
    """z[:, lane + a] = fn vec(x[first + a]), for _TOKENS tokens. Those after `last` repeat it."""
    rows, n, width = fn.shape
    for row in range(0, rows, _ROWS):
        sums = zero_bank(_TOKENS * _ROWS)
        for i in range(n):
            for c in range(0, width, LANES):
                prefetch(x, (first + _TOKENS + row // _ROWS % _TOKENS, i, c))  # Each pass fetches one of the next.
                for a in range(_TOKENS):
                    values = load(x, (min(first + a, last), i, c), edge)
                    for b in range(_ROWS):
                        sums[a * _ROWS + b] += values * load(fn, (min(row + b, rows - 1), i, c), edge)
        for a in range(_TOKENS):
            for b in range(_ROWS):
                z[min(row + b, rows - 1), lane + a] = total(sums[a * _ROWS + b])


@inline_helper
def _mean_square(x: Array, token: int, n: int, edge: Edge) -> float:
    sums = zero_bank(n)
    for c in range(0, x.shape[2], LANES):
        for i in range(n):
            values = load(x, (token, i, c), edge)
            sums[i] += values * values
    for i in range(1, n):
        sums[0] += sums[i]
    return float(total(sums[0])) / (n * int(x.shape[2]))


@inline_helper
def _gather_token(x: Array, maps: Array, token: int, n: int, edge: Edge, branch_input: Array) -> None:
    """branch_input = sum_i pre[i] x[i]"""
    for c in range(0, x.shape[2], LANES):
        mixed = splat(0)
        for i in range(n):
            mixed += load(x, (token, i, c), edge) * spread(maps, (token, i))
        store(branch_input, (token, c), edge, mixed)


@kernel
def read(
    start: int,
    stop: int,
    slots: Slots,
    edge: Edge,
    views: tuple[View, ...],
    constants: Constants,
    scratch: Array,
) -> None:
    x, fn, base, scale, branch_input, maps, projection = arrays(views)
    n, norm_eps = len(slots), constants[2]
    rows = n * (n + 2)
    z, tile_maps, divisors = scratch[:rows], scratch[rows : 2 * rows], scratch[2 * rows :]
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        for lane in range(count):
            token = first + lane
            if lane % _TOKENS == 0:
                _project(x, fn, token, stop - 1, edge, z, lane)
            inverse_rms = 1 / math.sqrt(_mean_square(x, token, n, edge) + norm_eps)
            projection[token, rows] = inverse_rms
            for row in range(rows):
                z[row, lane] = projection[token, row] = z[row, lane] * inverse_rms

        gates(z, base, scale, slots, constants, divisors, tile_maps)

        for lane in range(count):
            token = first + lane
            for row in range(rows):
                maps[token, row] = tile_maps[row, lane]
            _gather_token(x, maps, token, n, edge, branch_input)


@kernel
def gather(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...]) -> None:
    x, maps, branch_input = arrays(views)
    for token in range(start, stop):
        _gather_token(x, maps, token, len(slots), edge, branch_input)


@kernel
def write(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...]) -> None:
    x, branch_output, maps, new_x = arrays(views)
    n = len(slots)
    for token in range(start, stop):
        for c in range(0, x.shape[2], LANES):
            output, values = load(branch_output, (token, c), edge), zero_bank(n)
            for i in range(n):
                values[i] = load(x, (token, i, c), edge)
            for j in range(n):
                mixed = output * spread(maps, (token, n + j))
                for i in range(n):
                    mixed += values[i] * spread(maps, (token, 2 * n + i * n + j))
                store(new_x, (token, j, c), edge, mixed)
