"""The read and the write-back. A program takes a block of tokens and a chunk of columns, so even one token fills many.

The chunks are the same for any number of tokens, and so is the order of every sum.
"""

import triton
import triton.language as tl

from .gates import gates, sigmoid_and_slope
from .tiles import (
    block_and_chunk,
    load_as_stored,
    load_streams,
    load_tile,
    load_weights,
    store_tile,
    stream_product,
    token_block,
    weighted_sum,
)


@triton.jit(do_not_specialize=["tokens"])
def project_kernel(
    streams: tl.tensor,
    fn: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    PAD_M: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """`partials[token, chunk]` is that chunk's share of fn vec(x), and then of the sum of squares."""
    M: tl.constexpr = N * (N + 2)
    block, first, end = block_and_chunk(tl.program_id(0), tokens, N * C, CHUNK, BLOCK_T)
    row = tl.arange(0, PAD_M)
    product = tl.zeros([BLOCK_T, PAD_M], tl.float32)
    squares = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for start in range(first, end, BLOCK_C):
        column = start + tl.arange(0, BLOCK_C)
        x = load_as_stored(streams, block, 0, column, 1, N * C)
        weights = load_tile(fn, (row, row < M), 0, column, 1, N * C)
        product = stream_product(x, tl.trans(weights), product, PRECISION)
        squares += x.to(tl.float32) * x.to(tl.float32)
    shares = tl.where(row[None, :] < M, product, tl.sum(squares, 1, keep_dims=True))
    store_tile(partials, block, first // CHUNK, row, CHUNKS, M + 1, shares)


@triton.jit
def _total(
    partials: tl.tensor,
    block: tl.tuple,
    ROW: tl.constexpr,
    M: tl.constexpr,
    CHUNKS: tl.constexpr,
    PAD_CHUNKS: tl.constexpr,
) -> tl.tensor:
    """One row's sum over the chunks, shaped to scale a tile."""
    shares = load_tile(partials, block, 0, tl.arange(0, PAD_CHUNKS) * (M + 1) + ROW, 1, CHUNKS * (M + 1))
    return tl.sum(shares, 1, keep_dims=True)


@triton.jit
def _inverse_rms(squares: tl.tensor, block: tl.tuple, norm_eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    _, exists = block
    return tl.rsqrt(tl.where(exists[:, None], squares / SIZE + norm_eps, 1.0))


@triton.jit
def _gather_chunk(
    streams: tl.tensor,
    pre: tl.tuple,
    branch_input: tl.tensor,
    place: tl.tuple,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """branch_input = sum_i pre[i] x[i]"""
    block, first, end = place
    for start in tl.range(first, end, BLOCK_C, num_stages=STAGES):
        column = start + tl.arange(0, BLOCK_C)
        mixed = weighted_sum(load_streams(streams, block, column, N, C), pre, 0, 1, N)
        store_tile(branch_input, block, 0, column, 1, C, mixed)


@triton.jit(do_not_specialize=["tokens"])
def read_kernel(
    streams: tl.tensor,
    partials: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    branch_input: tl.tensor,
    maps: tl.tensor,
    projection: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    ITERS: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    EPS_EVERYWHERE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    PAD_CHUNKS: tl.constexpr,
    PAD_N: tl.constexpr,
    PAD_M: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The first programs make a block's maps. The others need only pre, so they do not wait for Sinkhorn."""
    M: tl.constexpr = N * (N + 2)
    program, blocks = tl.program_id(0), tl.cdiv(tokens, BLOCK_T)
    if program < blocks:
        block, row = token_block(program, tokens, BLOCK_T), tl.arange(0, PAD_M)[None, :]
        totals = tl.zeros([BLOCK_T, PAD_M], tl.float32)
        for chunk in tl.static_range(CHUNKS):
            totals += load_tile(partials, block, chunk, tl.arange(0, PAD_M), CHUNKS, M + 1)
        squares = tl.sum(tl.where(row == M, totals, 0.0), 1, keep_dims=True)
        z = tl.where(row < M, totals, 1.0) * _inverse_rms(squares, block, norm_eps, N * C)
        store_tile(projection, block, 0, tl.arange(0, PAD_M), 1, M + 1, z)
        tl.debug_barrier()  # Other threads read it back, as gates and a matrix.
        gates(projection, base, scale, maps, block, eps, ITERS, ROWS_FIRST, EPS_EVERYWHERE, LOW, HIGH, N, PAD_N)
    else:
        place = block_and_chunk(program - blocks, tokens, C, CHUNK, BLOCK_T)
        inverse_rms = _inverse_rms(_total(partials, place[0], M, M, CHUNKS, PAD_CHUNKS), place[0], norm_eps, N * C)
        offset = eps if EPS_EVERYWHERE else 0.0
        pre: tl.tuple = ()
        for i in tl.static_range(N):
            z_pre = _total(partials, place[0], i, M, CHUNKS, PAD_CHUNKS) * inverse_rms
            pre += (sigmoid_and_slope(tl.load(scale) * z_pre + tl.load(base + i))[0] + offset,)
        _gather_chunk(streams, pre, branch_input, place, N, C, BLOCK_C, STAGES)


@triton.jit(do_not_specialize=["tokens"])
def gather_kernel(
    streams: tl.tensor,
    maps: tl.tensor,
    branch_input: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    place = block_and_chunk(tl.program_id(0), tokens, C, CHUNK, BLOCK_T)
    _gather_chunk(streams, load_weights(maps, place[0], 0, N, N * (N + 2)), branch_input, place, N, C, BLOCK_C, STAGES)


@triton.jit(do_not_specialize=["tokens"])
def write_kernel(
    streams: tl.tensor,
    branch_output: tl.tensor,
    maps: tl.tensor,
    new_streams: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    block, first, end = block_and_chunk(tl.program_id(0), tokens, C, CHUNK, BLOCK_T)
    post = load_weights(maps, block, N, N, N * (N + 2))
    comb = load_weights(maps, block, 2 * N, N * N, N * (N + 2))
    for start in tl.range(first, end, BLOCK_C, num_stages=STAGES):
        column = start + tl.arange(0, BLOCK_C)
        x = load_streams(streams, block, column, N, C)
        output = load_tile(branch_output, block, 0, column, 1, C)
        for j in tl.static_range(N):
            store_tile(new_streams, block, j, column, N, C, weighted_sum(x, comb, j, N, N) + post[j] * output)
