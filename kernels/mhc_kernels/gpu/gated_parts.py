"""The kernels between the gated residual's matrix products. An input that a launch does not have is None.

Those that sum over a stream hold all of it in one tile of BLOCK_C columns. The others take a chunk of BLOCK_C.
"""

import triton
import triton.language as tl

from .gates import sigmoid_and_slope
from .tiles import RowBlock, chunk_of, load_tile, store_tile, token_block


@triton.jit
def load_by_stream(pointer: tl.tensor, block: RowBlock, i: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Loads column i of a float32 `[tokens, N]`, shaped to scale a tile."""
    return tl.load(pointer + block.row * N + i, block.exists, other=0.0)[:, None]


@triton.jit
def _store_by_stream(pointer: tl.tensor, block: RowBlock, i: tl.tensor, N: tl.constexpr, values: tl.tensor) -> None:
    tl.store(pointer + block.row[:, None] * N + i, values, block.exists[:, None])


@triton.jit
def load_output(branch_output: tl.tensor, block: RowBlock, column: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Loads the branch's output, or returns unused zeros if the launch does not write."""
    output = tl.zeros([block.row.shape[0], column.shape[0]], tl.float32)
    if branch_output is not None:
        output = load_tile(branch_output, block, 0, column, 1, C)
    return output


@triton.jit
def load_written(
    streams: tl.tensor,
    last_post: tl.tensor,
    output: tl.tensor,
    block: RowBlock,
    i: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    """Loads stream i after any write. It is rounded as if it had been stored, so that all kernels agree bit for bit."""
    x = load_tile(streams, block, i, column, N, C)
    if last_post is not None:
        post = tl.broadcast_to(load_by_stream(last_post, block, i, N), output.shape)
        x = tl.fma(post, output, x).to(streams.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def load_norm_factor(
    norm_weight: tl.tensor, block: RowBlock, i: tl.tensor, column: tl.tensor, N: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """Loads 1 + norm_weight[i], with a copy for each token, so that it is laid out as the streams are."""
    return 1 + load_tile(norm_weight, RowBlock(0 * block.row, block.exists), i, column, N, C)


@triton.jit
def inverse_rms_of(squares: tl.tensor, block: RowBlock, eps: tl.tensor, C: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.where(block.exists[:, None], tl.sum(squares, 1, keep_dims=True) / C + eps, 1.0))


@triton.jit(do_not_specialize=["tokens"])
def gated_write_kernel(
    streams: tl.tensor,
    last_post: tl.tensor,
    branch_output: tl.tensor,
    new_streams: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    chunk = chunk_of(tl.program_id(0), tokens, C, BLOCK_C, BLOCK_T)
    block, column = chunk.block, chunk.first + tl.arange(0, BLOCK_C)
    output = load_output(branch_output, block, column, C)
    for i in range(N):
        store_tile(
            new_streams, block, i, column, N, C, load_written(streams, last_post, output, block, i, column, N, C)
        )


@triton.jit(do_not_specialize=["tokens"])
def gated_norm_kernel(
    streams: tl.tensor,
    last_post: tl.tensor,
    branch_output: tl.tensor,
    norm_weight: tl.tensor,
    new_streams: tl.tensor,
    normalised: tl.tensor,
    inverse_rms: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Computes the write and the norm. A stream waits in registers for its rms."""
    block, column = token_block(tl.program_id(0), tokens, BLOCK_T), tl.arange(0, BLOCK_C)
    output = load_output(branch_output, block, column, C)
    for i in range(N):
        x = load_written(streams, last_post, output, block, i, column, N, C)
        if branch_output is not None:
            store_tile(new_streams, block, i, column, N, C, x)
        factor = inverse_rms_of(x * x, block, eps, C)
        _store_by_stream(inverse_rms, block, i, N, factor)
        z = x * factor * load_norm_factor(norm_weight, block, i, column, N, C)
        store_tile(normalised, block, i, column, N, C, z)


@triton.jit(do_not_specialize=["tokens"])
def gated_activation_kernel(
    hidden: tl.tensor,
    activations: tl.tensor,
    post: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    PAD_N: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    block = token_block(tl.program_id(0), tokens, BLOCK_T)
    for first in range(0, RANK, BLOCK_C):
        column = first + tl.arange(0, BLOCK_C)
        scaled = load_tile(hidden, block, 0, column, 1, ROWS) / N
        store_tile(activations, block, 0, column, 1, RANK, scaled * sigmoid_and_slope(scaled).result)
    if post is not None:
        stream = tl.arange(0, PAD_N)
        logits = load_tile(hidden, block, 0, RANK + stream, 1, ROWS) / N
        store_tile(post, block, 0, stream, 1, N, 2 * sigmoid_and_slope(logits).result)


@triton.jit(do_not_specialize=["tokens"])
def gated_mix_kernel(
    normalised: tl.tensor,
    logits: tl.tensor,
    branch_input: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    chunk = chunk_of(tl.program_id(0), tokens, C, BLOCK_C, BLOCK_T)
    block, column = chunk.block, chunk.first + tl.arange(0, BLOCK_C)
    mixed = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for i in tl.range(N, loop_unroll_factor=4):
        gate = sigmoid_and_slope(load_tile(logits, block, i, column, N, C)).result
        mixed += gate * load_tile(normalised, block, i, column, N, C)
    store_tile(branch_input, block, 0, column, 1, C, mixed * (1 / N))


@triton.jit(do_not_specialize=["tokens"])
def gated_mix_gradient_kernel(
    streams: tl.tensor,
    logits: tl.tensor,
    d_input: tl.tensor,
    last_post: tl.tensor,
    branch_output: tl.tensor,
    norm_weight: tl.tensor,
    inverse_rms: tl.tensor,
    d_logits: tl.tensor,
    of_normalised: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    chunk = chunk_of(tl.program_id(0), tokens, C, BLOCK_C, BLOCK_T)
    block, column = chunk.block, chunk.first + tl.arange(0, BLOCK_C)
    upstream = load_tile(d_input, block, 0, column, 1, C) * (1 / N)
    output = load_output(branch_output, block, column, C)
    for i in range(N):
        z = load_written(streams, last_post, output, block, i, column, N, C)
        gate = sigmoid_and_slope(load_tile(logits, block, i, column, N, C))
        if norm_weight is None:
            store_tile(of_normalised, block, i, column, N, C, upstream * gate.result)
        else:
            z = z * load_by_stream(inverse_rms, block, i, N) * load_norm_factor(norm_weight, block, i, column, N, C)
            store_tile(of_normalised, block, i, column, N, C, z)
        store_tile(d_logits, block, i, column, N, C, upstream * gate.slope * z)


@triton.jit(do_not_specialize=["tokens"])
def gated_activation_gradient_kernel(
    hidden: tl.tensor,
    d_activations: tl.tensor,
    d_post: tl.tensor,
    d_hidden: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    block = token_block(tl.program_id(0), tokens, BLOCK_T)
    for first in range(0, ROWS, BLOCK_C):
        column = first + tl.arange(0, BLOCK_C)
        scaled = load_tile(hidden, block, 0, column, 1, ROWS) / N
        gate = sigmoid_and_slope(scaled)
        d_scaled = load_tile(d_activations, block, 0, column, 1, RANK) * (gate.result + scaled * gate.slope)
        if d_post is not None:
            stream = tl.where(column < RANK, N, column - RANK)  # An index past the last stream loads zero.
            d_scaled += 2 * gate.slope * load_tile(d_post, block, 0, stream, 1, N)
        store_tile(d_hidden, block, 0, column, 1, ROWS, d_scaled / N)


@triton.jit(do_not_specialize=["tokens"])
def gated_norm_gradient_kernel(
    grad: tl.tensor,
    d_normalised: tl.tensor,
    streams: tl.tensor,
    last_post: tl.tensor,
    branch_output: tl.tensor,
    norm_weight: tl.tensor,
    inverse_rms: tl.tensor,
    d_input: tl.tensor,
    logits: tl.tensor,
    d_streams: tl.tensor,
    norm_weight_partials: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """A program takes one stream of every so many tokens, and gives a partial sum of the norm weight's gradient."""
    i, column = tl.program_id(0), tl.arange(0, BLOCK_C)
    d_norm_weight = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for index in range(tl.program_id(1), tl.cdiv(tokens, BLOCK_T), tl.num_programs(1)):
        block = token_block(index, tokens, BLOCK_T)
        d_z = load_tile(d_normalised, block, i, column, N, C)
        if logits is not None:
            gate = sigmoid_and_slope(load_tile(logits, block, i, column, N, C)).result
            d_z += load_tile(d_input, block, 0, column, 1, C) * (1 / N) * gate
        factor, output = load_by_stream(inverse_rms, block, i, N), load_output(branch_output, block, column, C)
        unit = load_written(streams, last_post, output, block, i, column, N, C) * factor
        d_norm_weight += d_z * unit
        d_unit = d_z * load_norm_factor(norm_weight, block, i, column, N, C)
        through_norm = (d_unit - unit * (tl.sum(d_unit * unit, 1, keep_dims=True) / C)) * factor
        store_tile(d_streams, block, i, column, N, C, load_tile(grad, block, i, column, N, C) + through_norm)
    partial = token_block(tl.program_id(1), tl.num_programs(1), 1)
    store_tile(norm_weight_partials, partial, i, column, N, C, tl.sum(d_norm_weight, 0, keep_dims=True))


@triton.jit(do_not_specialize=["tokens"])
def gated_write_gradient_kernel(
    grad: tl.tensor,
    last_post: tl.tensor,
    branch_output: tl.tensor,
    d_last_post: tl.tensor,
    d_output: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    block, column = token_block(tl.program_id(0), tokens, BLOCK_T), tl.arange(0, BLOCK_C)
    output, weighted = load_output(branch_output, block, column, C), tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for i in range(N):
        values = load_tile(grad, block, i, column, N, C)
        weighted += values * load_by_stream(last_post, block, i, N)
        _store_by_stream(d_last_post, block, i, N, tl.sum(values * output, 1, keep_dims=True))
    store_tile(d_output, block, 0, column, 1, C, weighted)
