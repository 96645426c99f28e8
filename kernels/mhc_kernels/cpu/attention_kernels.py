"""Attention residuals, forward and backward, for the tokens `start` to `stop`.

A token's sources are read from memory once, and stay in cache for its later passes. Their number is known only at run
time, so that one build serves every layer. The running sum may have a dtype of its own, and so comes apart from the
finished sources. An input that does not apply comes with a length of 0.

`edge` is None only if the width is a multiple of STRIDE. The number of queries is compiled in, as a tuple's length.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..attention_arguments import HIGHEST, INVERSE_RMS, MIXTURE_INVERSE_RMS, RECIPROCAL, SCORE, AttentionSettings
from .jit import helper, inline_helper, kernel
from .memory import Operand, View, arrays
from .simd import LANES, Array, Bank, Edge, load, prefetch, splat, spread, store, total, zero_bank

_VECTORS = 4  # Each loop keeps this many independent accumulators, to hide the latency of an addition.
STRIDE = _VECTORS * LANES
# The backward pass prefetches this far ahead, since it reads more arrays than the hardware prefetcher tracks.
_AHEAD = 4 * STRIDE


class Finished(NamedTuple):
    """The finished sources or their gradients, each with a row for every token."""

    addresses: Array  # The address of each source's first row.
    depth: int  # The first `depth` sources are in one stack.
    element: Any  # Any value of the sources' element type.
    row_bytes: int
    width: int


@inline_helper
def _row_of(finished: Finished, source: int, token: int) -> View:
    rows_before = token * (finished.depth if source < finished.depth else 1)
    return finished.addresses[source] + rows_before * finished.row_bytes, finished.element, finished.width


@inline_helper
def _dot_products(x: Array, vectors: Array, count: int, edge: Edge, products: Array) -> float:
    """Fills `products` with those of x and each of the vectors, and gives x's sum of squares."""
    sums, squares = zero_bank(count * _VECTORS), zero_bank(_VECTORS)
    for first in range(0, len(x), STRIDE):
        for k in range(_VECTORS):
            values = load(x, (first + k * LANES,), edge)
            squares[k] += values * values
            for q in range(count):
                sums[q * _VECTORS + k] += values * load(vectors, (q, first + k * LANES), edge)
    for q in range(count):
        products[q] = _total_of(sums, q * _VECTORS)
    return _total_of(squares, 0)


@inline_helper
def _total_of(bank: Bank, first: int) -> float:
    values = bank[first]
    for k in range(1, _VECTORS):
        values += bank[first + k]
    result: float = total(values)
    return result


@inline_helper
def _mix(finished: Finished, running: Array, weights: Array, token: int, edge: Edge, mixture: Array) -> float:
    """Fills `mixture` with the sources' weighted sum, and gives its sum of squares."""
    last, squares = len(finished.addresses), zero_bank(_VECTORS)
    for first in range(0, finished.width, STRIDE):
        sums = zero_bank(_VECTORS)
        for k in range(_VECTORS):
            sums[k] = load(running, (token, first + k * LANES), edge) * spread(weights, (last,))
            prefetch(running, (token + 1, first + k * LANES))
        for j in range(last):
            x, upcoming = arrays((_row_of(finished, j, token), _row_of(finished, j, token + 1)))
            for k in range(_VECTORS):
                sums[k] += load(x, (first + k * LANES,), edge) * spread(weights, (j,))
                prefetch(upcoming, (first + k * LANES,))
        for k in range(_VECTORS):
            squares[k] += sums[k] * sums[k]
            store(mixture, (first + k * LANES,), None, sums[k])
    return _total_of(squares, 0)


@inline_helper
def _softmax(statistics: Array, query: int, settings: AttentionSettings, weights: Array) -> None:
    """Fills `weights` with one query's weight on each source, and notes its highest score and its denominator."""
    sources, highest, denominator = (len(statistics) - SCORE) // 2, statistics[SCORE, query], np.float32(0)
    for j in range(1, sources):
        highest = max(highest, statistics[SCORE + 2 * j, query])
    for j in range(sources):
        weights[j] = math.exp(statistics[SCORE + 2 * j, query] - highest)
        denominator += weights[j]
    reciprocal = np.float32(1) / denominator
    statistics[HIGHEST, query], statistics[RECIPROCAL, query] = highest, reciprocal
    for j in range(sources):
        weights[j] *= reciprocal * statistics[INVERSE_RMS + 2 * j, query] if settings.normalises_values else reciprocal


@inline_helper
def _inverse_rms(squares: float, width: int, eps: float) -> Any:
    return np.float32(1) / np.sqrt(squares / np.float32(width) + np.float32(eps))


@inline_helper
def _score(
    x: Array, source: int, queries: Array, count: int, edge: Edge, settings: AttentionSettings, statistics: Array
) -> None:
    """Notes one source's scores and its 1 / rms in a token's statistics."""
    squares = _dot_products(x, queries, count, edge, products=statistics[SCORE + 2 * source])
    inverse_rms = _inverse_rms(squares, len(x), settings.eps)
    for q in range(count):
        statistics[SCORE + 2 * source, q] *= np.float32(settings.scale) * inverse_rms
        statistics[INVERSE_RMS + 2 * source, q] = inverse_rms


class AttendTensors(NamedTuple):
    last_running: Operand  # The running sum before the branch's output is added.
    branch_output: Operand
    running: Operand  # The same as `last_running` if there is no branch output.
    queries: Operand
    statistics: Operand


@kernel
def attend_to_sources(
    start: int,
    stop: int,
    views: tuple[View, ...],
    edge: Edge,
    plain_finished: tuple[Any, ...],
    norm_weight_views: tuple[View, ...],
    input_views: tuple[View, ...],
    plain_settings: tuple[Any, ...],
    scratch: Array,
) -> None:
    tensors, settings = AttendTensors(*arrays(views)), AttentionSettings(*plain_settings)
    finished, norm_weights, branch_inputs = Finished(*plain_finished), arrays(norm_weight_views), arrays(input_views)
    running, count, width, sources = tensors.running, len(input_views), finished.width, len(finished.addresses) + 1
    mixture, weights = scratch[:-sources], scratch[-sources:]
    for token in range(start, stop):
        if len(tensors.branch_output):
            for c in range(0, width, LANES):
                output = load(tensors.branch_output, (token, c), edge)
                store(running, (token, c), edge, load(tensors.last_running, (token, c), edge) + output)
        statistics = tensors.statistics[token]
        for j in range(sources - 1):
            (x,) = arrays((_row_of(finished, j, token),))
            _score(x, j, tensors.queries, count, edge, settings, statistics)
        _score(running[token], sources - 1, tensors.queries, count, edge, settings, statistics)

        for q in range(count):
            _softmax(statistics, q, settings, weights)
            squares = _mix(finished, running, weights, token, edge, mixture)
            norm_weight, branch_input = norm_weights[q], branch_inputs[q]
            inverse_rms = _inverse_rms(squares, width, settings.norm_eps) if len(norm_weight) else np.float32(1)
            statistics[MIXTURE_INVERSE_RMS, q] = inverse_rms
            for c in range(0, width, LANES):
                values = load(mixture, (c,), None)
                if len(norm_weight):
                    values = values * inverse_rms * load(norm_weight, (c,), edge)
                store(branch_input, (token, c), edge, values)


class _Factors(NamedTuple):
    """One token's numbers for each query and source. A source's gradient is a sum of three kinds of term."""

    softmax: Array  # [Q, L]
    weights: Array  # [Q, L]: the factor on each mixture's gradient, in the source's gradient.
    d_weights: Array  # [Q, L]
    on_query: Array  # [Q, L]: the factor on the query in the source's gradient, and vice versa.
    on_source: Array  # [L]: the factor on the source itself, which comes from its 1 / rms.


FACTOR_ROWS = len(_Factors._fields)


@inline_helper
def _through_the_norm(
    d_input: Array, norm_weight: Array, inverse_rms: float, edge: Edge, mixture: Array, d_norm_weight: Array
) -> None:
    """Turns a token's mixture into its gradient, and adds to that of the norm's weight."""
    width, sums = len(d_input), zero_bank(_VECTORS)
    for first in range(0, width, STRIDE):
        for k in range(_VECTORS):
            c = first + k * LANES
            product = load(d_input, (c,), edge) * (load(mixture, (c,), None) * inverse_rms)
            store(d_norm_weight, (c,), None, load(d_norm_weight, (c,), None) + product)
            sums[k] += product * load(norm_weight, (c,), edge)
    along = splat(_total_of(sums, 0) / np.float32(width) * inverse_rms)
    for c in range(0, width, LANES):
        upstream = load(d_input, (c,), edge) * load(norm_weight, (c,), edge)
        store(mixture, (c,), None, (upstream - along * load(mixture, (c,), None)) * inverse_rms)


@helper
def _through_the_softmax(statistics: Array, width: int, settings: AttentionSettings, factors: _Factors) -> None:
    """Fills `on_query` and `on_source` from the other factors."""
    sources, count = (len(statistics) - SCORE) // 2, statistics.shape[1]
    for j in range(sources):
        factors.on_source[j] = 0
    for q in range(count):
        mean = np.float32(0)
        for j in range(sources):
            mean += factors.weights[q, j] * factors.d_weights[q, j]
        for j in range(sources):
            inverse_rms, through_weight = (
                statistics[INVERSE_RMS + 2 * j, q],
                factors.weights[q, j] * factors.d_weights[q, j],
            )
            d_score = through_weight - factors.softmax[q, j] * mean
            factors.on_query[q, j] = d_score * np.float32(settings.scale) * inverse_rms
            d_log_inverse_rms = d_score * statistics[SCORE + 2 * j, q]
            if settings.normalises_values:
                d_log_inverse_rms += through_weight
            factors.on_source[j] -= d_log_inverse_rms * inverse_rms * inverse_rms / np.float32(width)


class _Columns(NamedTuple):
    """STRIDE columns of one token's vectors for each query, in registers."""

    first: int
    queries: Bank
    d_mixtures: Bank
    d_queries: Bank


@inline_helper
def _source_gradient(
    x: Array,
    later: Array,
    has_later: bool,
    source: int,
    factors: _Factors,
    count: int,
    columns: _Columns,
    edge: Edge,
    d_x: Bank,
) -> None:
    """Fills `d_x` with these columns of one source's gradient, and adds the source's share to the queries'."""
    for k in range(_VECTORS):
        c = columns.first + k * LANES
        prefetch(later, (c + _AHEAD,))
        values = load(x, (c,), edge)
        gradient = values * spread(factors.on_source, (source,))
        for q in range(count):
            place, on_query = q * _VECTORS + k, spread(factors.on_query, (q, source))
            gradient += columns.d_mixtures[place] * spread(factors.weights, (q, source))
            gradient += columns.queries[place] * on_query
            columns.d_queries[place] += values * on_query
        d_x[k] = gradient + load(later, (c,), edge) if has_later else gradient


@inline_helper
def _store_columns(row: Array, first: int, edge: Edge, values: Bank) -> None:
    for k in range(_VECTORS):
        prefetch(row, (first + k * LANES + _AHEAD,))
        store(row, (first + k * LANES,), edge, values[k])


class AttendBackwardTensors(NamedTuple):
    running: Operand
    queries: Operand
    statistics: Operand
    later_d_running: Operand
    d_running: Operand
    d_output: Operand


@kernel
def attend_to_sources_backward(
    start: int,
    stop: int,
    views: tuple[View, ...],
    edge: Edge,
    plain_finished: tuple[Any, ...],
    plain_later: tuple[Any, ...],
    plain_d_finished: tuple[Any, ...],
    norm_weight_views: tuple[View, ...],
    d_input_views: tuple[View, ...],
    plain_settings: tuple[Any, ...],
    rows: Array,
    scratch: Array,
) -> None:
    """Computes the gradients.

    `rows` is `[3, Q, padded C]`: partial sums for the queries and norm weights, and scratch.
    """
    tensors, settings = AttendBackwardTensors(*arrays(views)), AttentionSettings(*plain_settings)
    finished, later, d_finished = Finished(*plain_finished), Finished(*plain_later), Finished(*plain_d_finished)
    norm_weights, d_inputs = arrays(norm_weight_views), arrays(d_input_views)
    running, count, width, last = tensors.running, len(d_input_views), finished.width, len(finished.addresses)
    d_queries, d_norm_weights, d_mixtures = rows[0], rows[1], rows[2]
    factors, sources = _Factors(scratch[0], scratch[1], scratch[2], scratch[3], scratch[4, 0]), last + 1
    has_later, has_later_running = len(later.addresses) > 0, len(tensors.later_d_running) > 0
    for token in range(start, stop):
        statistics = tensors.statistics[token]
        for q in range(count):
            for j in range(sources):
                share = math.exp(statistics[SCORE + 2 * j, q] - statistics[HIGHEST, q]) * statistics[RECIPROCAL, q]
                factors.softmax[q, j] = share
                factors.weights[q, j] = (
                    share * statistics[INVERSE_RMS + 2 * j, q] if settings.normalises_values else share
                )
            d_input, inverse_rms = d_inputs[q][token], statistics[MIXTURE_INVERSE_RMS, q]
            if len(norm_weights[q]):
                _mix(finished, running, factors.weights[q], token, edge, d_mixtures[q])
                _through_the_norm(d_input, norm_weights[q], inverse_rms, edge, d_mixtures[q], d_norm_weights[q])
            else:
                for c in range(0, width, LANES):
                    store(d_mixtures, (q, c), None, load(d_input, (c,), edge))

        for j in range(last):
            (x,) = arrays((_row_of(finished, j, token),))
            _dot_products(x, d_mixtures, count, edge, products=factors.d_weights[:, j])
        _dot_products(running[token], d_mixtures, count, edge, products=factors.d_weights[:, last])
        _through_the_softmax(statistics, width, settings, factors)

        for first in range(0, width, STRIDE):
            size, d_x = count * _VECTORS, zero_bank(_VECTORS)
            columns = _Columns(first, zero_bank(size), zero_bank(size), zero_bank(size))
            for q in range(count):
                for k in range(_VECTORS):
                    columns.queries[q * _VECTORS + k] = load(tensors.queries, (q, first + k * LANES), edge)
                    columns.d_mixtures[q * _VECTORS + k] = load(d_mixtures, (q, first + k * LANES), None)
            for j in range(last):
                x, d_row = arrays((_row_of(finished, j, token), _row_of(d_finished, j, token)))
                (later_row,) = arrays((_row_of(later, j, token),)) if has_later else (x,)
                _source_gradient(x, later_row, has_later, j, factors, count, columns, edge, d_x)
                _store_columns(d_row, first, edge, d_x)
            later_d_x = tensors.later_d_running[token]
            _source_gradient(running[token], later_d_x, has_later_running, last, factors, count, columns, edge, d_x)
            _store_columns(tensors.d_running[token], first, edge, d_x)
            if len(tensors.d_output):
                _store_columns(tensors.d_output[token], first, edge, d_x)
            for q in range(count):
                for k in range(_VECTORS):
                    place = q, first + k * LANES
                    store(d_queries, place, None, load(d_queries, place, None) + columns.d_queries[q * _VECTORS + k])


@kernel
def sum_attention_partials(rows: Array, d_queries_view: View, d_norm_weight_views: tuple[View, ...]) -> None:
    """Adds up all parts' `rows` of the backward kernel, in order."""
    d_queries, d_norm_weights = arrays((d_queries_view,))[0], arrays(d_norm_weight_views)
    for q in range(len(d_queries)):
        _sum_over_all_parts(rows, 0, q, d_queries[q])
        _sum_over_all_parts(rows, 1, q, d_norm_weights[q])


@inline_helper
def _sum_over_all_parts(rows: Array, row: int, query: int, result: Array) -> None:
    for c in range(0, len(result), LANES):
        values = splat(0)
        for part in range(len(rows)):
            values += load(rows, (part, row, query, c), None)
        store(result, (c,), len(result), values)
