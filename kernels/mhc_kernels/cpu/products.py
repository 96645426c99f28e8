"""Two matrix products that keep a block of sums in registers, for operands that are too thin for the BLAS.

A block that passes the end of an axis repeats its last row or vector. `edge` is that of the vectors' axis.
"""

from .jit import helper
from .simd import LANES, REGISTERS, Array, Edge, load, prefetch, spread, store, total, zero_bank

_HEIGHT, _BREADTH = 4, REGISTERS // 8
_STREAMED_ROWS = 4


@helper
def _dot_products_of_one(left: Array, right: Array, edge: Edge, result: Array, offset: int) -> None:
    """Computes one token's products. That is bound by memory latency, so it prefetches."""
    rows, size = right.shape
    for row in range(0, rows, _STREAMED_ROWS):
        sums = zero_bank(_STREAMED_ROWS)
        for c in range(0, size, LANES):
            values = load(left, (0, c), edge)
            for b in range(_STREAMED_ROWS):
                prefetch(right, (row + _STREAMED_ROWS + b, c))
                sums[b] += values * load(right, (min(row + b, rows - 1), c), edge)
        for b in range(_STREAMED_ROWS):
            result[0, offset + min(row + b, rows - 1)] = total(sums[b])


@helper
def dot_products(left: Array, right: Array, edge: Edge, result: Array, offset: int) -> None:
    """Computes result[t, offset + r] = left[t] . right[r], in float32. It reads `right` once."""
    (tokens, size), rows = left.shape, len(right)
    if tokens == 1:
        _dot_products_of_one(left, right, edge, result, offset)
        return
    for row in range(0, rows, _BREADTH):
        for token in range(0, tokens, _HEIGHT):
            sums = zero_bank(_HEIGHT * _BREADTH)
            ahead = row + _BREADTH + token // _HEIGHT % _BREADTH  # Each pass prefetches one of the next rows.
            for c in range(0, size, LANES):
                prefetch(right, (ahead, c))
                for a in range(_HEIGHT):
                    values = load(left, (min(token + a, tokens - 1), c), edge)
                    for b in range(_BREADTH):
                        sums[a * _BREADTH + b] += values * load(right, (min(row + b, rows - 1), c), edge)
            for a in range(_HEIGHT):
                if token + a < tokens:
                    for b in range(_BREADTH):
                        result[token + a, offset + min(row + b, rows - 1)] = total(sums[a * _BREADTH + b])


@helper
def weighted_rows(weights: Array, vectors: Array, edge: Edge, result: Array, adds: bool) -> None:
    """Computes result[m] = sum_j weights[m, j] vectors[j], or adds that if `adds` is set. `weights` has any strides."""
    (rows, count), size = weights.shape, vectors.shape[1]
    last = (size - 1) // LANES * LANES
    for c in range(0, size, _BREADTH * LANES):
        for row in range(0, rows, _HEIGHT):
            sums = zero_bank(_HEIGHT * _BREADTH)
            # Each pass prefetches a part of the next block of columns.
            ahead = c + _BREADTH * LANES + row // _HEIGHT % _BREADTH * LANES
            for a in range(_HEIGHT):
                for b in range(_BREADTH):
                    prefetch(result, (row + a, c + (_BREADTH + b) * LANES))
            for j in range(count):
                prefetch(vectors, (j, ahead))
                for a in range(_HEIGHT):
                    weight = spread(weights, (min(row + a, rows - 1), j))
                    for b in range(_BREADTH):
                        sums[a * _BREADTH + b] += weight * load(vectors, (j, min(c + b * LANES, last)), edge)
            for a in range(_HEIGHT):
                for b in range(_BREADTH):
                    if row + a < rows and c + b * LANES < size:
                        place, values = (row + a, c + b * LANES), sums[a * _BREADTH + b]
                        store(result, place, edge, values + load(result, place, edge) if adds else values)
