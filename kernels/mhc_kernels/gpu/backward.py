"""The gradients of the write-back and of the read. `grad` is the gradient of the new streams.

Sums over tokens go through one share for each program, added up in a fixed order: there are no atomics.
"""

import triton
import triton.language as tl

from .gates import gates_backward
from .tiles import load_streams, load_tile, load_weights, store_tile, token_block, weighted_sum, zero_sums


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
) -> None:
    M: tl.constexpr = N * (N + 2)
    block = token_block(tl.program_id(0), tokens, BLOCK_T)
    post = load_weights(maps, block, N, N, M)
    d_post = zero_sums(N, BLOCK_T)
    for start in range(0, C, BLOCK_C):
        column = start + tl.arange(0, BLOCK_C)
        g = load_streams(grad, block, column, N, C)
        output = load_tile(branch_output, block, 0, column, 1, C)
        store_tile(d_output, block, 0, column, 1, C, weighted_sum(g, post, 0, 1, N))
        updated: tl.tuple = ()
        for j in tl.static_range(N):
            updated += (d_post[j] + tl.sum(g[j] * output, 1),)
        d_post = updated

    row = tl.arange(0, PAD_M)
    result = tl.zeros([BLOCK_T, PAD_M], tl.float32)
    for j in tl.static_range(N):
        result = tl.where(row[None, :] == N + j, d_post[j][:, None], result)
    store_tile(d_maps, block, 0, row, 1, M, result)


@triton.jit
def _map_gradients(
    grad: tl.tensor,
    d_input: tl.tensor,
    d_maps: tl.tensor,
    streams: tl.tensor,
    map_grads: tl.tensor,
    block: tl.tuple,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """map_grads = d_maps, if given, plus x[i] . d_input for pre[i] and x[i] . grad[j] for comb[i, j]"""
    M: tl.constexpr = N * (N + 2)
    sums = zero_sums(M, BLOCK_T)
    for start in range(0, C, BLOCK_C):
        column = start + tl.arange(0, BLOCK_C)
        x = load_streams(streams, block, column, N, C)
        g = load_streams(grad, block, column, N, C)
        d_h = load_tile(d_input, block, 0, column, 1, C)
        d_pre: tl.tuple = ()
        d_post: tl.tuple = ()
        d_comb: tl.tuple = ()
        for i in tl.static_range(N):
            d_pre += (sums[i] + tl.sum(x[i] * d_h, 1),)
            d_post += (sums[N + i],)
            for j in tl.static_range(N):
                d_comb += (sums[2 * N + i * N + j] + tl.sum(x[i] * g[j], 1),)
        sums = d_pre + d_post + d_comb
    token, exists = block
    for k in tl.static_range(M):
        result = sums[k]
        if d_maps is not None:
            result += tl.load(d_maps + token * M + k, exists, other=0.0)
        tl.store(map_grads + token * M + k, result, exists)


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
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    block = token_block(tl.program_id(0), tokens, BLOCK_T)
    _map_gradients(grad, d_input, None, streams, d_maps, block, N, C, BLOCK_T, BLOCK_C)
    pre = load_weights(maps, block, 0, N, N * (N + 2))
    comb = load_weights(maps, block, 2 * N, N * N, N * (N + 2))
    for start in range(0, C, BLOCK_C):
        column = start + tl.arange(0, BLOCK_C)
        g = load_streams(grad, block, column, N, C)
        d_h = load_tile(d_input, block, 0, column, 1, C)
        for i in tl.static_range(N):
            store_tile(d_streams, block, i, column, N, C, weighted_sum(g, comb, i * N, 1, N) + pre[i] * d_h)


@triton.jit(do_not_specialize=["tokens"])
def read_backward_kernel(
    grad: tl.tensor,
    d_input: tl.tensor,
    d_maps: tl.tensor,
    streams: tl.tensor,
    fn: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    maps: tl.tensor,
    projection: tl.tensor,
    map_grads: tl.tensor,
    divisors: tl.tensor,
    logit_grads: tl.tensor,
    d_streams: tl.tensor,
    product_grads: tl.tensor,
    base_shares: tl.tensor,
    scale_shares: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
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
    program = tl.program_id(0).to(tl.int64)
    block = token_block(program, tokens, BLOCK_T)

    _map_gradients(grad, d_input, d_maps, streams, map_grads, block, N, C, BLOCK_T, BLOCK_C)
    tl.debug_barrier()
    gates_backward(projection, base, scale, map_grads, divisors, logit_grads, block, eps, ITERS, N, PAD_N)
    tl.debug_barrier()

    # From the logits back to base, scale, the product fn vec(x) and the norm.
    row = tl.arange(0, PAD_M)
    group = tl.minimum(row // N, 2)
    d_logits = load_tile(logit_grads, block, 0, row, 1, M)
    z = load_tile(projection, block, 0, row, 1, M + 1)
    inverse_rms = load_weights(projection, block, M, 1, M + 1)[0]
    tl.store(base_shares + program * M + row, tl.sum(d_logits, 0), row < M)
    d_scale_by_row = tl.sum(d_logits * z, 0)
    for k in tl.static_range(3):
        tl.store(scale_shares + program * 3 + k, tl.sum(tl.where(group == k, d_scale_by_row, 0.0)))
    d_z = d_logits * tl.load(scale + group)[None, :]
    d_product = d_z * inverse_rms
    d_norm = -tl.sum(d_z * z, 1, keep_dims=True) * inverse_rms * inverse_rms / (N * C)
    store_tile(product_grads, block, 0, row, 1, M, d_product)

    pre = load_weights(maps, block, 0, N, M)
    comb = load_weights(maps, block, 2 * N, N * N, M)
    for start in range(0, C, BLOCK_C):
        column = start + tl.arange(0, BLOCK_C)
        g = load_streams(grad, block, column, N, C)
        d_h = load_tile(d_input, block, 0, column, 1, C)
        for i in tl.static_range(N):
            weights = load_tile(fn, (row, row < M), i, column, N, C)
            d_x = weighted_sum(g, comb, i * N, 1, N) + pre[i] * d_h
            d_x += d_norm * load_tile(streams, block, i, column, N, C)
            d_x += tl.dot(d_product, weights, input_precision=PRECISION)
            store_tile(d_streams, block, i, column, N, C, d_x)


@triton.jit(do_not_specialize=["tokens"])
def fn_gradient_kernel(
    streams: tl.tensor,
    product_grads: tl.tensor,
    fn_shares: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    PAD_M: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Program (a, b) sums column block a of product_grads^T vec(x), over every token block that falls to share b."""
    M: tl.constexpr = N * (N + 2)
    row, column = tl.arange(0, PAD_M), tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    share = tl.program_id(1)
    sums = tl.zeros([BLOCK_C, PAD_M], tl.float32)
    for index in range(share, tl.cdiv(tokens, BLOCK_T), tl.num_programs(1)):
        block = token_block(index, tokens, BLOCK_T)
        x = load_tile(streams, block, 0, column, 1, N * C)
        sums = tl.dot(tl.trans(x), load_tile(product_grads, block, 0, row, 1, M), sums, input_precision=PRECISION)
    store_tile(fn_shares, (share.to(tl.int64) * M + row, row < M), 0, column, 1, N * C, tl.trans(sums))


@triton.jit(do_not_specialize=["count"])
def add_shares_kernel(
    shares: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """`result[SIZE]` is the sum of `shares[count, SIZE]`."""
    column = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    sums = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for index in range(tl.cdiv(count, BLOCK_T)):
        sums += load_tile(shares, token_block(index, count, BLOCK_T), 0, column, 1, SIZE)
    tl.store(result + column, tl.sum(sums, 0), column < SIZE)
