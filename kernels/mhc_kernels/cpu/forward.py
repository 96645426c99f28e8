"""The step and the write-back, for the tokens `start` to `stop`.

`x` is `[tokens, n, C]` and `fn` is `[rows, n, C]`. A step works on LANES tokens at a time, which stay in cache from
their write to their read. An input that it does not have comes with a length of 0.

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
    Edge,
    Vector,
    load,
    prefetch,
    rounded_for,
    splat,
    spread,
    store,
    total,
    zero_bank,
)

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
def _measure_token(x: Array, token: int, n: int, edge: Edge, settings: Settings, inverse_rms: Array) -> None:
    """The free gate takes each stream on its own, and the others take all as one."""
    sums, width, norm_eps = zero_bank(n), x.shape[2], settings.norm_eps
    for c in range(0, width, LANES):
        for i in range(n):
            values = load(x, (token, i, c), edge)
            sums[i] += values * values
    if settings.gate == FREE:
        for i in range(n):
            inverse_rms[i] = 1 / math.sqrt(total(sums[i]) / width + norm_eps)
    else:
        for i in range(1, n):
            sums[0] += sums[i]
        shared = 1 / math.sqrt(total(sums[0]) / (n * width) + norm_eps)
        for i in range(n):
            inverse_rms[i] = shared


@inline_helper
def gathered(x: Array, maps: Array, token: int, n: int, edge: Edge, c: int) -> Vector:
    """sum_i pre[i] x[i]"""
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
    weights = zero_bank(n * n)  # Or each would be loaded anew after every store, which might have changed it.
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
    plain_settings: tuple[Any, ...],
    input_norm_eps: float,
    places: Array,
    scratch: Array,
) -> None:
    tensors, settings = StepTensors(*arrays(views)), Settings(*plain_settings)
    x, projection = tensors.x, tensors.projection
    n, rows = len(slots), len(tensors.fn)
    size = n * (n + 2)
    z, tile_maps, spare = scratch[:rows], scratch[rows : rows + size], scratch[rows + size :]
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        for lane in range(count):
            token = first + lane
            if lane % _TOKENS == 0:
                for each in range(token, min(token + _TOKENS, stop, len(tensors.branch_output))):
                    _write_token(tensors.last_x, tensors.branch_output, tensors.last_maps, each, slots, edge, new_x=x)
                _project(x, tensors.fn, first=token, last=stop - 1, edge=edge, z=z, lane=lane)
            inverse_rms = projection[token, rows:]
            _measure_token(x, token, n, edge, settings, inverse_rms)
            for row in range(rows):
                own = stream_of(row, n) if settings.gate == FREE else 0
                z[row, lane] = projection[token, row] = z[row, lane] * inverse_rms[own]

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
