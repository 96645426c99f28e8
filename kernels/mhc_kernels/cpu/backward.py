"""The gradients of the write-back and of the read, for the tokens `start` to `stop`.

`grad` is the gradient of the new streams. Shapes are as in `forward.py`, but `fn` and `d_fn` are cut into panels
`[C / LANES, (2n + n^2) n LANES]`, so that the loops below read them in order and at constant offsets.
"""

from .gates import Constants, Slots, gates_backward
from .jit import helper, inline_helper, kernel
from .memory import View, arrays
from .simd import LANES, REGISTERS, Array, Edge, Vector, load, prefetch, splat, spread, store, total, zero_bank

MAX_GROUP = 4
_AHEAD = 32  # Columns. The hardware does not prefetch for so many rows at once.
_FN_ROWS = REGISTERS * 3 // 4  # Rows of fn's gradient that are summed in registers at once.


@kernel
def write_backward(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...]) -> None:
    grad, branch_output, maps, d_output, d_maps = arrays(views)
    n = len(slots)
    for token in range(start, stop):
        d_post = zero_bank(n)
        for c in range(0, grad.shape[2], LANES):
            output, mixed = load(branch_output, (token, c), edge), splat(0)
            for j in range(n):
                values = load(grad, (token, j, c), edge)
                mixed += values * spread(maps, (token, n + j))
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
    d_pre, d_comb = zero_bank(n), zero_bank(n * n)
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


@inline_helper
def _group_size(n: int) -> int:
    """The tokens whose sums, one for each stream, fit in half of the registers."""
    return MAX_GROUP if 2 * MAX_GROUP * n <= REGISTERS else MAX_GROUP // 2


@helper
def _project_back(
    d_product: Array, first: int, lane: int, fn: Array, slots: Slots, through_fn: Array, ahead: tuple[Array, ...]
) -> None:
    """through_fn[a] = d_product[:, lane + a] fn, in panels, for a group of tokens.

    It needs no memory of its own, so meanwhile it fetches those tokens of the next tile from the streams in `ahead`.
    """
    n = len(slots)
    group = _group_size(n)
    for panel in range(len(fn)):
        for a in range(group):
            for i in range(n):
                for streams in ahead:
                    prefetch(streams, (first + LANES + lane + a, i, panel * LANES))
        sums = zero_bank(group * n)
        for row in range(n * (n + 2)):
            for i in range(n):
                weights = load(fn, (panel, (row * n + i) * LANES), None)
                for a in range(group):
                    sums[a * n + i] += weights * spread(d_product, (row * LANES + lane + a,))
        for a in range(group):
            for i in range(n):
                store(through_fn, (a, panel, i * LANES), None, sums[a * n + i])


@helper
def _stream_gradient(
    x: Array,
    grad: Array,
    d_input: Array,
    maps: Array,
    through_fn: Array,
    d_norm: float,
    token: int,
    slots: Slots,
    edge: Edge,
    d_x: Array,
) -> None:
    """d_x[i] = through_fn[i] + d_norm x[i] + pre[i] d_input + sum_j comb[i, j] grad[j]"""
    n = len(slots)
    for c in range(0, x.shape[2], LANES):
        sums = zero_bank(n)
        for i in range(n):
            sums[i] = load(through_fn, (c // LANES, i * LANES), None) + load(x, (token, i, c), edge) * d_norm
            sums[i] += load(d_input, (token, c), edge) * spread(maps, (token, i))
            for j in range(n):
                sums[i] += load(grad, (token, j, c), edge) * spread(maps, (token, 2 * n + i * n + j))
        for i in range(n):
            store(d_x, (token, i, c), edge, sums[i])


@helper
def _add_fn_gradient(x: Array, d_product: Array, first: int, count: int, slots: Slots, edge: Edge, d_fn: Array) -> None:
    """d_fn += d_product vec(x), over one tile."""
    n = len(slots)
    rows = n * (n + 2)
    for c in range(0, x.shape[2], LANES):
        for i in range(n):
            for row in range(0, rows, _FN_ROWS):
                sums = zero_bank(_FN_ROWS)
                for lane in range(count):
                    values = load(x, (first + lane, i, c), edge)
                    prefetch(x, (first + lane, i, c + _AHEAD))
                    for b in range(_FN_ROWS):
                        if row + b < rows:
                            sums[b] += values * spread(d_product, ((row + b) * LANES + lane,))
                for b in range(_FN_ROWS):
                    if row + b < rows:
                        place = c // LANES, ((row + b) * n + i) * LANES
                        store(d_fn, place, None, load(d_fn, place, None) + sums[b])


@helper
def _logits_backward(
    z: Array, scale: Array, slots: Slots, width: int, grads: Array, d_base: Array, d_scale: Array
) -> None:
    """Turns the tile `grads` from the logits' gradients into those of fn vec(x), with d_norm as one more row."""
    n = len(slots)
    rows = n * (n + 2)
    inverse_rms, along_z = load(z, (rows, 0), None), splat(0)
    for row in range(rows):
        group, d_logit, values = min(row // n, 2), load(grads, (row, 0), None), load(z, (row, 0), None)
        store(d_base, (row, 0), None, load(d_base, (row, 0), None) + d_logit)
        store(d_scale, (group, 0), None, load(d_scale, (group, 0), None) + d_logit * values)
        along_z += d_logit * scale[group] * values
        store(grads, (row, 0), None, d_logit * scale[group] * inverse_rms)
    store(grads, (rows, 0), None, along_z * inverse_rms * inverse_rms / (-n * width))


@kernel
def read_backward(
    start: int,
    stop: int,
    slots: Slots,
    edge: Edge,
    views: tuple[View, ...],
    fn: Array,
    constants: Constants,
    d_fn: Array,
    d_base: Array,
    d_scale: Array,
    scratch: Array,
    through_fn: Array,
) -> None:
    """Writes `d_x`. Adds these tokens' share to `d_fn`, and lane by lane to `d_base` and `d_scale`."""
    grad, d_input, d_maps, x, base, scale, maps, projection, d_x = arrays(views)
    n = len(slots)
    rows = n * (n + 2)
    z, grads, divisors = scratch[: rows + 1], scratch[rows + 1 : 2 * rows + 2], scratch[2 * rows + 2 :]
    d_product = grads.reshape(-1)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        if count < LANES:
            z[:], grads[:] = 0, 0  # So that the unused lanes add nothing.
        for lane in range(count):
            for row in range(rows):
                z[row, lane], grads[row, lane] = projection[first + lane, row], d_maps[first + lane, row]
            z[rows, lane] = projection[first + lane, rows]
            _add_map_gradients(x, grad, d_input, first + lane, slots, edge, grads, lane)

        gates_backward(z, base, scale, slots, constants, divisors, grads)
        _logits_backward(z, scale, slots, x.shape[2], grads, d_base, d_scale)

        _add_fn_gradient(x, d_product, first, count, slots, edge, d_fn)
        for lane in range(count):
            place, d_norm = lane % _group_size(n), grads[rows, lane]
            if place == 0:
                _project_back(d_product, first, lane, fn, slots, through_fn, (x, grad, d_x))
            _stream_gradient(x, grad, d_input, maps, through_fn[place], d_norm, first + lane, slots, edge, d_x)


@kernel
def to_panels(views: tuple[View, ...], panels: Array) -> None:
    """Row k of `panels` gets columns k LANES onwards of every row of fn, padded with zeros."""
    (fn,) = arrays(views)
    for row in range(len(fn)):
        for panel in range(len(panels)):
            store(panels, (panel, row * LANES), None, load(fn, (row, panel * LANES), fn.shape[1]))


@kernel
def add_shares(views: tuple[View, ...], of_fn: Array, of_base: Array, of_scale: Array) -> None:
    """Adds the parts' shares in order, so that the result is the same in every run."""
    d_fn, d_base, d_scale = arrays(views)
    for row in range(len(d_fn)):
        for panel in range(of_fn.shape[1]):
            store(d_fn, (row, panel * LANES), d_fn.shape[1], _sum_over_parts(of_fn, panel, row * LANES))
    for row in range(len(d_base)):
        d_base[row] = total(_sum_over_parts(of_base, row, 0))
    for row in range(len(d_scale)):
        d_scale[row] = total(_sum_over_parts(of_scale, row, 0))


@inline_helper
def _sum_over_parts(shares: Array, row: int, column: int) -> Vector:
    values = splat(0)
    for part in range(len(shares)):
        values += load(shares, (part, row, column), None)
    return values


@kernel
def gather_backward(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...], grads: Array) -> None:
    """`grads` is scratch space."""
    grad, d_input, x, maps, d_x, d_maps = arrays(views)
    n = len(slots)
    for token in range(start, stop):
        for row in range(n * (n + 2)):
            grads[row, 0] = 0
        _add_map_gradients(x, grad, d_input, token, slots, edge, grads, 0)
        for row in range(n * (n + 2)):
            d_maps[token, row] = grads[row, 0]
        for c in range(0, x.shape[2], LANES):
            for i in range(n):
                mixed = load(d_input, (token, c), edge) * spread(maps, (token, i))
                for j in range(n):
                    mixed += load(grad, (token, j, c), edge) * spread(maps, (token, 2 * n + i * n + j))
                store(d_x, (token, i, c), edge, mixed)
