"""A whole step of a gated residual whose weights fit in cache, with its products, and its backward pass.

A tile of tokens stays in cache from the first part to the last, and all that lies between them is float32.
`flat_edge` is the `Edge` of nC.
"""

from typing import NamedTuple

from .gated_tiles import (
    activate_tile,
    activate_tile_backward,
    mix_tile,
    mix_tile_backward,
    normalise_tile,
    normalise_tile_again,
    normalise_tile_backward,
    write_tile_backward,
)
from .gates import Slots
from .jit import helper, kernel
from .memory import Operand, View, arrays
from .products import dot_products, weighted_rows
from .simd import LANES, Array, Edge, load, store


class StepTensors(NamedTuple):
    x: Operand
    last_post: Operand
    branch_output: Operand
    norm_weight: Operand
    down: Operand
    inject: Operand
    up: Operand
    up_transposed: Operand  # This is absent if there are too few tokens to pay for the transpose.
    new_x: Operand
    branch_input: Operand
    post: Operand
    inverse_rms: Operand  # This and `hidden` are absent if there is no backward pass.
    hidden: Operand


@kernel
def step(
    start: int,
    stop: int,
    slots: Slots,
    edge: Edge,
    views: tuple[View, ...],
    flat_edge: Edge,
    eps: float,
    scratch: Array,
) -> None:
    """Runs a whole step. `scratch` has a row for each token of a tile, and `step_scratch` columns."""
    tensors, n = StepTensors(*arrays(views)), len(slots)
    (rank, size), rows, tile = tensors.down.shape, tensors.hidden.shape[1], len(scratch)
    free = scratch.reshape(-1)
    z, free = _take(free, tile, size)
    logits, free = _take(free, tile, size)
    hidden, free = _take(free, tile, rows)
    activations, free = _take(free, tile, rank)
    spare_rms, free = _take(free, tile, n)
    z_by_stream, logits_by_stream = z.reshape(tile, n, -1), logits.reshape(tile, n, -1)

    for first in range(start, stop, tile):
        count = min(tile, stop - first)
        own = slice(first, first + count)
        streams = tensors.x[own], tensors.last_post[own], tensors.branch_output[own]
        inverse_rms = tensors.inverse_rms[own] if len(tensors.inverse_rms) else spare_rms
        normalise_tile(streams, tensors.norm_weight, eps, edge, tensors.new_x[own], z_by_stream, inverse_rms)
        dot_products(z[:count], tensors.down, flat_edge, hidden, 0)
        dot_products(z[:count], tensors.inject, flat_edge, hidden, rank)
        activate_tile(hidden[:count], n, activations, tensors.post[own])
        if len(tensors.up_transposed):
            weighted_rows(activations[:count], tensors.up_transposed, flat_edge, logits, False)
        else:
            dot_products(activations[:count], tensors.up, rank, logits, 0)
        mix_tile(tensors.branch_input[own], z_by_stream, logits_by_stream, edge)
        _copy_rows(hidden, tensors.hidden[own])


def step_scratch(n: int, size: int, rank: int, rows: int) -> int:
    return 2 * size + rows + rank + n


class StepBackwardTensors(NamedTuple):
    grad: Operand
    d_input: Operand
    d_post: Operand
    x: Operand
    last_post: Operand
    branch_output: Operand
    norm_weight: Operand
    down: Operand
    inject: Operand
    up_transposed: Operand
    inverse_rms: Operand
    hidden: Operand
    d_x: Operand
    d_last_post: Operand
    d_output: Operand


@kernel
def step_backward(
    start: int,
    stop: int,
    slots: Slots,
    edge: Edge,
    views: tuple[View, ...],
    flat_edge: Edge,
    scratch: Array,
    d_weights: Array,
) -> None:
    """Computes a step's gradients.

    `d_weights` has the norm weight's rows, then `d_joined` and `d_up.T` if they train.
    """
    tensors, n = StepBackwardTensors(*arrays(views)), len(slots)
    (rank, size), rows, tile = tensors.down.shape, tensors.hidden.shape[1], len(scratch)
    used = rank + len(tensors.inject)
    free = scratch.reshape(-1)
    z, free = _take(free, tile, size)
    logits, free = _take(free, tile, size)
    d_z, free = _take(free, tile, size)
    d_hidden, free = _take(free, tile, rows)
    activations, free = _take(free, tile, rank)
    d_activations, free = _take(free, tile, rank)
    z_by_stream, logits_by_stream = z.reshape(tile, n, -1), logits.reshape(tile, n, -1)
    d_z_by_stream, d_logits = d_z.reshape(tile, n, -1), logits  # The logits' gradient overwrites the logits.

    for first in range(start, stop, tile):
        count = min(tile, stop - first)
        own = slice(first, first + count)
        post, output, hidden = tensors.last_post[own], tensors.branch_output[own], tensors.hidden[own]
        streams, inverse_rms = (tensors.x[own], post, output), tensors.inverse_rms[own]
        normalise_tile_again(streams, tensors.norm_weight, inverse_rms, edge, z_by_stream)
        activate_tile(hidden, n, activations, post[:0])
        weighted_rows(activations[:count], tensors.up_transposed, flat_edge, logits, False)

        mix_tile_backward(tensors.d_input[own], z_by_stream, logits_by_stream, edge, logits_by_stream, d_z_by_stream)
        dot_products(d_logits[:count], tensors.up_transposed, flat_edge, d_activations, 0)
        activate_tile_backward(hidden, d_activations, tensors.d_post[own], n, d_hidden)
        weighted_rows(d_hidden[:count, :rank], tensors.down, flat_edge, d_z, True)
        weighted_rows(d_hidden[:count, rank:used], tensors.inject, flat_edge, d_z, True)
        if len(d_weights) > 1:
            weighted_rows(d_hidden[:count, :used].T, z, flat_edge, d_weights[1:], True)
            weighted_rows(activations[:count, :rank].T, d_logits, flat_edge, d_weights[1 + rows :], True)

        normalise_tile_backward(
            grad=tensors.grad[own],
            d_z=d_z_by_stream,
            streams=streams,
            norm_weight=tensors.norm_weight,
            inverse_rms=inverse_rms,
            edge=edge,
            d_x=tensors.d_x[own],
            d_norm_weight=d_weights[0].reshape(n, -1),
        )
        write_tile_backward(output, post, tensors.d_x[own], edge, tensors.d_output[own], tensors.d_last_post[own])


def step_backward_scratch(size: int, rank: int, rows: int) -> int:
    return 3 * size + rows + 2 * rank


@kernel
def sum_partials(views: tuple[View, ...], partials: Array, spare: Array) -> None:
    """Adds up the threads' `d_weights` into the gradients. `spare` is a row of at least `rank` numbers."""
    d_norm_weight, d_joined, d_up = arrays(views)
    (parts, rows, size), summed = partials.shape, partials[0]
    for part in range(1, parts):
        for row in range(rows):
            for c in range(size):
                summed[row, c] += partials[part, row, c]
    _copy_rows(summed, d_norm_weight)
    _copy_rows(summed[1:], d_joined)
    for c in range(len(d_up)):
        for r in range(d_up.shape[1]):
            spare[0, r] = summed[1 + len(d_joined) + r, c]
        _copy_rows(spare, d_up[c : c + 1])


@kernel
def transpose(views: tuple[View, ...]) -> None:
    source, target = arrays(views)
    rows, columns = source.shape
    for first in range(0, rows, LANES):
        for c in range(columns):
            for row in range(first, min(first + LANES, rows)):
                target[c, row] = source[row, c]


@helper
def _take(free: Array, rows: int, columns: int) -> tuple[Array, Array]:
    """Returns a matrix from the start of some scratch space, and the rest of that space."""
    return free[: rows * columns].reshape(rows, columns), free[rows * columns :]


@helper
def _copy_rows(source: Array, target: Array) -> None:
    rows, columns = target.shape
    for row in range(rows):
        for c in range(0, columns, LANES):
            store(target, (row, c), columns, load(source, (row, c), columns))
