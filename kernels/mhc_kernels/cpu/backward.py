"""The gradients of the write-back and of the read, for the tokens `start` to `stop`.

`grad` is the gradient of the new streams. Shapes are as in `forward.py`.
"""

from .gates import Slots, gates_backward
from .jit import helper, kernel
from .simd import LANES, REGISTERS, Array, Edge, load, splat, store, total, zero_bank

_FN_ROWS = 12  # Rows of fn's gradient that are summed in registers at once.


@kernel
def write_backward(
    start: int,
    stop: int,
    slots: Slots,
    edge: Edge,
    grad: Array,
    branch_output: Array,
    maps: Array,
    d_output: Array,
    d_maps: Array,
) -> None:
    n = len(slots)
    for token in range(start, stop):
        d_post = zero_bank()
        for c in range(0, grad.shape[2], LANES):
            output, mixed = load(branch_output, (token, c), edge), splat(0)
            for j in range(n):
                values = load(grad, (token, j, c), edge)
                mixed += values * maps[token, n + j]
                d_post[j] += values * output
            store(d_output, (token, c), edge, mixed)
        for row in range(n * (n + 2)):
            d_maps[token, row] = 0
        for j in range(n):
            d_maps[token, n + j] = total(d_post[j])


@helper
def _add_map_gradients(
    x: Array, grad: Array, d_input: Array, token: int, slots: Slots, edge: Edge, grads: Array, lane: int
) -> None:
    """d_pre[i] = x[i] . d_input and d_comb[i, j] = x[i] . grad[j]"""
    n = len(slots)
    d_pre, d_comb = zero_bank(), zero_bank()
    for c in range(0, x.shape[2], LANES):
        for i in range(n):
            values = load(x, (token, i, c), edge)
            d_pre[i] += values * load(d_input, (token, c), edge)
            for j in range(n):
                d_comb[i * n + j] += values * load(grad, (token, j, c), edge)
    for i in range(n):
        grads[i, lane] += total(d_pre[i])
        for j in range(n):
            grads[2 * n + i * n + j, lane] += total(d_comb[i * n + j])


@helper
def _stream_gradients(
    x: Array,
    grad: Array,
    d_input: Array,
    fn: Array,
    maps: Array,
    d_product: Array,
    d_norm: Array,
    first: int,
    count: int,
    slots: Slots,
    edge: Edge,
    d_x: Array,
) -> None:
    """d_x[i] = d_product fn[:, i] + d_norm x[i] + pre[i] d_input + sum_j comb[i, j] grad[j]"""
    n = len(slots)
    tokens = 4 if 8 * n <= REGISTERS else 2
    for lane in range(0, count, tokens):
        for c in range(0, x.shape[2], LANES):
            sums = zero_bank()
            for row in range(fn.shape[0]):
                for i in range(n):
                    weights = load(fn, (row, i, c), edge)
                    for a in range(tokens):
                        sums[a * n + i] += weights * d_product[row, lane + a]
            for a in range(tokens):
                if lane + a < count:
                    token = first + lane + a
                    for i in range(n):
                        sums[a * n + i] += load(x, (token, i, c), edge) * d_norm[lane + a]
                        sums[a * n + i] += load(d_input, (token, c), edge) * maps[token, i]
                        for j in range(n):
                            sums[a * n + i] += load(grad, (token, j, c), edge) * maps[token, 2 * n + i * n + j]
                    for i in range(n):
                        store(d_x, (token, i, c), edge, sums[a * n + i])


@helper
def _add_fn_gradient(x: Array, d_product: Array, first: int, count: int, edge: Edge, d_fn: Array) -> None:
    """d_fn += d_product vec(x), over one tile."""
    rows, n, width = d_fn.shape
    for i in range(n):
        for c in range(0, width, LANES):
            for row in range(0, rows, _FN_ROWS):
                sums = zero_bank()
                for lane in range(count):
                    values = load(x, (first + lane, i, c), edge)
                    for b in range(_FN_ROWS):
                        sums[b] += values * d_product[min(row + b, rows - 1), lane]
                for b in range(_FN_ROWS):
                    if row + b < rows:
                        store(d_fn, (row + b, i, c), edge, load(d_fn, (row + b, i, c), edge) + sums[b])


@kernel
def read_backward(
    start: int,
    stop: int,
    slots: Slots,
    edge: Edge,
    grad: Array,
    d_input: Array,
    d_maps: Array,
    x: Array,
    fn: Array,
    base: Array,
    scale: Array,
    maps: Array,
    projection: Array,
    iters: int,
    eps: float,
    d_x: Array,
    d_fn: Array,
    d_base: Array,
    d_scale: Array,
    scratch: Array,
) -> None:
    """Writes `d_x`, and adds these tokens' share to `d_fn`, `d_base` and `d_scale`."""
    n = len(slots)
    rows = n * (n + 2)
    z, grads, d_norm, divisors = scratch[:rows], scratch[rows : 2 * rows], scratch[2 * rows], scratch[2 * rows + 1 :]
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        for lane in range(count):
            for row in range(rows):
                z[row, lane], grads[row, lane] = projection[first + lane, row], d_maps[first + lane, row]
            _add_map_gradients(x, grad, d_input, first + lane, slots, edge, grads, lane)

        gates_backward(z, base, scale, slots, iters, eps, divisors, grads)

        # From the logits back to the product fn vec(x), and to the norm.
        for lane in range(count):
            inverse_rms, along_z = projection[first + lane, rows], 0.0
            for row in range(rows):
                group, d_logit = min(row // n, 2), grads[row, lane]
                d_base[row] += d_logit
                d_scale[group] += d_logit * z[row, lane]
                along_z += d_logit * scale[group] * z[row, lane]
                grads[row, lane] = d_logit * scale[group] * inverse_rms
            d_norm[lane] = -along_z * inverse_rms * inverse_rms / (n * x.shape[2])

        _stream_gradients(x, grad, d_input, fn, maps, grads, d_norm, first, count, slots, edge, d_x)
        _add_fn_gradient(x, grads, first, count, edge, d_fn)
