"""The gates, which turn the projection into the maps, forward and backward, with one token in each lane.

A tile is a float32 array `[rows, LANES]` whose rows are ordered like those of `fn`, or like the maps. `places[p, j]` is
the row of the maps to which permutation p adds for new stream j. It is empty for the other gates.
"""

from ..reference import FREE, IDENTITY, SINKHORN, Settings
from .functions import exponential, logistic, logistic_slope
from .jit import helper, inline_helper
from .simd import Array, Bank, Vector, equal, load, maximum, minimum, splat, store, zero_bank

# This tuple has one entry per stream. Its length is part of its Numba type, so n is a constant and loops over it
# unroll.
Slots = tuple[int, ...]


@inline_helper
def _logit(z: Array, base: Array, scale: Array, group: int, row: int) -> Vector:
    return load(z, (row, 0), None) * scale[group] + base[row]


@inline_helper
def _comb_row(n: int, k: int, settings: Settings) -> int:
    """Returns the row of `fn` behind entry k of the matrix. The other Sinkhorn order works on the transpose."""
    return 2 * n + (k % n * n + k // n if settings.rows_first else k)


@inline_helper
def _clamp(logit: Vector, settings: Settings) -> Vector:
    return minimum(settings.clamp_max, maximum(settings.clamp_min, logit))


@inline_helper
def _offset(settings: Settings) -> float:
    """Returns `Settings.offset`, since Numba knows no properties."""
    return settings.eps if settings.eps_everywhere else 0.0


@inline_helper
def _softmax(z: Array, base: Array, scale: Array, n: int, settings: Settings, comb: Bank) -> None:
    for i in range(n):
        largest, row_sum = splat(-3e38), splat(settings.eps - _offset(settings))
        for k in range(i * n, i * n + n):
            comb[k] = _clamp(_logit(z, base, scale, 2, _comb_row(n, k, settings)), settings)
            largest = maximum(largest, comb[k])
        for k in range(i * n, i * n + n):
            comb[k] = exponential(comb[k] - largest)
            row_sum += comb[k]
        inverse = 1 / row_sum
        for k in range(i * n, i * n + n):
            comb[k] *= inverse


@inline_helper
def _normalize(comb: Bank, n: int, across: int, along: int, eps: float, divisors: Array, step: int) -> None:
    """Divides each line by its sum. Strides (n, 1) make the lines rows, and (1, n) columns."""
    for line in range(n):
        line_sum = splat(eps)
        for k in range(n):
            line_sum += comb[line * across + k * along]
        store(divisors, (step * n + line, 0), None, line_sum)
        inverse = 1 / line_sum
        for k in range(n):
            comb[line * across + k * along] *= inverse


@inline_helper
def _normalize_backward(comb: Bank, grad: Bank, n: int, across: int, along: int, divisors: Array, step: int) -> None:
    """Takes `comb` and its gradient back through one `_normalize`."""
    for line in range(n):
        inner = splat(0)
        for k in range(n):
            inner += grad[line * across + k * along] * comb[line * across + k * along]
        divisor = load(divisors, (step * n + line, 0), None)
        inverse = 1 / divisor
        for k in range(n):
            entry = line * across + k * along
            grad[entry] = (grad[entry] - inner) * inverse
            comb[entry] *= divisor


@inline_helper
def _sinkhorn(softmax: Bank, n: int, settings: Settings, divisors: Array, comb: Bank) -> None:
    for k in range(n * n):
        comb[k] = softmax[k] + _offset(settings)
    for turn in range(settings.iters):
        if turn:
            _normalize(comb, n, across=n, along=1, eps=settings.eps, divisors=divisors, step=2 * turn - 1)
        _normalize(comb, n, across=1, along=n, eps=settings.eps, divisors=divisors, step=2 * turn)


@inline_helper
def tanh_and_slope(z: Vector) -> tuple[Vector, Vector]:
    """Returns tanh and its derivative. Near zero, where a new connection's z lies, only the series is precise."""
    near, decay = minimum(0.25, maximum(-0.25, z)), exponential(-2 * z)
    is_near, square = equal(z, near), near * near
    series = near * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return is_near * series + (1 - is_near) * ((1 - decay) / (1 + decay)), 4 * logistic_slope(2 * z)


@inline_helper
def stream_of(row: int, n: int) -> int:
    """Returns the stream that a row of the free gate projects."""
    return row % n if row < 2 * n else row // n - 2


@helper
def _permutation_weights(z: Array, base: Array, scale: Array, n: int) -> None:
    """Turns the permutations' rows of the tile `z` into the softmax of their logits."""
    largest, row_sum = splat(-3e38), splat(0)
    for row in range(2 * n, len(base)):
        largest = maximum(largest, _logit(z, base, scale, 2, row))
    for row in range(2 * n, len(base)):
        power = exponential(_logit(z, base, scale, 2, row) - largest)
        store(z, (row, 0), None, power)
        row_sum += power
    inverse = 1 / row_sum
    for row in range(2 * n, len(base)):
        store(z, (row, 0), None, load(z, (row, 0), None) * inverse)


@helper
def gates(
    z: Array, base: Array, scale: Array, slots: Slots, settings: Settings, places: Array, spare: Array, maps: Array
) -> None:
    """Fills the tile `maps` from the tile `z`. Both `z` and `spare` are scratch space."""
    n, gate = len(slots), settings.gate
    if gate == FREE:
        for row in range(len(base)):
            value, _ = tanh_and_slope(load(z, (row, 0), None))
            store(maps, (row, 0), None, value * scale[min(row // n, 2)] + base[row])
        return
    for i in range(n):
        store(maps, (i, 0), None, logistic(_logit(z, base, scale, 0, i)) + _offset(settings))
        post = logistic(_logit(z, base, scale, 1, n + i))
        store(maps, (n + i, 0), None, settings.post_magnitude * post + settings.post_offset)
    if gate != SINKHORN:
        for k in range(n * n):
            store(maps, (2 * n + k, 0), None, splat(gate == IDENTITY and k // n == k % n))
        _permutation_weights(z, base, scale, n)
        for number in range(len(places)):
            for j in range(n):
                place = places[number, j], 0
                store(maps, place, None, load(maps, place, None) + load(z, (2 * n + number, 0), None))
        return
    softmax, comb = zero_bank(n * n), zero_bank(n * n)
    _softmax(z, base, scale, n, settings, softmax)
    _sinkhorn(softmax, n, settings, spare, comb)
    for k in range(n * n):
        store(maps, (_comb_row(n, k, settings), 0), None, comb[k])


@helper
def _permutations_backward(
    z: Array, base: Array, scale: Array, n: int, places: Array, weights: Array, grads: Array
) -> None:
    for row in range(2 * n, len(base)):
        store(weights, (row, 0), None, load(z, (row, 0), None))
    _permutation_weights(weights, base, scale, n)
    d_weights, inner = zero_bank(len(places)), splat(0)
    for number in range(len(places)):
        for j in range(n):
            d_weights[number] += load(grads, (places[number, j], 0), None)
        inner += d_weights[number] * load(weights, (2 * n + number, 0), None)
    for number in range(len(places)):
        row = 2 * n + number
        store(grads, (row, 0), None, load(weights, (row, 0), None) * (d_weights[number] - inner))


@helper
def gates_backward(
    z: Array,
    base: Array,
    scale: Array,
    slots: Slots,
    settings: Settings,
    places: Array,
    divisors: Array,
    grads: Array,
) -> None:
    """Turns the tile `grads` from the maps' gradients into the logits'. The free gate's maps are its logits."""
    n, gate = len(slots), settings.gate
    if gate == FREE:
        return
    for row in range(2 * n):
        slope = (1.0 if row < n else settings.post_magnitude) * logistic_slope(_logit(z, base, scale, row // n, row))
        store(grads, (row, 0), None, load(grads, (row, 0), None) * slope)
    if gate != SINKHORN:
        _permutations_backward(z, base, scale, n, places=places, weights=divisors, grads=grads)
        return

    softmax, comb, grad = zero_bank(n * n), zero_bank(n * n), zero_bank(n * n)
    _softmax(z, base, scale, n, settings, softmax)
    _sinkhorn(softmax, n, settings, divisors, comb)
    for k in range(n * n):
        grad[k] = load(grads, (_comb_row(n, k, settings), 0), None)
    for turn in range(settings.iters - 1, -1, -1):
        _normalize_backward(comb, grad, n, across=1, along=n, divisors=divisors, step=2 * turn)
        if turn:
            _normalize_backward(comb, grad, n, across=n, along=1, divisors=divisors, step=2 * turn - 1)
    for i in range(n):
        inner = splat(0)
        for k in range(i * n, i * n + n):
            inner += grad[k] * softmax[k]
        for k in range(i * n, i * n + n):
            row = _comb_row(n, k, settings)
            logit = _logit(z, base, scale, 2, row)
            store(grads, (row, 0), None, softmax[k] * (grad[k] - inner) * equal(logit, _clamp(logit, settings)))
