"""Attention residuals, forward and backward. A program holds whole rows of a few tokens, and loops over the sources.

The forward pass reads each source once, with an online softmax. The backward pass reads each from memory to make the
mixtures again, and a second time from cache. The number of sources is known only at run time, so that one build serves
every layer. A launch takes GROUP of the Q queries, from `first_query` on: as many as fit in registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..attention_arguments import HIGHEST, INVERSE_RMS, MIXTURE_INVERSE_RMS, RECIPROCAL, SCORE
from .tiles import RowBlock, load_as_stored, load_norm_weight, load_tile, store_tile, token_block, zero_tiles

_HIGHEST, _RECIPROCAL = tl.constexpr(HIGHEST), tl.constexpr(RECIPROCAL)
_MIXTURE_INVERSE_RMS = tl.constexpr(MIXTURE_INVERSE_RMS)
_SCORE, _INVERSE_RMS = tl.constexpr(SCORE), tl.constexpr(INVERSE_RMS)
# Triton must not specialise on these, or some values would trigger a recompilation.
_COUNTS = ["first_query", "depth", "finished", "tokens"]


class OnlineSoftmaxes(NamedTuple):
    """Each query's sums over the sources so far, which are relative to the exponential of its highest score."""

    highest: tl.tuple
    denominator: tl.tuple
    mixture: tl.tuple


class Statistics(NamedTuple):
    """Where each token's statistics for the first query of a launch begin. `attention_arguments.py` has the layout."""

    start: tl.tensor  # [BLOCK_T, 1]
    exists: tl.tensor


@triton.jit
def _statistics_of(
    statistics: tl.tensor, block: RowBlock, first_query: tl.tensor, sources: tl.tensor, Q: tl.constexpr
) -> Statistics:
    return Statistics(statistics + block.row[:, None] * (_SCORE + 2 * sources) * Q + first_query, block.exists[:, None])


@triton.jit
def _at_source(statistics: Statistics, source: tl.tensor, Q: tl.constexpr) -> Statistics:
    """Advances the pointers from the rows of the first source to those of this one."""
    return Statistics(statistics.start + 2 * source * Q, statistics.exists)


@triton.jit
def _note(statistics: Statistics, ROW: tl.constexpr, QUERY: tl.constexpr, Q: tl.constexpr, values: tl.tensor) -> None:
    tl.store(statistics.start + (ROW * Q + QUERY), values, statistics.exists)


@triton.jit
def _noted(statistics: Statistics, ROW: tl.constexpr, QUERY: tl.constexpr, Q: tl.constexpr) -> tl.tensor:
    return tl.load(statistics.start + (ROW * Q + QUERY), statistics.exists, other=0.0)


@triton.jit
def _pick(pointers: tl.tuple, index: tl.tensor) -> tl.tensor:
    """Returns `pointers[index]` for a run-time index. It goes bit by bit, since each comparison may take a register."""
    if len(pointers) == 1:
        pointer = pointers[0]
    else:
        half: tl.tuple = ()
        for even in tl.static_range(0, len(pointers), 2):
            half += (tl.where((index & 1) == 0, pointers[even], pointers[(even + 1) % len(pointers)]),)
        pointer = _pick(half, index >> 1)
    return pointer


@triton.jit
def _locate_source(
    stack: tl.tensor, blocks: tl.tuple, source: tl.tensor, depth: tl.tensor, block: RowBlock, C: tl.constexpr
) -> tl.tensor:
    """Returns the address of each token's row, `[BLOCK_T, 1]`, in a finished source or its gradient."""
    pointer, row = _pick(blocks, source - depth), block.row
    if stack is not None:
        pointer = tl.where(source < depth, stack, pointer)
        row = row * tl.where(source < depth, depth, 1) + tl.where(source < depth, source, 0)
    return pointer + row[:, None] * C


@triton.jit
def _load_queries(
    queries: tl.tensor, scale: tl.tensor, block: RowBlock, column: tl.tensor, GROUP: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    tiles: tl.tuple = ()
    for q in tl.static_range(GROUP):
        tiles += (scale * load_norm_weight(queries + q * C, block, column, C),)
    return tiles


@triton.jit
def _row_dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.sum(left * right, 1, keep_dims=True)


@triton.jit
def _inverse_rms_of(x: tl.tensor, eps: tl.tensor, block: RowBlock, C: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(_row_dot(x, x) / C + tl.where(block.exists[:, None], eps, 1.0))


@triton.jit
def _take_in(
    softmaxes: OnlineSoftmaxes,
    x: tl.tensor,
    inverse_rms: tl.tensor,
    queries: tl.tuple,
    statistics: Statistics,
    Q: tl.constexpr,
    NORMALISES_VALUES: tl.constexpr,
) -> OnlineSoftmaxes:
    """Adds one source to each query's sums, and notes its scores. The queries have been scaled."""
    highest: tl.tuple = ()
    denominator: tl.tuple = ()
    mixture: tl.tuple = ()
    for q in tl.static_range(len(queries)):
        score = _row_dot(x, queries[q]) * inverse_rms
        _note(statistics, _SCORE, q, Q, score)
        _note(statistics, _INVERSE_RMS, q, Q, inverse_rms)
        highest += (tl.maximum(softmaxes.highest[q], score),)
        kept, share = tl.exp(softmaxes.highest[q] - highest[q]), tl.exp(score - highest[q])
        denominator += (kept * softmaxes.denominator[q] + share,)
        mixture += (kept * softmaxes.mixture[q] + (share * inverse_rms if NORMALISES_VALUES else share) * x,)
    return OnlineSoftmaxes(highest, denominator, mixture)


@triton.jit(do_not_specialize=_COUNTS)
def attend_kernel(
    running: tl.tensor,
    branch_output: tl.tensor,
    stack: tl.tensor,
    blocks: tl.tuple,
    queries: tl.tensor,
    norm_weights: tl.tuple,
    branch_inputs: tl.tuple,
    new_running: tl.tensor,
    statistics: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    scale: tl.tensor,
    first_query: tl.tensor,
    depth: tl.tensor,
    finished: tl.tensor,
    NORMALISES_VALUES: tl.constexpr,
    tokens: tl.tensor,
    C: tl.constexpr,
    Q: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = len(branch_inputs)
    block, column = token_block(tl.program_id(0), tokens, BLOCK_T), tl.arange(0, BLOCK_C)
    inside = block.exists[:, None] & (column < C)[None, :]
    noted = _statistics_of(statistics, block, first_query, finished + 1, Q)
    x = load_tile(running, block, 0, column, 1, C)
    if branch_output is not None:
        x = (x + load_tile(branch_output, block, 0, column, 1, C)).to(new_running.dtype.element_ty).to(tl.float32)
        store_tile(new_running, block, 0, column, 1, C, x)

    scaled = _load_queries(queries + first_query * C, scale, block, column, GROUP, C)
    lowest: tl.tuple = ()
    for _ in tl.static_range(GROUP):
        lowest += (tl.full([BLOCK_T, 1], float("-inf"), tl.float32),)
    softmaxes = OnlineSoftmaxes(lowest, zero_tiles(GROUP, BLOCK_T, 1), zero_tiles(GROUP, BLOCK_T, BLOCK_C))
    inverse_rms = _inverse_rms_of(x, eps, block, C)
    softmaxes = _take_in(softmaxes, x, inverse_rms, scaled, _at_source(noted, finished, Q), Q, NORMALISES_VALUES)
    for source in tl.range(finished, num_stages=STAGES):
        rows = _locate_source(stack, blocks, source, depth, block, C)
        x = tl.load(rows + column[None, :], inside, other=0.0).to(tl.float32)
        inverse_rms = _inverse_rms_of(x, eps, block, C)
        softmaxes = _take_in(softmaxes, x, inverse_rms, scaled, _at_source(noted, source, Q), Q, NORMALISES_VALUES)

    for q in tl.static_range(GROUP):
        reciprocal = 1 / softmaxes.denominator[q]
        mixture, inverse_rms = softmaxes.mixture[q] * reciprocal, tl.full([BLOCK_T, 1], 1, tl.float32)
        if norm_weights is not None:
            inverse_rms = _inverse_rms_of(mixture, norm_eps, block, C)
            mixture = mixture * inverse_rms * load_norm_weight(norm_weights[q], block, column, C)
        store_tile(branch_inputs[q], block, 0, column, 1, C, mixture)
        _note(noted, _HIGHEST, q, Q, softmaxes.highest[q])
        _note(noted, _RECIPROCAL, q, Q, reciprocal)
        _note(noted, _MIXTURE_INVERSE_RMS, q, Q, inverse_rms)


class SoftmaxScales(NamedTuple):
    """The factors that turn each query's scores into its softmax."""

    highest: tl.tuple
    reciprocal: tl.tuple


@triton.jit
def _noted_row(statistics: Statistics, ROW: tl.constexpr, GROUP: tl.constexpr, Q: tl.constexpr) -> tl.tuple:
    row: tl.tuple = ()
    for q in tl.static_range(GROUP):
        row += (_noted(statistics, ROW, q, Q),)
    return row


@triton.jit
def _share_of(score: tl.tensor, scales: SoftmaxScales, QUERY: tl.constexpr) -> tl.tensor:
    return tl.exp(score - scales.highest[QUERY]) * scales.reciprocal[QUERY]


@triton.jit
def _add_to_mixtures(
    mixtures: tl.tuple,
    x: tl.tensor,
    statistics: Statistics,
    scales: SoftmaxScales,
    Q: tl.constexpr,
    NORMALISES_VALUES: tl.constexpr,
) -> tl.tuple:
    updated: tl.tuple = ()
    for q in tl.static_range(len(mixtures)):
        weight = _share_of(_noted(statistics, _SCORE, q, Q), scales, q)
        if NORMALISES_VALUES:
            weight *= _noted(statistics, _INVERSE_RMS, 0, Q)
        updated += (mixtures[q] + weight * x,)
    return updated


class QueryTiles(NamedTuple):
    """The tiles of each query that a token's gradient needs, whatever the source."""

    query: tl.tuple
    d_mixture: tl.tuple
    mean: tl.tuple  # d_mixture . mixture, which equals the softmax-weighted mean of the softmax's gradient.


@triton.jit
def _through_one_source(
    x: tl.tensor,
    later_d_x: tl.tensor,
    tiles: QueryTiles,
    scales: SoftmaxScales,
    d_queries: tl.tuple,
    statistics: Statistics,
    scale: tl.tensor,
    C: tl.constexpr,
    Q: tl.constexpr,
    NORMALISES_VALUES: tl.constexpr,
) -> tl.tuple:
    """Returns the source's gradient and the queries', with all added to them that passes through this source."""
    inverse_rms = _noted(statistics, _INVERSE_RMS, 0, Q)
    d_log_inverse_rms = tl.zeros_like(inverse_rms)
    weights: tl.tuple = ()
    on_queries: tl.tuple = ()
    for q in tl.static_range(len(d_queries)):
        score = _noted(statistics, _SCORE, q, Q)
        share = _share_of(score, scales, q)
        weight = share * inverse_rms if NORMALISES_VALUES else share
        through_weight = weight * _row_dot(x, tiles.d_mixture[q])
        d_score = through_weight - share * tiles.mean[q]
        d_log_inverse_rms += d_score * score
        if NORMALISES_VALUES:
            d_log_inverse_rms += through_weight
        weights += (weight,)
        on_queries += (d_score * scale * inverse_rms,)

    d_x = later_d_x.to(tl.float32) - d_log_inverse_rms * inverse_rms * inverse_rms / C * x
    updated: tl.tuple = ()
    for q in tl.static_range(len(d_queries)):
        d_x += weights[q] * tiles.d_mixture[q]
        d_x += on_queries[q] * tiles.query[q]
        updated += (d_queries[q] + on_queries[q] * x,)
    return d_x, updated


@triton.jit(do_not_specialize=[*_COUNTS, "has_later", "has_later_running"])
def attend_backward_kernel(
    running: tl.tensor,
    stack: tl.tensor,
    blocks: tl.tuple,
    queries: tl.tensor,
    norm_weights: tl.tuple,
    statistics: tl.tensor,
    d_inputs: tl.tuple,
    later_d_running: tl.tensor,
    later_d_stack: tl.tensor,
    later_d_blocks: tl.tuple,
    d_running: tl.tensor,
    d_output: tl.tensor,
    d_stack: tl.tensor,
    d_blocks: tl.tuple,
    partials: tl.tensor,
    scale: tl.tensor,
    first_query: tl.tensor,
    depth: tl.tensor,
    finished: tl.tensor,
    has_later: tl.tensor,
    has_later_running: tl.tensor,
    NORMALISES_VALUES: tl.constexpr,
    tokens: tl.tensor,
    C: tl.constexpr,
    Q: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes the gradients.

    `partials` is `[programs, 2, Q, C]`: partial sums for the queries and the norm weights.
    """
    GROUP: tl.constexpr = len(d_inputs)
    column = tl.arange(0, BLOCK_C)
    d_queries, d_norm_weights = zero_tiles(GROUP, BLOCK_T, BLOCK_C), zero_tiles(GROUP, BLOCK_T, BLOCK_C)
    for index in tl.range(tl.program_id(0), tl.cdiv(tokens, BLOCK_T), tl.num_programs(0), num_stages=1):
        block = token_block(index, tokens, BLOCK_T)
        inside = block.exists[:, None] & (column < C)[None, :]
        noted = _statistics_of(statistics, block, first_query, finished + 1, Q)
        scales = SoftmaxScales(_noted_row(noted, _HIGHEST, GROUP, Q), _noted_row(noted, _RECIPROCAL, GROUP, Q))

        x = load_tile(running, block, 0, column, 1, C)
        mixtures = zero_tiles(GROUP, BLOCK_T, BLOCK_C)
        mixtures = _add_to_mixtures(mixtures, x, _at_source(noted, finished, Q), scales, Q, NORMALISES_VALUES)
        # This loop has half the loads of the next one, so it can be pipelined twice as deep.
        for step in tl.range(finished, num_stages=2 * STAGES - 1):
            # Go in reverse, so that the next loop begins with the sources that are freshest in cache.
            source = finished - 1 - step
            rows = _locate_source(stack, blocks, source, depth, block, C)
            x = tl.load(rows + column[None, :], inside, other=0.0).to(tl.float32)
            mixtures = _add_to_mixtures(mixtures, x, _at_source(noted, source, Q), scales, Q, NORMALISES_VALUES)

        d_mixtures: tl.tuple = ()
        means: tl.tuple = ()
        summed: tl.tuple = ()
        for q in tl.static_range(GROUP):
            d_mixture = load_tile(d_inputs[q], block, 0, column, 1, C)
            if norm_weights is not None:
                inverse_rms = _noted(noted, _MIXTURE_INVERSE_RMS, q, Q)
                normalised = mixtures[q] * inverse_rms
                summed += (d_norm_weights[q] + d_mixture * normalised,)
                upstream = d_mixture * load_norm_weight(norm_weights[q], block, column, C)
                d_mixture = (upstream - _row_dot(upstream, normalised) / C * normalised) * inverse_rms
                # The condition is never true. Without a use of `summed` here, LLVM moves that sum past the next loop,
                # and its two terms spill from registers.
                d_mixture = tl.where(finished < 0, summed[q], d_mixture)
            d_mixtures += (d_mixture,)
            means += (_row_dot(d_mixture, mixtures[q]),)
        if norm_weights is not None:
            d_norm_weights = summed

        tiles = QueryTiles(_load_queries(queries + first_query * C, 1.0, block, column, GROUP, C), d_mixtures, means)
        for source in tl.range(finished, num_stages=STAGES):
            rows = _locate_source(stack, blocks, source, depth, block, C)
            later_rows = _locate_source(later_d_stack, later_d_blocks, source, depth, block, C)
            x = _load_for_the_last_time(rows + column[None, :], inside).to(tl.float32)
            d_x = _load_for_the_last_time(later_rows + column[None, :], inside & (has_later != 0))
            d_x, d_queries = _through_one_source(
                x, d_x, tiles, scales, d_queries, _at_source(noted, source, Q), scale, C, Q, NORMALISES_VALUES
            )
            rows = _locate_source(d_stack, d_blocks, source, depth, block, C)
            tl.store(rows + column[None, :], d_x, inside, eviction_policy="evict_first")

        x = load_tile(running, block, 0, column, 1, C)
        with_later = RowBlock(block.row, block.exists & (has_later_running != 0))
        d_x = load_as_stored(later_d_running, with_later, 0, column, 1, C)
        d_x, d_queries = _through_one_source(
            x, d_x, tiles, scales, d_queries, _at_source(noted, finished, Q), scale, C, Q, NORMALISES_VALUES
        )
        store_tile(d_running, block, 0, column, 1, C, d_x)
        if d_output is not None:
            store_tile(d_output, block, 0, column, 1, C, d_x)

    own = partials + (tl.program_id(0).to(tl.int64) * 2 * Q + first_query) * C + column
    for q in tl.static_range(GROUP):
        tl.store(own + q * C, tl.sum(d_queries[q], 0), column < C)
        if norm_weights is not None:
            tl.store(own + (Q + q) * C, tl.sum(d_norm_weights[q], 0), column < C)


@triton.jit
def _load_for_the_last_time(address: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Loads rows with a hint to evict them, which leaves the cache to rows that will be read again."""
    return tl.load(address, inside, other=0.0, eviction_policy="evict_first")


@triton.jit
def _sum_of_programs(
    partials: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    count: tl.tensor,
    C: tl.constexpr,
    Q: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> tl.tensor:
    sums = tl.zeros([BLOCK_T, column.shape[0]], tl.float32)
    for index in range(tl.cdiv(count, BLOCK_T)):
        sums += load_tile(partials, token_block(index, count, BLOCK_T), row, column, 2 * Q, C)
    return tl.sum(sums, 0, keep_dims=True)


@triton.jit(do_not_specialize=["tokens"])
def sum_attention_partials_kernel(
    partials: tl.tensor,
    d_queries: tl.tensor,
    d_norm_weights: tl.tuple,
    tokens: tl.tensor,
    C: tl.constexpr,
    Q: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Adds up the backward kernel's partial sums in a fixed order. `tokens` is the number of its programs."""
    column, query = tl.program_id(0) * BLOCK_C + tl.arange(0, BLOCK_C), tl.program_id(1)
    place = column[None, :]
    tl.store(d_queries + query * C + place, _sum_of_programs(partials, query, column, tokens, C, Q, BLOCK_T), place < C)
    if d_norm_weights is not None:
        sums = _sum_of_programs(partials, Q + query, column, tokens, C, Q, BLOCK_T)
        tl.store(_pick(d_norm_weights, query) + place, sums, place < C)
