"""The parts of a gated residual's step and their gradients, each for a tile of tokens.

`x`, `z` and `logits` are `[tokens, n, C]`, and `norm_weight` is `[n, C]`. The first array has the tile's tokens, and
scratch space may have more. An array that does not apply has none.
"""

import math

from .functions import exponential, logistic
from .jit import helper, inline_helper
from .simd import LANES, Array, Edge, Vector, load, rounded_for, splat, spread, store, total

# (x, post, output) stands for the streams x + post * output, or for x if there is no output.
Written = tuple[Array, Array, Array]


@inline_helper
def _written(streams: Written, token: int, i: int, c: int, edge: Edge) -> Vector:
    """Returns a stream after the write, rounded as it is stored, so that the backward pass sees the same values."""
    x, post, output = streams
    values = load(x, (token, i, c), edge)
    if len(output):
        values = rounded_for(x, values + load(output, (token, c), edge) * spread(post, (token, i)))
    return values


@inline_helper
def _gate_and_slope(logit: Vector) -> tuple[Vector, Vector]:
    """Returns the sigmoid and its derivative from one exponential. The derivative stays precise for an open gate."""
    decay = exponential(0 - logit)
    gate = 1 / (1 + decay)
    return gate, gate * decay * gate


@helper
def write_tile(streams: Written, edge: Edge, new_x: Array) -> None:
    tokens, n, width = new_x.shape
    for token in range(tokens):
        for i in range(n):
            for c in range(0, width, LANES):
                store(new_x, (token, i, c), edge, _written(streams, token, i, c, edge))


@helper
def normalise_tile(
    streams: Written, norm_weight: Array, eps: float, edge: Edge, new_x: Array, z: Array, inverse_rms: Array
) -> None:
    """Writes and normalises a tile. `new_x` is x itself if there is nothing to write."""
    tokens, n, width = new_x.shape
    for token in range(tokens):
        for i in range(n):
            squares = splat(0)
            for c in range(0, width, LANES):
                values = _written(streams, token, i, c, edge)
                squares += values * values
                if len(streams[2]):
                    store(new_x, (token, i, c), edge, values)
            inverse_rms[token, i] = 1 / math.sqrt(total(squares) / width + eps)
        for i in range(n):
            factor = spread(inverse_rms, (token, i))
            for c in range(0, width, LANES):
                normalised = load(new_x, (token, i, c), edge) * factor
                store(z, (token, i, c), edge, normalised * (1 + load(norm_weight, (i, c), edge)))


@helper
def activate_tile(hidden: Array, n: int, activations: Array, post: Array) -> None:
    rank = activations.shape[1]
    for token in range(len(hidden)):
        for r in range(0, rank, LANES):
            scaled = load(hidden, (token, r), rank) / n
            store(activations, (token, r), rank, scaled * logistic(scaled))
        for i in range(0, n if len(post) else 0, LANES):
            store(post, (token, i), n, 2 * logistic(load(hidden, (token, rank + i), rank + n) / n))


@helper
def mix_tile(branch_input: Array, z: Array, logits: Array, edge: Edge) -> None:
    """Fills `branch_input`."""
    _, n, width = z.shape
    for token in range(len(branch_input)):
        for c in range(0, width, LANES):
            mixed = splat(0)
            for i in range(n):
                mixed += load(z, (token, i, c), edge) * logistic(load(logits, (token, i, c), edge))
            store(branch_input, (token, c), edge, mixed * (1 / n))


@helper
def mix_tile_backward(d_input: Array, z: Array, logits: Array, edge: Edge, d_logits: Array, d_z: Array) -> None:
    """Computes the gradients of the mix. `d_logits` may be `logits` itself."""
    _, n, width = z.shape
    for token in range(len(d_input)):
        for i in range(n):
            for c in range(0, width, LANES):
                upstream = load(d_input, (token, c), edge) * (1 / n)
                gate, slope = _gate_and_slope(load(logits, (token, i, c), edge))
                store(d_logits, (token, i, c), edge, upstream * slope * load(z, (token, i, c), edge))
                if len(d_z):
                    store(d_z, (token, i, c), edge, upstream * gate)


@helper
def normalise_tile_again(streams: Written, norm_weight: Array, inverse_rms: Array, edge: Edge, z: Array) -> None:
    tokens, n, width = streams[0].shape
    for token in range(tokens):
        for i in range(n):
            factor = spread(inverse_rms, (token, i))
            for c in range(0, width, LANES):
                normalised = _written(streams, token, i, c, edge) * factor
                store(z, (token, i, c), edge, normalised * (1 + load(norm_weight, (i, c), edge)))


@helper
def activate_tile_backward(hidden: Array, d_activations: Array, d_post: Array, n: int, d_hidden: Array) -> None:
    rank, rows = d_activations.shape[1], d_hidden.shape[1]
    for token in range(len(hidden)):
        for r in range(0, rank, LANES):
            scaled = load(hidden, (token, r), rank) / n
            gate, slope = _gate_and_slope(scaled)
            store(d_hidden, (token, r), rank, load(d_activations, (token, r), rank) * (gate + scaled * slope) / n)
        for r in range(rank, rows, LANES):
            upstream = load(d_post, (token, r - rank), n) if len(d_post) else splat(0)
            _, slope = _gate_and_slope(load(hidden, (token, r), rank + n) / n)
            store(d_hidden, (token, r), rows, upstream * slope * (2 / n))


@helper
def add_mix_gradient(d_input: Array, logits: Array, d_z: Array, edge: Edge, summed: Array) -> None:
    """Fills `summed` with `d_z` plus the gradient that reaches z through the mix, if there is a `d_input`."""
    tokens, n, width = d_z.shape
    for token in range(tokens):
        for i in range(n):
            for c in range(0, width, LANES):
                values = load(d_z, (token, i, c), edge)
                if len(d_input):
                    values += load(d_input, (token, c), edge) * (1 / n) * logistic(load(logits, (token, i, c), edge))
                store(summed, (token, i, c), edge, values)


@helper
def normalise_tile_backward(
    grad: Array,
    d_z: Array,
    streams: Written,
    norm_weight: Array,
    inverse_rms: Array,
    edge: Edge,
    d_x: Array,
    d_norm_weight: Array,
) -> None:
    """Fills `d_x` with `grad` plus the gradient through the norm, and adds to `d_norm_weight`."""
    tokens, n, width = grad.shape
    for token in range(tokens):
        for i in range(n):
            inner, factor = splat(0), spread(inverse_rms, (token, i))
            for c in range(0, width, LANES):
                along = load(d_z, (token, i, c), edge) * (_written(streams, token, i, c, edge) * factor)
                store(d_norm_weight, (i, c), edge, load(d_norm_weight, (i, c), edge) + along)
                inner += along * (1 + load(norm_weight, (i, c), edge))
            removed = factor * (total(inner) / width)
            for c in range(0, width, LANES):
                weighted = load(d_z, (token, i, c), edge) * (1 + load(norm_weight, (i, c), edge))
                through_norm = (weighted - _written(streams, token, i, c, edge) * removed) * factor
                store(d_x, (token, i, c), edge, load(grad, (token, i, c), edge) + through_norm)


@helper
def write_tile_backward(output: Array, post: Array, grad: Array, edge: Edge, d_output: Array, d_post: Array) -> None:
    _, n, width = grad.shape
    for token in range(len(output)):
        for i in range(n):
            inner = splat(0)
            for c in range(0, width, LANES):
                inner += load(grad, (token, i, c), edge) * load(output, (token, c), edge)
            d_post[token, i] = total(inner)
        for c in range(0, width, LANES):
            weighted = splat(0)
            for i in range(n):
                weighted += load(grad, (token, i, c), edge) * spread(post, (token, i))
            store(d_output, (token, c), edge, weighted)
