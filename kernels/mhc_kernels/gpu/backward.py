"""The gradients of the write-back and of the step. `grad` is the gradient of the new streams.

Sums over tokens go through one partial sum for each program, added up in a fixed order: there are no atomics.
"""

import triton
import triton.language as tl

from .tiles import (
    RowBlock,
    add_by_lane,
    load_as_stored,
    load_factor,
    load_norm_weight,
    load_part,
    load_streams,
    load_tile,
    load_weights,
    side_by_side,
    store_part,
    store_tile,
    stream_product,
    token_block,
    weighted_sum,
    written,
    zero_tiles,
)


@triton.jit
def _mixing_products(x: tl.tuple, output: tl.tensor, grad: tl.tuple, N: tl.constexpr) -> tl.tuple:
    """Returns the products whose sums are the gradients of post and comb."""
    products: tl.tuple = ()
    for j in tl.static_range(N):
        products += (output * grad[j],)
    for k in tl.static_range(N * N):
        products += (x[k // N] * grad[k % N],)
    return products


@triton.jit
def _add_each(sums: tl.tuple, tiles: tl.tuple) -> tl.tuple:
    updated: tl.tuple = ()
    for k in tl.static_range(len(sums)):
        updated += (add_by_lane(sums[k], tiles[k]),)
    return updated


@triton.jit
def _times_each(tiles: tl.tuple, factor: tl.tensor) -> tl.tuple:
    products: tl.tuple = ()
    for k in tl.static_range(len(tiles)):
        products += (tiles[k] * factor,)
    return products


@triton.jit(do_not_specialize=["tokens"])
def write_backward_kernel(
    grad: tl.tensor,
    streams: tl.tensor,
    branch_output: tl.tensor,
    maps: tl.tensor,
    d_output: tl.tensor,
    d_maps: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    PAD_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    K: tl.constexpr = N * (N + 2)
    block = token_block(tl.program_id(0), tokens, BLOCK_T)
    post, sums = load_weights(maps, block, N, N, K), zero_tiles(K - N, BLOCK_T, 32)
    for start in tl.range(0, C, BLOCK_C, num_stages=STAGES):
        column = start + tl.arange(0, BLOCK_C)
        g, x = load_streams(grad, block, column, N, C), load_streams(streams, block, column, N, C)
        store_tile(d_output, block, 0, column, 1, C, weighted_sum(g, post, 0, 1, N))
        sums = _add_each(sums, _mixing_products(x, load_tile(branch_output, block, 0, column, 1, C), g, N))
    store_part(d_maps, block, 0, K, K, side_by_side(sums, N, PAD_K))


@triton.jit(do_not_specialize=["tokens"])
def pre_gradient_kernel(
    d_input: tl.tensor,
    d_maps: tl.tensor,
    streams: tl.tensor,
    norm_weight: tl.tensor,
    maps: tl.tensor,
    projection: tl.tensor,
    map_grads: tl.tensor,
    input_norm_grads: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    M: tl.constexpr,
    PAD_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes map_grads = any d_maps, plus x[i] . d_h for pre[i], where h is the weighted sum.

    Behind a norm, d_h = norm_weight d_input / rms + c h. `input_norm_grads` gets c.
    """
    K: tl.constexpr = N * (N + 2)
    block = token_block(tl.program_id(0), tokens, BLOCK_T)
    upstream = zero_tiles(N, BLOCK_T, 32)
    if norm_weight is not None:
        pre, along_h = load_weights(maps, block, 0, N, K), zero_tiles(N, BLOCK_T, 32)
    for start in tl.range(0, C, BLOCK_C, num_stages=STAGES):
        column = start + tl.arange(0, BLOCK_C)
        x, d_y = load_streams(streams, block, column, N, C), load_tile(d_input, block, 0, column, 1, C)
        if norm_weight is not None:
            d_y *= load_norm_weight(norm_weight, block, column, C)
            along_h = _add_each(along_h, _times_each(x, weighted_sum(x, pre, 0, 1, N)))
        upstream = _add_each(upstream, _times_each(x, d_y))
    d_pre = side_by_side(upstream, 0, PAD_K)
    if norm_weight is not None:
        inverse_rms = load_factor(projection, block, M + N, M + N + 1)
        inner = tl.sum(weighted_sum(upstream, pre, 0, 1, N), 1, keep_dims=True) * inverse_rms
        c = -inner / C * inverse_rms * inverse_rms
        store_part(input_norm_grads, block, 0, 1, 1, c)
        d_pre = inverse_rms * d_pre + c * side_by_side(along_h, 0, PAD_K)
    if d_maps is not None:
        d_pre += load_part(d_maps, block, 0, K, PAD_K, K)
    store_part(map_grads, block, 0, K, K, d_pre)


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
    PAD_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    K: tl.constexpr = N * (N + 2)
    block = token_block(tl.program_id(0), tokens, BLOCK_T)
    pre, comb = load_weights(maps, block, 0, N, K), load_weights(maps, block, 2 * N, N * N, K)
    d_pre = zero_tiles(N, BLOCK_T, 32)
    for start in tl.range(0, C, BLOCK_C, num_stages=STAGES):
        column = start + tl.arange(0, BLOCK_C)
        g, d_h = load_streams(grad, block, column, N, C), load_tile(d_input, block, 0, column, 1, C)
        d_pre = _add_each(d_pre, _times_each(load_streams(streams, block, column, N, C), d_h))
        for i in tl.static_range(N):
            store_tile(d_streams, block, i, column, N, C, weighted_sum(g, comb, i * N, 1, N) + pre[i] * d_h)
    store_part(d_maps, block, 0, K, K, side_by_side(d_pre, 0, PAD_K))


@triton.jit(do_not_specialize=["tokens"])
def stream_gradient_kernel(
    grad: tl.tensor,
    d_input: tl.tensor,
    streams: tl.tensor,
    branch_output: tl.tensor,
    last_maps: tl.tensor,
    fn: tl.tensor,
    norm_weight: tl.tensor,
    maps: tl.tensor,
    read_maps: tl.tensor,
    projection: tl.tensor,
    product_grads: tl.tensor,
    rms_grads: tl.tensor,
    input_norm_grads: tl.tensor,
    d_streams: tl.tensor,
    d_output: tl.tensor,
    fn_partials: tl.tensor,
    norm_weight_partials: tl.tensor,
    mixing_partials: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    M: tl.constexpr,
    SQUARES: tl.constexpr,
    GROUP: tl.constexpr,
    PAD_M: tl.constexpr,
    PAD_K: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Program (a, b, c) takes column block a and stream group c, of every token block that goes into partial sum b.

    Its part of `fn` and of fn's gradient stays on the chip, so one reading of the streams gives both gradients.
    With a `branch_output`, `streams` are those from before its write, which is made again in registers. That same
    reading then gives the write's gradients too.
    """
    K: tl.constexpr = N * (N + 2)
    BLOCKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    row, column = tl.arange(0, PAD_M), tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C)
    part, first = tl.program_id(1), 0 if GROUP == N else tl.program_id(2) * GROUP
    weights: tl.tuple = ()
    for i in tl.static_range(GROUP):
        weights += (tl.trans(load_tile(fn, RowBlock(row, row < M), first + i, column, N, C)),)
    d_weights = zero_tiles(GROUP, BLOCK_C, PAD_M)
    if norm_weight is not None:
        weight = load_norm_weight(norm_weight, token_block(0, tokens, BLOCK_T), column, C)
        d_norm_weight = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
    for index in tl.range(part, tl.cdiv(tokens, BLOCK_T), tl.num_programs(1), num_stages=STAGES):
        block = token_block(index, tokens, BLOCK_T)
        x: tl.tuple = ()
        if branch_output is not None:
            last, output = load_streams(streams, block, column, N, C), load_tile(branch_output, block, 0, column, 1, C)
            mixing = load_weights(last_maps, block, N, K - N, K)
            for i in tl.static_range(N):
                x += (written(last, output, mixing, i, N).to(streams.dtype.element_ty),)
        else:
            for i in tl.static_range(GROUP):
                x += (load_as_stored(streams, block, first + i, column, N, C),)

        pre, d_h = load_weights(read_maps + first, block, 0, GROUP, K), load_tile(d_input, block, 0, column, 1, C)
        if norm_weight is not None:
            if GROUP == N:
                h = weighted_sum(x, pre, 0, 1, N)
            else:
                h = weighted_sum(
                    load_streams(streams, block, column, N, C), load_weights(read_maps, block, 0, N, K), 0, 1, N
                )
            d_h *= load_factor(projection, block, M + N, M + N + 1)
            d_norm_weight += d_h * h
            d_h = d_h * weight + load_factor(input_norm_grads, block, 0, 1) * h

        comb = load_weights(maps + first * N, block, 2 * N, GROUP * N, K)
        d_product, g = load_tile(product_grads, block, 0, row, 1, M), load_streams(grad, block, column, N, C)
        d_norm = load_weights(rms_grads + first % SQUARES, block, 0, GROUP if SQUARES > 1 else 1, SQUARES)
        updated: tl.tuple = ()
        d_x: tl.tuple = ()
        for i in tl.static_range(GROUP):
            own = weighted_sum(g, comb, i * N, 1, N) + pre[i] * d_h + d_norm[i % SQUARES] * x[i].to(tl.float32)
            own += tl.trans(tl.dot(weights[i], tl.trans(d_product), input_precision=PRECISION))
            store_tile(d_streams, block, first + i, column, N, C, own)
            d_x += (own.to(streams.dtype.element_ty).to(tl.float32),)
            updated += (stream_product(tl.trans(x[i]), d_product, d_weights[i], PRECISION),)
        d_weights = updated

        if branch_output is not None:
            store_tile(d_output, block, 0, column, 1, C, weighted_sum(d_x, mixing, 0, 1, N))
            d_mixing = side_by_side(_mixing_products(last, output, d_x, N), 0, PAD_K)
            store_part(mixing_partials, block, tl.program_id(0) * (K - N), K - N, BLOCKS * (K - N), d_mixing)
    for i in tl.static_range(GROUP):
        own_rows = RowBlock(part.to(tl.int64) * M + row, row < M)
        store_tile(fn_partials, own_rows, first + i, column, N, C, tl.trans(d_weights[i]))
    if norm_weight is not None:
        tl.store(norm_weight_partials + part * C + column, tl.sum(d_norm_weight, 0), (column < C) & (first == 0))


@triton.jit
def _sum_of_rows(
    partials: tl.tensor, count: tl.tensor, column: tl.tensor, SIZE: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    sums = tl.zeros([ROWS, column.shape[0]], tl.float32)
    for index in range(tl.cdiv(count, ROWS)):
        sums += load_tile(partials, token_block(index, count, ROWS), 0, column, 1, SIZE)
    return tl.sum(sums, 0)


@triton.jit(do_not_specialize=["count", "tokens"])
def sum_partials_kernel(
    fn_partials: tl.tensor,
    gate_partials: tl.tensor,
    norm_weight_partials: tl.tensor,
    mixing_partials: tl.tensor,
    d_fn: tl.tensor,
    d_base: tl.tensor,
    d_scale: tl.tensor,
    d_norm_weight: tl.tensor,
    d_last_maps: tl.tensor,
    count: tl.tensor,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    M: tl.constexpr,
    PAD_K: tl.constexpr,
    PAD_ROW: tl.constexpr,
    GATE_TOKENS: tl.constexpr,
    MIXING_TOKENS: tl.constexpr,
    MIXING_PARTIALS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """The first program has `base` and `scale`, the next ones some columns of `fn`, and the last some tokens' maps."""
    K: tl.constexpr = N * (N + 2)
    FOR_FN: tl.constexpr = (M * N * C + BLOCK_C - 1) // BLOCK_C
    program = tl.program_id(0)
    if program == 0:
        row = tl.arange(0, 2 * PAD_ROW)
        totals = _sum_of_rows(gate_partials, tl.cdiv(tokens, GATE_TOKENS), row, M + 3, 2048 // PAD_ROW)
        tl.store(d_base + row, totals, row < M)
        tl.store(d_scale + (row - M), totals, (row >= M) & (row < M + 3))
    elif program <= FOR_FN:
        column = (program - 1) * BLOCK_C + tl.arange(0, BLOCK_C)
        tl.store(d_fn + column, _sum_of_rows(fn_partials, count, column, M * N * C, BLOCK_T), column < M * N * C)
        if norm_weight_partials is not None:
            tl.store(d_norm_weight + column, _sum_of_rows(norm_weight_partials, count, column, C, BLOCK_T), column < C)
    elif mixing_partials is not None:
        block = token_block(program - 1 - FOR_FN, tokens, MIXING_TOKENS)
        d_mixing = tl.zeros([MIXING_TOKENS, PAD_K], tl.float32)
        for index in range(MIXING_PARTIALS):
            d_mixing += load_part(mixing_partials + index * (K - N), block, 0, K - N, PAD_K, MIXING_PARTIALS * (K - N))
        store_part(d_last_maps, block, 0, N, K, tl.zeros(d_mixing.shape, tl.float32))
        store_part(d_last_maps, block, N, K - N, K, d_mixing)
