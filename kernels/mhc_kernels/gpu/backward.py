"""The gradients of the write-back and of the read. `grad` is the gradient of the new streams.

Sums over tokens go through one share for each program, added up in a fixed order: there are no atomics.
"""

import triton
import triton.language as tl

from .tiles import (
    add_by_lane,
    load_as_stored,
    load_streams,
    load_tile,
    load_weights,
    store_tile,
    stream_product,
    token_block,
    weighted_sum,
    zero_tiles,
)


@triton.jit(do_not_specialize=["tokens"])
def write_backward_kernel(
    grad: tl.tensor,
    branch_output: tl.tensor,
    maps: tl.tensor,
    d_output: tl.tensor,
    d_maps: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    PAD_M: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    M: tl.constexpr = N * (N + 2)
    block = token_block(tl.program_id(0), tokens, BLOCK_T)
    post = load_weights(maps, block, N, N, M)
    d_post = zero_tiles(N, BLOCK_T, 32)
    for start in tl.range(0, C, BLOCK_C, num_stages=STAGES):
        column = start + tl.arange(0, BLOCK_C)
        g = load_streams(grad, block, column, N, C)
        output = load_tile(branch_output, block, 0, column, 1, C)
        store_tile(d_output, block, 0, column, 1, C, weighted_sum(g, post, 0, 1, N))
        updated: tl.tuple = ()
        for j in tl.static_range(N):
            updated += (add_by_lane(d_post[j], g[j] * output),)
        d_post = updated

    row = tl.arange(0, PAD_M)
    result = tl.zeros([BLOCK_T, PAD_M], tl.float32)
    for j in tl.static_range(N):
        result = tl.where(row[None, :] == N + j, tl.sum(d_post[j], 1, keep_dims=True), result)
    store_tile(d_maps, block, 0, row, 1, M, result)


@triton.jit
def _map_gradients(
    grad: tl.tensor,
    d_input: tl.tensor,
    streams: tl.tensor,
    d_maps: tl.tensor,
    map_grads: tl.tensor,
    maps: tl.tensor,
    d_streams: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    PAD_M: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """map_grads = d_maps, if given, plus x[i] . d_input for pre[i] and x[i] . grad[j] for comb[i, j]

    Given `maps`, it also fills `d_streams` with the part of their gradient that does not go through the maps.
    """
    M: tl.constexpr = N * (N + 2)
    block = token_block(tl.program_id(0), tokens, BLOCK_T)
    if maps is not None:
        pre, comb = load_weights(maps, block, 0, N, M), load_weights(maps, block, 2 * N, N * N, M)
    d_pre, d_comb = zero_tiles(N, BLOCK_T, 32), zero_tiles(N * N, BLOCK_T, 32)
    for start in tl.range(0, C, BLOCK_C, num_stages=STAGES):
        column = start + tl.arange(0, BLOCK_C)
        x = load_streams(streams, block, column, N, C)
        g = load_streams(grad, block, column, N, C)
        d_h = load_tile(d_input, block, 0, column, 1, C)
        new_pre: tl.tuple = ()
        new_comb: tl.tuple = ()
        for i in tl.static_range(N):
            new_pre += (add_by_lane(d_pre[i], x[i] * d_h),)
            for j in tl.static_range(N):
                new_comb += (add_by_lane(d_comb[i * N + j], x[i] * g[j]),)
            if maps is not None:
                store_tile(d_streams, block, i, column, N, C, weighted_sum(g, comb, i * N, 1, N) + pre[i] * d_h)
        d_pre, d_comb = new_pre, new_comb

    row = tl.arange(0, PAD_M)
    result = tl.zeros([BLOCK_T, PAD_M], tl.float32)
    for i in tl.static_range(N):
        result = tl.where(row[None, :] == i, tl.sum(d_pre[i], 1, keep_dims=True), result)
    for k in tl.static_range(N * N):
        result = tl.where(row[None, :] == 2 * N + k, tl.sum(d_comb[k], 1, keep_dims=True), result)
    if d_maps is not None:
        result += load_tile(d_maps, block, 0, row, 1, M)
    store_tile(map_grads, block, 0, row, 1, M, result)


@triton.jit(do_not_specialize=["tokens"])
def map_gradient_kernel(
    grad: tl.tensor,
    d_input: tl.tensor,
    streams: tl.tensor,
    d_maps: tl.tensor,
    map_grads: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    PAD_M: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    _map_gradients(grad, d_input, streams, d_maps, map_grads, None, None, tokens, N, C, PAD_M, BLOCK_T, BLOCK_C, STAGES)


@triton.jit(do_not_specialize=["tokens"])
def gather_backward_kernel(
    grad: tl.tensor,
    d_input: tl.tensor,
    streams: tl.tensor,
    maps: tl.tensor,
    d_streams: tl.tensor,
    d_maps: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    PAD_M: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    _map_gradients(grad, d_input, streams, None, d_maps, maps, d_streams, tokens, N, C, PAD_M, BLOCK_T, BLOCK_C, STAGES)


@triton.jit(do_not_specialize=["tokens"])
def stream_gradient_kernel(
    grad: tl.tensor,
    d_input: tl.tensor,
    streams: tl.tensor,
    fn: tl.tensor,
    maps: tl.tensor,
    product_grads: tl.tensor,
    norm_grads: tl.tensor,
    d_streams: tl.tensor,
    fn_shares: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    GROUP: tl.constexpr,
    PAD_M: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Program (a, b, c) takes column block a of every token block that falls to share b, in group c of the streams.

    Its part of `fn` and of fn's gradient stays on the chip, so one reading of the streams gives both gradients.
    """
    M: tl.constexpr = N * (N + 2)
    row, column = tl.arange(0, PAD_M), tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    share, first = tl.program_id(1), 0 if GROUP == N else tl.program_id(2) * GROUP
    weights: tl.tuple = ()
    for i in tl.static_range(GROUP):
        weights += (tl.trans(load_tile(fn, (row, row < M), first + i, column, N, C)),)
    d_weights = zero_tiles(GROUP, BLOCK_C, PAD_M)
    for index in tl.range(share, tl.cdiv(tokens, BLOCK_T), tl.num_programs(1), num_stages=STAGES):
        block = token_block(index, tokens, BLOCK_T)
        pre = load_weights(maps + first, block, 0, GROUP, M)
        comb = load_weights(maps + first * N, block, 2 * N, GROUP * N, M)
        d_product, d_norm = load_tile(product_grads, block, 0, row, 1, M), load_weights(norm_grads, block, 0, 1, 1)[0]
        g = load_streams(grad, block, column, N, C)
        d_h = load_tile(d_input, block, 0, column, 1, C)
        updated: tl.tuple = ()
        for i in tl.static_range(GROUP):
            x = load_as_stored(streams, block, first + i, column, N, C)
            d_x = weighted_sum(g, comb, i * N, 1, N) + pre[i] * d_h + d_norm * x.to(tl.float32)
            d_x += tl.trans(tl.dot(weights[i], tl.trans(d_product), input_precision=PRECISION))
            store_tile(d_streams, block, first + i, column, N, C, d_x)
            updated += (stream_product(tl.trans(x), d_product, d_weights[i], PRECISION),)
        d_weights = updated
    for i in tl.static_range(GROUP):
        store_tile(fn_shares, (share.to(tl.int64) * M + row, row < M), first + i, column, N, C, tl.trans(d_weights[i]))


@triton.jit
def _sum_of_rows(
    shares: tl.tensor, count: tl.tensor, column: tl.tensor, SIZE: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros([ROWS, column.shape[0]], tl.float32)
    for index in range(tl.cdiv(count, ROWS)):
        sums += load_tile(shares, token_block(index, count, ROWS), 0, column, 1, SIZE)
    return tl.sum(sums, 0)


@triton.jit(do_not_specialize=["fn_count", "tokens"])
def add_shares_kernel(
    fn_shares: tl.tensor,
    gate_shares: tl.tensor,
    d_fn: tl.tensor,
    d_base: tl.tensor,
    d_scale: tl.tensor,
    fn_count: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    PAD_M: tl.constexpr,
    GATE_TOKENS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """The first program adds up the shares of `base` and `scale`, and each of the others some columns of `fn`'s."""
    M: tl.constexpr = N * (N + 2)
    program = tl.program_id(0)
    if program == 0:
        row = tl.arange(0, PAD_M)
        totals = _sum_of_rows(gate_shares, tl.cdiv(tokens, GATE_TOKENS), row, M + 3, 4096 // PAD_M)
        tl.store(d_base + row, totals, row < M)
        tl.store(d_scale + (row - M), totals, (row >= M) & (row < M + 3))
    else:
        column = (program - 1) * BLOCK_C + tl.arange(0, BLOCK_C)
        tl.store(d_fn + column, _sum_of_rows(fn_shares, fn_count, column, M * N * C, BLOCK_T), column < M * N * C)
