"""The gradients of the write-back and of the step, for the tokens `start` to `stop`.

`grad` is the gradient of the new streams. Shapes are as in `forward.py`, but `fn` and `d_fn` are cut into panels
`[C / LANES, rows n LANES]`, so that the loops below read them in order and at constant offsets. `row_slots` makes
the number of rows a constant, as `slots` does n.
"""

from ..reference import FREE
from .forward import gathered
from .gates import Constants, Slots, gates_backward, stream_of, tanh_and_slope
from .jit import helper, inline_helper, kernel
from .memory import View, arrays
from .simd import LANES, REGISTERS, Array, Edge, Vector, load, prefetch, splat, spread, store, total, zero_bank

GROUP = 4  # Tokens that go back through `fn` together.
_STREAMS = REGISTERS // 8  # Those whose sums are in registers at once.
_FN_ROWS = REGISTERS * 3 // 8  # Rows of fn's gradient that are summed in registers at once, for each of two streams.
_LINE = 16  # Floats in a cache line.


@helper
def _write_token_backward(
    grad: Array, branch_output: Array, maps: Array, token: int, slots: Slots, edge: Edge, d_output: Array, d_maps: Array
) -> None:
    n = len(slots)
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


@kernel
def write_backward(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...]) -> None:
    grad, branch_output, maps, d_output, d_maps = arrays(views)
    for token in range(start, stop):
        _write_token_backward(grad, branch_output, maps, token, slots, edge, d_output, d_maps)


@helper
def _input_gradient(
    x: Array,
    maps: Array,
    d_input: Array,
    token: int,
    slots: Slots,
    edge: Edge,
    gain: Array,
    inverse_rms: float,
    d_gain: Array,
    d_hidden: Array,
) -> None:
    """`d_hidden` becomes the gradient of the weighted sum, from before any norm."""
    n, width = len(slots), x.shape[2]
    if not len(gain):
        for c in range(0, width, LANES):
            store(d_hidden, (c,), None, load(d_input, (token, c), edge))
        return
    inner = splat(0)
    for c in range(0, width, LANES):
        normalised, upstream = gathered(x, maps, token, n, edge, c) * inverse_rms, load(d_input, (token, c), edge)
        store(d_hidden, (c,), None, normalised)
        store(d_gain, (c,), None, load(d_gain, (c,), None) + upstream * normalised)
        inner += upstream * normalised * load(gain, (c,), edge)
    along = total(inner) / width
    for c in range(0, width, LANES):
        weighted = load(d_input, (token, c), edge) * load(gain, (c,), edge)
        store(d_hidden, (c,), None, (weighted - load(d_hidden, (c,), None) * along) * inverse_rms)


@helper
def _add_map_gradients(
    x: Array, grad: Array, d_hidden: Array, token: int, slots: Slots, edge: Edge, grads: Array, lane: int
) -> None:
    """d_pre[i] = x[i] . d_hidden and d_comb[i, j] = x[i] . grad[j]"""
    n = len(slots)
    for low in range(0, n, _STREAMS):
        d_pre, d_comb = zero_bank(_STREAMS), zero_bank(_STREAMS * n)
        for c in range(0, x.shape[2], LANES):
            for i in range(_STREAMS):
                values = load(x, (token, min(low + i, n - 1), c), edge)
                d_pre[i] += values * load(d_hidden, (c,), edge)
                for j in range(n):
                    d_comb[i * n + j] += values * load(grad, (token, j, c), edge)
        for i in range(_STREAMS):
            if low + i < n:
                grads[low + i, lane] += total(d_pre[i])
                for j in range(n):
                    grads[2 * n + (low + i) * n + j, lane] += total(d_comb[i * n + j])


@helper
def _project_back(
    d_product: Array,
    first: int,
    lane: int,
    fn: Array,
    slots: Slots,
    row_slots: Slots,
    through_fn: Array,
    ahead: tuple[Array, ...],
) -> None:
    """through_fn[a] = d_product[:, lane + a] fn, in panels, for a group of tokens.

    It needs no memory of its own, so meanwhile it fetches those tokens of the next tile from the streams in `ahead`.
    """
    n = len(slots)
    for panel in range(len(fn)):
        if panel * LANES % _LINE == 0:
            for a in range(GROUP):
                for i in range(n):
                    for streams in ahead:
                        prefetch(streams, (first + LANES + lane + a, i, panel * LANES))
        for low in range(0, n, _STREAMS):
            sums = zero_bank(GROUP * _STREAMS)
            for row in range(len(row_slots)):
                for i in range(_STREAMS):
                    weights = load(fn, (panel, (row * n + min(low + i, n - 1)) * LANES), None)
                    for a in range(GROUP):
                        sums[a * _STREAMS + i] += weights * spread(d_product, (row * LANES + lane + a,))
            for a in range(GROUP):
                for i in range(_STREAMS):
                    store(through_fn, (a, panel, min(low + i, n - 1) * LANES), None, sums[a * _STREAMS + i])


@helper
def _stream_gradient(
    x: Array,
    grad: Array,
    d_hidden: Array,
    maps: Array,
    read_maps: Array,
    through_fn: Array,
    d_norm: Array,
    lane: int,
    token: int,
    slots: Slots,
    edge: Edge,
    d_x: Array,
) -> None:
    """d_x[i] = through_fn[i] + d_norm[i] x[i] + pre[i] d_hidden + sum_j comb[i, j] grad[j]"""
    n = len(slots)
    for c in range(0, x.shape[2], LANES):
        sums = zero_bank(n)
        for i in range(n):
            sums[i] = load(through_fn, (c // LANES, i * LANES), None) + load(x, (token, i, c), edge) * spread(
                d_norm, (i, lane)
            )
            sums[i] += load(d_hidden, (c,), None) * spread(read_maps, (token, i))
            for j in range(n):
                sums[i] += load(grad, (token, j, c), edge) * spread(maps, (token, 2 * n + i * n + j))
        for i in range(n):
            store(d_x, (token, i, c), edge, sums[i])


@helper
def _add_fn_gradient(
    x: Array, d_product: Array, first: int, count: int, slots: Slots, row_slots: Slots, edge: Edge, d_fn: Array
) -> None:
    """d_fn += d_product vec(x), over one tile."""
    n, rows = len(slots), len(row_slots)
    for c in range(0, x.shape[2], LANES):
        for low in range(0, n, 2):
            for row in range(0, rows, _FN_ROWS):
                sums = zero_bank(2 * _FN_ROWS)
                for lane in range(count):
                    one = load(x, (first + lane, low, c), edge)
                    other = load(x, (first + lane, min(low + 1, n - 1), c), edge)
                    for b in range(_FN_ROWS):
                        factor = spread(d_product, (min(row + b, rows - 1) * LANES + lane,))
                        sums[2 * b] += one * factor
                        sums[2 * b + 1] += other * factor
                for k in range(2 * _FN_ROWS):
                    if row + k // 2 < rows and low + k % 2 < n:
                        place = c // LANES, ((row + k // 2) * n + low + k % 2) * LANES
                        store(d_fn, place, None, load(d_fn, place, None) + sums[k])


@helper
def _logits_backward(
    z: Array, scale: Array, slots: Slots, is_free: bool, width: int, grads: Array, d_base: Array, d_scale: Array
) -> None:
    """Turns the tile `grads` from the logits' gradients into those of fn vec(x), with d_norm as n more rows."""
    n, rows = len(slots), len(d_base)
    along_z = zero_bank(n)
    for row in range(rows):
        group, own = min(row // n, 2), stream_of(row, n) if is_free else 0
        d_logit, values = load(grads, (row, 0), None), load(z, (row, 0), None)
        scaled, slope = tanh_and_slope(values) if is_free else (values, splat(1))
        store(d_base, (row, 0), None, load(d_base, (row, 0), None) + d_logit)
        store(d_scale, (group, 0), None, load(d_scale, (group, 0), None) + d_logit * scaled)
        d_z = d_logit * slope * scale[group]
        along_z[own] += d_z * values
        store(grads, (row, 0), None, d_z * load(z, (rows + own, 0), None))
    for i in range(n):
        inverse_rms, size = load(z, (rows + i, 0), None), width if is_free else n * width
        store(grads, (rows + i, 0), None, along_z[i if is_free else 0] * inverse_rms * inverse_rms / -size)


@kernel
def step_backward(
    start: int,
    stop: int,
    slots: Slots,
    edge: Edge,
    row_slots: Slots,
    views: tuple[View, ...],
    write_views: tuple[View, ...],
    fn: Array,
    constants: Constants,
    places: Array,
    d_fn: Array,
    d_base: Array,
    d_scale: Array,
    d_gain: Array,
    scratch: Array,
    through_fn: Array,
    d_hidden: Array,
) -> None:
    """Writes `d_x`. Adds these tokens' share to `d_fn`, and lane by lane to `d_base`, `d_scale` and `d_gain`."""
    grad, d_input, d_maps, x, base, scale, gain, maps, projection, d_x, read_maps, d_read_maps = arrays(views)
    branch_output, last_maps, d_output, d_last_maps = arrays(write_views)
    n, rows = len(slots), len(row_slots)
    size = n * (n + 2)
    height = max(rows + n, size)
    z, grads, spare = scratch[:height], scratch[height : 2 * height], scratch[2 * height :]
    d_product, d_norm = grads.reshape(-1), grads[rows:]
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        if count < LANES:
            z[:], grads[:] = 0, 0  # So that the unused lanes add nothing.
        for lane in range(count):
            token = first + lane
            for row in range(rows + n):
                z[row, lane] = projection[token, row]
            for row in range(size):
                grads[row, lane] = d_maps[token, row]
            own, inverse_rms = d_hidden[lane], projection[token, rows + n]
            _input_gradient(x, read_maps, d_input, token, slots, edge, gain, inverse_rms, d_gain[lane], own)
            for row in range(n if len(d_read_maps) else 0):
                grads[row, lane] = 0
            _add_map_gradients(x, grad, own, token, slots, edge, grads, lane)
            for row in range(size if len(d_read_maps) else 0):  # Pre's gradient is then the last connection's.
                d_read_maps[token, row] = 0
                if row < n:
                    d_read_maps[token, row], grads[row, lane] = grads[row, lane], d_maps[token, row]

        gates_backward(z, base, scale, slots, constants, places, spare, grads)
        _logits_backward(z, scale, slots, constants[7] == FREE, x.shape[2], grads, d_base, d_scale)

        _add_fn_gradient(x, d_product, first, count, slots, row_slots, edge, d_fn)
        for lane in range(count):
            place, token = lane % GROUP, first + lane
            if place == 0:
                _project_back(d_product, first, lane, fn, slots, row_slots, through_fn, (x, grad, d_x))
            _stream_gradient(
                x, grad, d_hidden[lane], maps, read_maps, through_fn[place], d_norm, lane, token, slots, edge, d_x
            )
            if len(branch_output):
                _write_token_backward(d_x, branch_output, last_maps, token, slots, edge, d_output, d_last_maps)


@kernel
def normalise_backward(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...], d_gain: Array) -> None:
    x, grad, gain, inverse_rms, d_x = arrays(views)
    width = x.shape[1]
    for token in range(start, stop):
        factor, inner = inverse_rms[token], splat(0)
        for c in range(0, width, LANES):
            product = load(grad, (token, c), edge) * load(x, (token, c), edge) * factor
            store(d_gain, (token % LANES, c), None, load(d_gain, (token % LANES, c), None) + product)
            inner += product * load(gain, (c,), edge)
        along = total(inner) * factor / width
        for c in range(0, width, LANES):
            weighted = load(grad, (token, c), edge) * load(gain, (c,), edge)
            store(d_x, (token, c), edge, (weighted - load(x, (token, c), edge) * along) * factor)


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
        _add_map_gradients(x, grad, d_input[token], token, slots, edge, grads, 0)
        for row in range(n * (n + 2)):
            d_maps[token, row] = grads[row, 0]
        for c in range(0, x.shape[2], LANES):
            for i in range(n):
                mixed = load(d_input, (token, c), edge) * spread(maps, (token, i))
                for j in range(n):
                    mixed += load(grad, (token, j, c), edge) * spread(maps, (token, 2 * n + i * n + j))
                store(d_x, (token, i, c), edge, mixed)
