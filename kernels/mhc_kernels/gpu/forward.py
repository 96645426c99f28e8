"""A step is two launches: the write and the projection, and then the gates, the read and the norm.

A program takes a block of tokens and a chunk of columns, so even one token fills many. The chunks are the same for any
number of tokens, and so is the order of every sum. An input that a step does not have is None.
"""

import triton
import triton.language as tl

from .gates import FREE_GATE, gates, sigmoid_and_slope, stream_of, tanh_and_slope
from .tiles import (
    Chunk,
    RowBlock,
    chunk_of,
    load_as_stored,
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


@triton.jit(do_not_specialize=["tokens"])
def project_kernel(
    streams: tl.tensor,
    branch_output: tl.tensor,
    last_maps: tl.tensor,
    new_streams: tl.tensor,
    read_maps: tl.tensor,
    hidden: tl.tensor,
    fn: tl.tensor,
    partials: tl.tensor,
    tokens: tl.tensor,
    GATE: tl.constexpr,
    N: tl.constexpr,
    C: tl.constexpr,
    M: tl.constexpr,
    SQUARES: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,
    PAD_M: tl.constexpr,
    PAD_N: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """`partials[token, span]` is those columns' partial sum of fn vec(x), and then of the sums of squares.

    The free gate has one such sum for each stream, and the others one for all. With `read_maps`, whose pre is known
    already, the same pass gives `hidden`, the streams' weighted sum.
    """
    span = chunk_of(tl.program_id(0), tokens, C, SPAN, BLOCK_T)
    block, row = span.block, tl.arange(0, PAD_M)
    if branch_output is not None:
        mixing = load_weights(last_maps, block, N, N * (N + 1), N * (N + 2))
    if read_maps is not None:
        pre = load_weights(read_maps, block, 0, N, N * (N + 2))
    product, squares = tl.zeros([BLOCK_T, PAD_M], tl.float32), zero_tiles(SQUARES, BLOCK_T, 1)
    for start in range(span.first, span.end, BLOCK_C):
        column = start + tl.arange(0, BLOCK_C)
        if branch_output is not None:
            last, output = load_streams(streams, block, column, N, C), load_tile(branch_output, block, 0, column, 1, C)
        updated: tl.tuple = ()
        together, weighted = tl.zeros([BLOCK_T, BLOCK_C], tl.float32), tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
        for i in tl.static_range(N):
            if branch_output is not None:  # Round the new stream first, as if it had been stored and loaded.
                x = written(last, output, mixing, i, N)
                # This changes no value. It stops the compiler from recomputing the write in each matmul's layout.
                x = tl.where(column[None, :] < C, x, 0.0).to(streams.dtype.element_ty)
                store_tile(new_streams, block, i, column, N, C, x)
            else:
                x = load_as_stored(streams, block, i, column, N, C)
            weights = tl.trans(load_tile(fn, RowBlock(row, row < M), i, column, N, C))
            product = stream_product(x, weights, product, PRECISION)
            if GATE == FREE_GATE:
                updated += (squares[i] + tl.sum(x.to(tl.float32) * x.to(tl.float32), 1, keep_dims=True),)
            else:
                together += x.to(tl.float32) * x.to(tl.float32)
            if read_maps is not None:
                weighted += pre[i] * x.to(tl.float32)
        if read_maps is not None:
            store_tile(hidden, block, 0, column, 1, C, weighted)
        if GATE != FREE_GATE:
            updated = (squares[0] + tl.sum(together, 1, keep_dims=True),)
        squares = updated
    place = span.first // SPAN * (M + SQUARES)
    store_part(partials, block, place, M, SPANS * (M + SQUARES), product)
    store_part(partials, block, place + M, SQUARES, SPANS * (M + SQUARES), side_by_side(squares, 0, PAD_N))


@triton.jit
def _total(
    partials: tl.tensor, block: RowBlock, ROW: tl.constexpr, WIDTH: tl.constexpr, SPANS: tl.constexpr, PAD: tl.constexpr
) -> tl.tensor:
    """Returns one row's sum over the spans, shaped to scale a tile."""
    return tl.sum(load_tile(partials, block, 0, tl.arange(0, PAD) * WIDTH + ROW, 1, SPANS * WIDTH), 1, keep_dims=True)


@triton.jit
def _inverse_rms(squares: tl.tensor, block: RowBlock, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.where(block.exists[:, None], squares / SIZE + eps, 1.0))


@triton.jit
def _gather_chunk(
    streams: tl.tensor,
    pre: tl.tuple,
    branch_input: tl.tensor,
    chunk: Chunk,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes branch_input = sum_i pre[i] x[i]."""
    for start in tl.range(chunk.first, chunk.end, BLOCK_C, num_stages=STAGES):
        column = start + tl.arange(0, BLOCK_C)
        mixed = weighted_sum(load_streams(streams, chunk.block, column, N, C), pre, 0, 1, N)
        store_tile(branch_input, chunk.block, 0, column, 1, C, mixed)


@triton.jit
def _gather_and_normalise(
    streams: tl.tensor,
    pre: tl.tuple,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    branch_input: tl.tensor,
    block: RowBlock,
    N: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> tl.tensor:
    """Gathers whole rows, which wait in registers for their rms, and returns its inverse."""
    sums: tl.tuple = ()
    squares = tl.zeros([pre[0].shape[0], BLOCK_C], tl.float32)
    for k in tl.static_range((C + BLOCK_C - 1) // BLOCK_C):
        x = load_streams(streams, block, k * BLOCK_C + tl.arange(0, BLOCK_C), N, C)
        sums += (weighted_sum(x, pre, 0, 1, N).to(streams.dtype.element_ty),)
        squares += sums[k].to(tl.float32) * sums[k].to(tl.float32)
    inverse_rms = _inverse_rms(tl.sum(squares, 1, keep_dims=True), block, eps, C)
    for k in tl.static_range((C + BLOCK_C - 1) // BLOCK_C):
        column = k * BLOCK_C + tl.arange(0, BLOCK_C)
        weight = load_norm_weight(norm_weight, block, column, C)
        normalised = (sums[k].to(tl.float32) * inverse_rms).to(norm_weight.dtype.element_ty)
        store_tile(branch_input, block, 0, column, 1, C, normalised.to(tl.float32) * weight)
    return inverse_rms


@triton.jit(do_not_specialize=["tokens"])
def read_kernel(
    streams: tl.tensor,
    partials: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    norm_weight: tl.tensor,
    branch_input: tl.tensor,
    maps: tl.tensor,
    projection: tl.tensor,
    input_norm_eps: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    ITERS: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    EPS_EVERYWHERE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    POST_MAGNITUDE: tl.constexpr,
    POST_OFFSET: tl.constexpr,
    DELAYED: tl.constexpr,
    tokens: tl.tensor,
    GATE: tl.constexpr,
    N: tl.constexpr,
    C: tl.constexpr,
    M: tl.constexpr,
    CHUNK: tl.constexpr,
    SQUARES: tl.constexpr,
    SPANS: tl.constexpr,
    PAD_SPANS: tl.constexpr,
    PAD_N: tl.constexpr,
    PAD_ROW: tl.constexpr,
    MAP_TOKENS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """The first programs make a block's maps. The others need only pre, so they do not wait for Sinkhorn.

    With DELAYED, `streams` is their weighted sum, and only its norm is left to do.
    """
    WIDTH: tl.constexpr = M + SQUARES
    program, blocks = tl.program_id(0), tl.cdiv(tokens, MAP_TOKENS)
    if program < blocks:
        own, row = token_block(program, tokens, MAP_TOKENS), tl.arange(0, PAD_ROW)[None, :]
        totals, factors = tl.zeros([MAP_TOKENS, PAD_ROW], tl.float32), tl.zeros([MAP_TOKENS, PAD_ROW], tl.float32)
        for span in tl.static_range(SPANS):
            totals += load_part(partials, own, span * WIDTH, M, PAD_ROW, SPANS * WIDTH)
        for i in tl.static_range(SQUARES):
            factor = _inverse_rms(
                _total(partials, own, M + i, WIDTH, SPANS, PAD_SPANS), own, norm_eps, N * C // SQUARES
            )
            store_part(projection, own, M + i, 1, M + N + 1, factor)
            factors = tl.where(stream_of(row, N) % SQUARES == i, factor, factors)
        # The rest of the row is unused, but an operator's result must not contain uninitialised memory.
        unused = tl.full([MAP_TOKENS, 2 * PAD_N], 1.0, tl.float32)
        store_part(projection, own, M + SQUARES, N - SQUARES + (norm_weight is None), M + N + 1, unused)
        store_part(projection, own, 0, M, M + N + 1, totals * factors)
        tl.debug_barrier()  # `gates` reads `projection` back in other layouts, and so from other threads.
        gates(
            projection=projection,
            base=base,
            scale=scale,
            maps=maps,
            block=own,
            eps=eps,
            ITERS=ITERS,
            ROWS_FIRST=ROWS_FIRST,
            EPS_EVERYWHERE=EPS_EVERYWHERE,
            LOW=LOW,
            HIGH=HIGH,
            POST_MAGNITUDE=POST_MAGNITUDE,
            POST_OFFSET=POST_OFFSET,
            GATE=GATE,
            N=N,
            M=M,
            PAD_N=PAD_N,
            PAD_ROW=PAD_ROW,
        )
    elif DELAYED:
        if norm_weight is not None:
            block, one = token_block(program - blocks, tokens, BLOCK_T), tl.full([BLOCK_T, 1], 1.0, tl.float32)
            of_norm = _gather_and_normalise(
                streams, (one,), norm_weight, input_norm_eps, branch_input, block=block, N=1, C=C, BLOCK_C=BLOCK_C
            )
            store_part(projection, block, M + N, 1, M + N + 1, of_norm)
    else:
        chunk = chunk_of(program - blocks, tokens, C, CHUNK if norm_weight is None else C, BLOCK_T)
        inverse_rms: tl.tuple = ()
        for i in tl.static_range(SQUARES):
            squares = _total(partials, chunk.block, M + i, WIDTH, SPANS, PAD_SPANS)
            inverse_rms += (_inverse_rms(squares, chunk.block, norm_eps, N * C // SQUARES),)
        pre: tl.tuple = ()
        for i in tl.static_range(N):
            z = _total(partials, chunk.block, i, WIDTH, SPANS, PAD_SPANS) * inverse_rms[i % SQUARES]
            if GATE == FREE_GATE:
                pre += (tl.load(scale) * tanh_and_slope(z).result + tl.load(base + i),)
            else:
                logit = tl.load(scale) * z + tl.load(base + i)
                pre += (sigmoid_and_slope(logit).result + (eps if EPS_EVERYWHERE else 0.0),)
        if norm_weight is None:
            _gather_chunk(streams, pre, branch_input, chunk, N=N, C=C, BLOCK_C=BLOCK_C, STAGES=STAGES)
        else:
            of_norm = _gather_and_normalise(
                streams, pre, norm_weight, input_norm_eps, branch_input, block=chunk.block, N=N, C=C, BLOCK_C=BLOCK_C
            )
            store_part(projection, chunk.block, M + N, 1, M + N + 1, of_norm)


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
    chunk = chunk_of(tl.program_id(0), tokens, C, CHUNK, BLOCK_T)
    pre = load_weights(maps, chunk.block, 0, N, N * (N + 2))
    _gather_chunk(streams, pre, branch_input, chunk, N=N, C=C, BLOCK_C=BLOCK_C, STAGES=STAGES)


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
    chunk = chunk_of(tl.program_id(0), tokens, C, CHUNK, BLOCK_T)
    block = chunk.block
    mixing = load_weights(maps, block, N, N * (N + 1), N * (N + 2))
    for start in tl.range(chunk.first, chunk.end, BLOCK_C, num_stages=STAGES):
        column = start + tl.arange(0, BLOCK_C)
        x = load_streams(streams, block, column, N, C)
        output = load_tile(branch_output, block, 0, column, 1, C)
        for j in tl.static_range(N):
            store_tile(new_streams, block, j, column, N, C, written(x, output, mixing, j, N))
