"""The step and the write-back, for the tokens `start` to `stop`.

`x` is `[tokens, n, C]` and `fn` is `[rows, nC]`. A step works on a tile of LANES tokens at a time, which stay in cache
from their write to their read. An input that it does not have comes with a length of 0.

Each kernel has a named tuple for its tensors. That and the settings arrive as plain tuples, and the kernel puts the
names back: Numba's dispatcher is slower with a named tuple, and confuses two classes that have one name.
"""

import math
from typing import Any, NamedTuple

from ..reference import FREE, Settings
from .gates import Slots, gates, stream_of
from .jit import helper, inline_helper, kernel
from .memory import Operand, View, arrays
from .simd import (
    LANES,
    REGISTERS,
    Array,
    Bank,
    Edge,
    Vector,
    load,
    prefetch,
    rounded_for,
    splat,
    spread,
    square_root,
    stack_bank,
    store,
    total,
    totals,
    zero_bank,
)

# The projection keeps a block of _TOKENS x _ROWS dot products in registers.
_TOKENS, _ROWS = 4, 6 if REGISTERS == 32 else 3
_SPAN = 1024  # This many columns of a block's rows of `fn` stay in the L1 cache for a whole tile.


@helper
def _project(
    x: Array, fn: Array, first: int, count: int, slots: Slots, edge: Edge, sums: Bank, ahead: tuple[Array, Array]
) -> None:
    """The lanes of `sums[row LANES + a]` add up to fn[row] . x[first + a]. Here `x` is `[tokens, nC]`.

    It needs little memory, so meanwhile it fetches the next tile of the streams and the branch's output in `ahead`.
    """
    (rows, size), last = fn.shape, first + count - 1
    for k in range((rows + _ROWS) * LANES):
        sums[k] = splat(0)
    for low in range(0, size, _SPAN):
        for row in range(0, rows, _ROWS):
            for lane in range(0, count, _TOKENS):
                block, later = zero_bank(_TOKENS * _ROWS), first + LANES + lane + row // _ROWS % _TOKENS
                for c in range(low, min(low + _SPAN, size), LANES):
                    prefetch(x, (later, c))
                    prefetch(ahead[0], (later, 0, c))
                    prefetch(ahead[1], (later, c // len(slots)))
                    for a in range(_TOKENS):
                        values = load(x, (min(first + lane + a, last), c), edge)
                        for b in range(_ROWS):
                            block[a * _ROWS + b] += values * load(fn, (min(row + b, rows - 1), c), edge)
                for a in range(_TOKENS):
                    for b in range(_ROWS):
                        sums[(row + b) * LANES + lane + a] += block[a * _ROWS + b]


@inline_helper
def _add_up_squares(x: Array, token: int, n: int, edge: Edge, squares: Bank, lane: int) -> None:
    """The lanes of `squares[i LANES + lane]` add up to the sum of the squares of stream i."""
    sums = zero_bank(n)
    for c in range(0, x.shape[2], LANES):
        for i in range(n):
            values = load(x, (token, i, c), edge)
            sums[i] += values * values
    for i in range(n):
        squares[i * LANES + lane] = sums[i]


@helper
def _normalise_projection(sums: Bank, squares: Bank, slots: Slots, width: int, settings: Settings, z: Array) -> None:
    """Fills the tile `z`, whose last n rows are 1 / rms. The free gate takes each stream alone, and the others all."""
    n, is_free = len(slots), settings.gate == FREE
    rows, shared = len(z) - n, splat(0)
    for i in range(n):
        shared += totals(squares, i * LANES)
    for i in range(n):
        mean_square = totals(squares, i * LANES) / width if is_free else shared / (n * width)
        store(z, (rows + i, 0), None, 1 / square_root(mean_square + settings.norm_eps))
    for row in range(rows):
        own = stream_of(row, n) if is_free else 0
        store(z, (row, 0), None, totals(sums, row * LANES) * load(z, (rows + own, 0), None))


@inline_helper
def gathered(x: Array, maps: Array, token: int, n: int, edge: Edge, c: int) -> Vector:
    """Returns sum_i pre[i] x[i]."""
    mixed = splat(0)
    for i in range(n):
        mixed += load(x, (token, i, c), edge) * spread(maps, (token, i))
    return mixed


@inline_helper
def _gather_token(x: Array, maps: Array, token: int, n: int, edge: Edge, branch_input: Array) -> None:
    for c in range(0, x.shape[2], LANES):
        store(branch_input, (token, c), edge, gathered(x, maps, token, n, edge, c))


@inline_helper
def _gather_and_normalise(
    x: Array, maps: Array, token: int, n: int, edge: Edge, norm_weight: Array, eps: float, branch_input: Array
) -> float:
    squares, width = splat(0), x.shape[2]
    for c in range(0, width, LANES):
        values = rounded_for(x, gathered(x, maps, token, n, edge, c))
        squares += values * values
    inverse_rms = 1 / math.sqrt(total(squares) / width + eps)
    for c in range(0, width, LANES):
        normalised = rounded_for(x, gathered(x, maps, token, n, edge, c)) * inverse_rms
        store(branch_input, (token, c), edge, rounded_for(norm_weight, normalised) * load(norm_weight, (c,), edge))
    return inverse_rms


@helper
def _write_token(
    x: Array, branch_output: Array, maps: Array, token: int, slots: Slots, edge: Edge, new_x: Array
) -> None:
    n = len(slots)
    weights = zero_bank(n * n)  # Load comb once. The compiler would reload it after every store, which might alias it.
    for k in range(n * n):
        weights[k] = spread(maps, (token, 2 * n + k))
    for c in range(0, x.shape[2], LANES):
        output, values = load(branch_output, (token, c), edge), zero_bank(n)
        for i in range(n):
            values[i] = load(x, (token, i, c), edge)
        for j in range(n):
            mixed = output * spread(maps, (token, n + j))
            for i in range(n):
                mixed += values[i] * weights[i * n + j]
            store(new_x, (token, j, c), edge, mixed)


class StepTensors(NamedTuple):
    last_x: Operand  # The streams before the write.
    branch_output: Operand
    last_maps: Operand
    read_maps: Operand  # The same as `maps`, unless the gate is delayed.
    x: Operand  # The streams after the write, or the same as `last_x` if there is none.
    flat_x: Operand  # `x` as `[tokens, nC]`.
    fn: Operand
    base: Operand
    scale: Operand
    norm_weight: Operand
    branch_input: Operand
    maps: Operand
    projection: Operand


@kernel
def step(
    start: int,
    stop: int,
    slots: Slots,
    edge: Edge,
    views: tuple[View, ...],
    flat_edge: Edge,
    plain_settings: tuple[Any, ...],
    input_norm_eps: float,
    places: Array,
    scratch: Array,
) -> None:
    tensors, settings = StepTensors(*arrays(views)), Settings(*plain_settings)
    x, projection = tensors.x, tensors.projection
    n, rows = len(slots), len(tensors.fn)
    size = n * (n + 2)
    z, tile_maps, spare = scratch[: rows + n], scratch[rows + n : rows + n + size], scratch[rows + n + size :]
    sums, squares = stack_bank((rows + _ROWS) * LANES), stack_bank(n * LANES)
    writes = len(tensors.branch_output) > 0
    ahead = tensors.last_x, tensors.branch_output
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        for k in range(n * LANES if count < LANES else 0):
            squares[k] = splat(1)  # This keeps the unused lanes finite.
        for token in range(first, first + count):
            if writes:
                _write_token(tensors.last_x, tensors.branch_output, tensors.last_maps, token, slots, edge, new_x=x)
            _add_up_squares(x, token, n, edge, squares=squares, lane=token - first)
        _project(tensors.flat_x, tensors.fn, first, count, slots, edge=flat_edge, sums=sums, ahead=ahead)
        _normalise_projection(sums, squares, slots, width=x.shape[2], settings=settings, z=z)
        for lane in range(count):
            for row in range(rows + n):
                projection[first + lane, row] = z[row, lane]

        gates(z, tensors.base, tensors.scale, slots, settings, places=places, spare=spare, maps=tile_maps)

        for lane in range(count):
            token = first + lane
            for row in range(size):
                tensors.maps[token, row] = tile_maps[row, lane]
            if len(tensors.norm_weight):
                projection[token, rows + n] = _gather_and_normalise(
                    x=x,
                    maps=tensors.read_maps,
                    token=token,
                    n=n,
                    edge=edge,
                    norm_weight=tensors.norm_weight,
                    eps=input_norm_eps,
                    branch_input=tensors.branch_input,
                )
            else:
                projection[token, rows + n] = 1
                _gather_token(x, tensors.read_maps, token, n, edge, tensors.branch_input)


class NormTensors(NamedTuple):
    x: Operand  # [tokens, C]
    norm_weight: Operand
    result: Operand
    inverse_rms: Operand


@kernel
def normalise(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...], eps: float) -> None:
    tensors = NormTensors(*arrays(views))
    x, norm_weight, width = tensors.x, tensors.norm_weight, tensors.x.shape[1]
    for token in range(start, stop):
        squares = splat(0)
        for c in range(0, width, LANES):
            values = load(x, (token, c), edge)
            squares += values * values
        tensors.inverse_rms[token] = factor = 1 / math.sqrt(total(squares) / width + eps)
        for c in range(0, width, LANES):
            normalised = rounded_for(norm_weight, load(x, (token, c), edge) * factor)
            store(tensors.result, (token, c), edge, normalised * load(norm_weight, (c,), edge))


class GatherTensors(NamedTuple):
    x: Operand
    maps: Operand
    branch_input: Operand


@kernel
def gather(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...]) -> None:
    tensors = GatherTensors(*arrays(views))
    for token in range(start, stop):
        _gather_token(tensors.x, tensors.maps, token, len(slots), edge, tensors.branch_input)


class WriteTensors(NamedTuple):
    x: Operand
    branch_output: Operand
    maps: Operand
    new_x: Operand


@kernel
def write(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...]) -> None:
    tensors = WriteTensors(*arrays(views))
    for token in range(start, stop):
        _write_token(tensors.x, tensors.branch_output, tensors.maps, token, slots, edge, new_x=tensors.new_x)
