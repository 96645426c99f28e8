"""The read and the write-back. A program takes a block of tokens.

The stages of the read hand small per-token values to each other through memory, with a barrier between them.
"""

import triton
import triton.language as tl

from .gates import gates
from .tiles import load_streams, load_tile, load_weights, store_tile, token_block, weighted_sum


@triton.jit
def _gather_block(
    streams: tl.tensor,
    maps: tl.tensor,
    branch_input: tl.tensor,
    block: tl.tuple,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """branch_input = sum_i pre[i] x[i]"""
    pre = load_weights(maps, block, 0, N, N * (N + 2))
    for start in range(0, C, BLOCK_C):
        column = start + tl.arange(0, BLOCK_C)
        mixed = weighted_sum(load_streams(streams, block, column, N, C), pre, 0, 1, N)
        store_tile(branch_input, block, 0, column, 1, C, mixed)


@triton.jit(do_not_specialize=["tokens"])
def read_kernel(
    streams: tl.tensor,
    fn: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    branch_input: tl.tensor,
    maps: tl.tensor,
    projection: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    ITERS: tl.constexpr,
    PAD_N: tl.constexpr,
    PAD_M: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    M: tl.constexpr = N * (N + 2)
    block = token_block(tl.program_id(0), tokens, BLOCK_T)
    row = tl.arange(0, PAD_M)

    product = tl.zeros([BLOCK_T, PAD_M], tl.float32)
    squares = tl.zeros([BLOCK_T], tl.float32)
    for start in range(0, N * C, BLOCK_C):
        column = start + tl.arange(0, BLOCK_C)
        x = load_tile(streams, block, 0, column, 1, N * C)
        weights = load_tile(fn, (row, row < M), 0, column, 1, N * C)
        product = tl.dot(x, tl.trans(weights), product, input_precision=PRECISION)
        squares += tl.sum(x * x, 1)
    _, exists = block
    inverse_rms = tl.rsqrt(tl.where(exists, squares / (N * C) + norm_eps, 1.0))[:, None]
    store_tile(projection, block, 0, row, 1, M + 1, tl.where(row[None, :] < M, product, 1.0) * inverse_rms)
    tl.debug_barrier()

    gates(projection, base, scale, maps, block, eps, ITERS, N, PAD_N)
    tl.debug_barrier()

    _gather_block(streams, maps, branch_input, block, N, C, BLOCK_C)


@triton.jit(do_not_specialize=["tokens"])
def gather_kernel(
    streams: tl.tensor,
    maps: tl.tensor,
    branch_input: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    _gather_block(streams, maps, branch_input, token_block(tl.program_id(0), tokens, BLOCK_T), N, C, BLOCK_C)


@triton.jit(do_not_specialize=["tokens"])
def write_kernel(
    streams: tl.tensor,
    branch_output: tl.tensor,
    maps: tl.tensor,
    new_streams: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    block = token_block(tl.program_id(0), tokens, BLOCK_T)
    post = load_weights(maps, block, N, N, N * (N + 2))
    comb = load_weights(maps, block, 2 * N, N * N, N * (N + 2))
    for start in range(0, C, BLOCK_C):
        column = start + tl.arange(0, BLOCK_C)
        x = load_streams(streams, block, column, N, C)
        output = load_tile(branch_output, block, 0, column, 1, C)
        for j in tl.static_range(N):
            store_tile(new_streams, block, j, column, N, C, weighted_sum(x, comb, j, N, N) + post[j] * output)
