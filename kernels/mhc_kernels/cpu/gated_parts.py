"""The kernels between the gated residual's matrix products, for the tokens `start` to `stop`.

Shapes are as in `gated_tiles.py`, and the tensors arrive as `forward.py` describes.
"""

from typing import NamedTuple

from .gated_tiles import (
    activate_tile,
    activate_tile_backward,
    add_mix_gradient,
    mix_tile,
    mix_tile_backward,
    normalise_tile,
    normalise_tile_again,
    normalise_tile_backward,
    write_tile,
    write_tile_backward,
)
from .gates import Slots
from .jit import kernel
from .memory import Operand, View, arrays
from .products import dot_products
from .simd import Array, Edge

_CACHED_TOKENS = 16  # This many tokens stay in a core's private cache while a weight streams through it.


class WriteTensors(NamedTuple):
    x: Operand
    last_post: Operand
    branch_output: Operand
    new_x: Operand


@kernel
def write(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...]) -> None:
    tensors, own = WriteTensors(*arrays(views)), slice(start, stop)
    write_tile((tensors.x[own], tensors.last_post[own], tensors.branch_output[own]), edge, tensors.new_x[own])


class NormTensors(NamedTuple):
    x: Operand
    last_post: Operand
    branch_output: Operand
    norm_weight: Operand
    new_x: Operand
    z: Operand
    inverse_rms: Operand


@kernel
def normalise(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...], eps: float) -> None:
    tensors, own = NormTensors(*arrays(views)), slice(start, stop)
    streams = tensors.x[own], tensors.last_post[own], tensors.branch_output[own]
    normalise_tile(
        streams, tensors.norm_weight, eps, edge, tensors.new_x[own], tensors.z[own], tensors.inverse_rms[own]
    )


@kernel
def activate(views: tuple[View, ...], n: int) -> None:
    hidden, activations, post = arrays(views)
    activate_tile(hidden, n, activations, post)


@kernel
def mix(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...]) -> None:
    (z, logits, branch_input), own = arrays(views), slice(start, stop)
    mix_tile(branch_input[own], z[own], logits[own], edge)


@kernel
def project(start: int, stop: int, edge: Edge, views: tuple[View, ...], offset: int) -> None:
    """Fills the result with a few tokens' products with the rows `start` to `stop` of a weight."""
    values, weight, result = arrays(views)
    for first in range(0, len(values), _CACHED_TOKENS):
        dot_products(values[first : first + _CACHED_TOKENS], weight[start:stop], edge, result[first:], offset + start)


class MixBackwardTensors(NamedTuple):
    x: Operand
    last_post: Operand
    branch_output: Operand
    norm_weight: Operand
    inverse_rms: Operand  # If this is absent, `z` is an input. Otherwise the kernel recomputes `z`.
    logits: Operand
    d_input: Operand
    z: Operand
    d_logits: Operand
    d_z: Operand


@kernel
def mix_backward(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...]) -> None:
    tensors = MixBackwardTensors(*arrays(views))
    for token in range(start, stop):
        own = slice(token, token + 1)
        if len(tensors.inverse_rms):
            streams = tensors.x[own], tensors.last_post[own], tensors.branch_output[own]
            normalise_tile_again(streams, tensors.norm_weight, tensors.inverse_rms[own], edge, tensors.z[own])
        mix_tile_backward(
            tensors.d_input[own], tensors.z[own], tensors.logits[own], edge, tensors.d_logits[own], tensors.d_z[own]
        )


@kernel
def activate_backward(views: tuple[View, ...], n: int) -> None:
    hidden, d_activations, d_post, d_hidden = arrays(views)
    activate_tile_backward(hidden, d_activations, d_post, n, d_hidden)


class NormBackwardTensors(NamedTuple):
    grad: Operand
    d_z: Operand
    x: Operand
    last_post: Operand
    branch_output: Operand
    norm_weight: Operand
    inverse_rms: Operand
    d_input: Operand
    logits: Operand
    d_x: Operand
    d_last_post: Operand
    d_output: Operand


@kernel
def normalise_backward(
    start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...], d_z: Array, d_norm_weight: Array
) -> None:
    """Computes the norm's gradient. `d_z` is scratch space for one token, which stays in cache."""
    tensors = NormBackwardTensors(*arrays(views))
    for token in range(start, stop):
        own = slice(token, token + 1)
        post, output, d_x = tensors.last_post[own], tensors.branch_output[own], tensors.d_x[own]
        add_mix_gradient(tensors.d_input[own], tensors.logits[own], tensors.d_z[own], edge, summed=d_z)
        normalise_tile_backward(
            grad=tensors.grad[own],
            d_z=d_z,
            streams=(tensors.x[own], post, output),
            norm_weight=tensors.norm_weight,
            inverse_rms=tensors.inverse_rms[own],
            edge=edge,
            d_x=d_x,
            d_norm_weight=d_norm_weight,
        )
        write_tile_backward(output, post, d_x, edge, tensors.d_output[own], tensors.d_last_post[own])


class WriteBackwardTensors(NamedTuple):
    grad: Operand
    last_post: Operand
    branch_output: Operand
    d_last_post: Operand
    d_output: Operand


@kernel
def write_backward(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...]) -> None:
    tensors, own = WriteBackwardTensors(*arrays(views)), slice(start, stop)
    write_tile_backward(
        output=tensors.branch_output[own],
        post=tensors.last_post[own],
        grad=tensors.grad[own],
        edge=edge,
        d_output=tensors.d_output[own],
        d_post=tensors.d_last_post[own],
    )
