"""A gated residual's step on a few tokens, in two launches that hold its products too.

Such a step only waits for its launches and for its weights. So these read the weights once, as they are stored, and
round them to the products' dtype in registers: nothing is cast, joined or folded beforehand, or can go stale.
"""

import triton
import triton.language as tl

from .gated_parts import inverse_rms_of, load_norm_factor, load_output, load_written
from .gates import sigmoid_and_slope
from .tiles import RowBlock, load_as_stored, load_tile, store_tile, token_block


@triton.jit
def _add_product(
    sums: tl.tensor, values: tl.tensor, weights: tl.tensor, DTYPE: tl.constexpr, WIDENS: tl.constexpr
) -> tl.tensor:
    """Returns sums + values @ weights.T, both rounded to DTYPE.

    The interpreter cannot multiply bfloat16, so it WIDENS.
    """
    values, weights = values.to(DTYPE), weights.to(DTYPE)
    if WIDENS:
        values, weights = values.to(tl.float32), weights.to(tl.float32)
    return tl.dot(values, tl.trans(weights), sums, input_precision="ieee")


@triton.jit(do_not_specialize=["tokens"])
def gated_down_kernel(
    streams: tl.tensor,
    last_post: tl.tensor,
    branch_output: tl.tensor,
    norm_weight: tl.tensor,
    down: tl.tensor,
    inject: tl.tensor,
    new_streams: tl.tensor,
    normalised: tl.tensor,
    partials: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_R: tl.constexpr,
    WIDENS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """`partials[token, i]` is stream i's part of the products of z with `down` and `inject`.

    Each block of rows makes z anew, which is little beside its weights. The first stores it, and the new streams.
    """
    row, i = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R), tl.program_id(1)
    block = token_block(tl.program_id(2), tokens, BLOCK_T)
    stored = RowBlock(block.row, block.exists & (tl.program_id(0) == 0))
    squares = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for first in tl.range(0, C, BLOCK_C, loop_unroll_factor=4):  # Unrolling overlaps the latencies of the loads.
        column = first + tl.arange(0, BLOCK_C)
        x = load_written(streams, last_post, load_output(branch_output, block, column, C), block, i, column, N, C)
        squares += x * x
    factor = inverse_rms_of(squares, block, eps, C)

    sums = tl.zeros([BLOCK_T, BLOCK_R], tl.float32)
    for first in range(0, C, BLOCK_C):
        column = first + tl.arange(0, BLOCK_C)
        x = load_written(streams, last_post, load_output(branch_output, block, column, C), block, i, column, N, C)
        if branch_output is not None:
            store_tile(new_streams, stored, i, column, N, C, x)
        z = x * factor * load_norm_factor(norm_weight, block, i, column, N, C)
        store_tile(normalised, stored, i, column, N, C, z)
        weights = load_as_stored(down, RowBlock(row.to(tl.int64), row < RANK), i, column, N, C)
        if inject is not None:
            of_inject = RowBlock(row.to(tl.int64) - RANK, (row >= RANK) & (row < RANK + N))
            weights = tl.where(of_inject.exists[:, None], load_as_stored(inject, of_inject, i, column, N, C), weights)
        sums = _add_product(sums, z, weights, normalised.dtype.element_ty, WIDENS)
    store_tile(partials, block, i, row, N, ROWS, sums)


@triton.jit
def _mean_of_partials(
    partials: tl.tensor, block: RowBlock, row: tl.tensor, N: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    total = load_tile(partials, block, 0, row, N, ROWS)
    for i in tl.static_range(1, N):
        total += load_tile(partials, block, i, row, N, ROWS)
    return total / N


@triton.jit(do_not_specialize=["tokens"])
def gated_up_kernel(
    partials: tl.tensor,
    normalised: tl.tensor,
    up: tl.tensor,
    branch_input: tl.tensor,
    post: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    PAD_N: tl.constexpr,
    SPAN_R: tl.constexpr,
    WIDENS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Computes the activation, the product with `up` and the mix, for BLOCK_C columns of every stream."""
    block = token_block(tl.program_id(1), tokens, BLOCK_T)
    first = tl.program_id(0) * BLOCK_C
    place = tl.arange(0, PAD_N * BLOCK_C)  # This indexes the program's rows of `up`, stream after stream.
    stream, column = place // BLOCK_C, first + place % BLOCK_C
    rows = RowBlock(stream.to(tl.int64) * C + column, (stream < N) & (column < C))

    logits = tl.zeros([BLOCK_T, PAD_N * BLOCK_C], tl.float32)
    for start in range(0, RANK, SPAN_R):
        row = start + tl.arange(0, SPAN_R)
        scaled = tl.where(row[None, :] < RANK, _mean_of_partials(partials, block, row, N, ROWS), 0.0)
        activations, weights = scaled * sigmoid_and_slope(scaled).result, load_as_stored(up, rows, 0, row, 1, RANK)
        logits = _add_product(logits, activations, weights, normalised.dtype.element_ty, WIDENS)

    inside = block.exists[:, None] & rows.exists[None, :]
    z = tl.load(normalised + block.row[:, None] * (N * C) + rows.row[None, :], inside, other=0.0).to(tl.float32)
    gated = tl.reshape(sigmoid_and_slope(logits).result * z, [BLOCK_T, PAD_N, BLOCK_C])
    store_tile(branch_input, block, 0, first + tl.arange(0, BLOCK_C), 1, C, tl.sum(gated, 1) * (1 / N))
    if post is not None and tl.program_id(0) == 0:
        of_inject = _mean_of_partials(partials, block, RANK + tl.arange(0, PAD_N), N, ROWS)
        store_tile(post, block, 0, tl.arange(0, PAD_N), 1, N, 2 * sigmoid_and_slope(of_inject).result)
