"""The gradients of the write-back and of the step, for the tokens `start` to `stop`.

`grad` is the gradient of the new streams. Shapes are as in `forward.py`, but `fn` and `d_fn` are `[rows n, C]`. A
*panel* is LANES columns, and the products with `fn` take a block of panels at a time. `row_slots` makes the number of
rows a constant, as `slots` does n.
"""

from typing import Any, NamedTuple

from ..reference import FREE, Settings
from .forward import gathered
from .gates import Slots, gates_backward, stream_of, tanh_and_slope
from .jit import helper, inline_helper, kernel
from .memory import Operand, View, arrays
from .simd import LANES, REGISTERS, Array, Edge, load, prefetch, splat, spread, store, total, zero_bank

# A block of columns has this many elements per token, so that its part of `fn` stays in cache for a whole tile.
SPAN = 1024
_GROUP = 4  # This many tokens are backpropagated through `fn` together.
_STREAMS = REGISTERS // 8  # The sums of this many streams fit in registers at once.
# This many rows of fn's gradient are summed in registers at once, for each of two streams.
_FN_ROWS = REGISTERS * 3 // 8
# Converting between layouts takes this many panels at a time, so that both are read in contiguous runs.
_PANELS_AT_ONCE = 8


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


class WriteBackwardTensors(NamedTuple):
    grad: Operand
    branch_output: Operand
    maps: Operand
    d_output: Operand
    d_maps: Operand


@kernel
def write_backward(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...]) -> None:
    tensors = WriteBackwardTensors(*arrays(views))
    for token in range(start, stop):
        _write_token_backward(
            grad=tensors.grad,
            branch_output=tensors.branch_output,
            maps=tensors.maps,
            token=token,
            slots=slots,
            edge=edge,
            d_output=tensors.d_output,
            d_maps=tensors.d_maps,
        )


@helper
def _input_gradient(
    x: Array,
    maps: Array,
    d_input: Array,
    token: int,
    slots: Slots,
    edge: Edge,
    norm_weight: Array,
    inverse_rms: float,
    d_norm_weight: Array,
    d_hidden: Array,
) -> None:
    """Turns `d_hidden` into the gradient of the weighted sum, from before any norm."""
    n, width = len(slots), x.shape[2]
    if not len(norm_weight):
        for c in range(0, width, LANES):
            store(d_hidden, (c,), None, load(d_input, (token, c), edge))
        return
    inner = splat(0)
    for c in range(0, width, LANES):
        normalised, upstream = gathered(x, maps, token, n, edge, c) * inverse_rms, load(d_input, (token, c), edge)
        store(d_hidden, (c,), None, normalised)
        store(d_norm_weight, (c,), None, load(d_norm_weight, (c,), None) + upstream * normalised)
        inner += upstream * normalised * load(norm_weight, (c,), edge)
    along = total(inner) / width
    for c in range(0, width, LANES):
        weighted = load(d_input, (token, c), edge) * load(norm_weight, (c,), edge)
        store(d_hidden, (c,), None, (weighted - load(d_hidden, (c,), None) * along) * inverse_rms)


@helper
def _add_map_gradients(
    x: Array, grad: Array, d_hidden: Array, token: int, slots: Slots, edge: Edge, grads: Array, lane: int
) -> None:
    """Computes d_pre[i] = x[i] . d_hidden and d_comb[i, j] = x[i] . grad[j]."""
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
def _pack_fn(fn: Array, panels: range, edge: Edge, packed: Array) -> None:
    """Copies a block of `fn` panel by panel, so that the product reads it in order and at constant offsets."""
    for row in range(len(fn)):
        for panel in panels:
            store(packed, (panel - panels.start, row * LANES), None, load(fn, (row, panel * LANES), edge))


@helper
def _unpack_fn(packed: Array, panels: range, edge: Edge, fn: Array) -> None:
    for row in range(len(fn)):
        for panel in panels:
            store(fn, (row, panel * LANES), edge, load(packed, (panel - panels.start, row * LANES), None))


@inline_helper
def _project_back(
    d_product: Array,
    packed_fn: Array,
    panels: range,
    first: int,
    count: int,
    slots: Slots,
    row_slots: Slots,
    block: Array,
    ahead: Any,
) -> None:
    """Computes block[panel, a] = d_product[:, a] fn[panel], for each token a of the tile.

    It needs little memory, so meanwhile it fetches the same columns of the tensors in `ahead`, which are used next.
    """
    n = len(slots)
    for panel in panels:
        own = panel - panels.start
        for lane in range(0, count, _GROUP):
            for a in range(_GROUP):
                token, c = first + lane + a, panel * LANES
                for i in range(n):
                    for streams in (ahead.x, ahead.grad, ahead.d_x):
                        prefetch(streams, (token, i, c))
                prefetch(ahead.d_input, (token + LANES, c))
                if len(ahead.branch_output):
                    prefetch(ahead.branch_output, (token, c))
                    prefetch(ahead.d_output, (token, c))
            for low in range(0, n, _STREAMS):
                sums = zero_bank(_GROUP * _STREAMS)
                for row in range(len(row_slots)):
                    for i in range(_STREAMS):
                        weights = load(packed_fn, (own, (row * n + min(low + i, n - 1)) * LANES), None)
                        for a in range(_GROUP):
                            sums[a * _STREAMS + i] += weights * spread(d_product, (row * LANES + lane + a,))
                for a in range(_GROUP):
                    for i in range(_STREAMS):
                        place = own, ((lane + a) * n + min(low + i, n - 1)) * LANES
                        store(block, place, None, sums[a * _STREAMS + i])


@inline_helper
def _stream_gradient(
    x: Array,
    grad: Array,
    d_hidden: Array,
    maps: Array,
    read_maps: Array,
    d_norm: Array,
    panels: range,
    lane: int,
    token: int,
    slots: Slots,
    edge: Edge,
    block: Array,
    d_x: Array,
) -> None:
    """Fills `d_x`, and then leaves x in `block`.

    d_x[i] = block[i] + d_norm[i] x[i] + pre[i] d_hidden + sum_j comb[i, j] grad[j]
    """
    n = len(slots)
    comb = zero_bank(n * n)  # Load comb once. The compiler would reload it after every store, which might alias it.
    for k in range(n * n):
        comb[k] = spread(maps, (token, 2 * n + k))
    for panel in panels:
        c, upstream = panel * LANES, zero_bank(n)
        hidden = load(d_hidden, (lane, c), None)
        for j in range(n):
            upstream[j] = load(grad, (token, j, c), edge)
        for i in range(n):
            place, values = (panel - panels.start, (lane * n + i) * LANES), load(x, (token, i, c), edge)
            summed = load(block, place, None) + values * spread(d_norm, (i, lane))
            summed += hidden * spread(read_maps, (token, i))
            for j in range(n):
                summed += upstream[j] * comb[i * n + j]
            store(d_x, (token, i, c), edge, summed)
            store(block, place, None, values)


@helper
def _add_fn_gradient(
    block: Array,
    d_product: Array,
    panels: range,
    first: int,
    count: int,
    slots: Slots,
    row_slots: Slots,
    partial: Array,
    ahead: tuple[Array, Array],
) -> None:
    """Adds d_product vec(x) over one tile, whose x is in `block`, to `partial`, which is laid out panel by panel.

    Meanwhile it fetches the next tile of the streams in `ahead`.
    """
    n, rows = len(slots), len(row_slots)
    for panel in panels:
        own = panel - panels.start
        for low in range(0, n, 2):
            for row in range(0, rows, _FN_ROWS):
                sums, streams = zero_bank(2 * _FN_ROWS), ahead[row // _FN_ROWS % 2]
                for lane in range(count):
                    fetched = ((panel * n + low) * LANES + 2 * lane) * LANES  # Prefetch in address order.
                    prefetch(streams, (first + LANES, 0, fetched))
                    prefetch(streams, (first + LANES, 0, fetched + LANES))
                    one = load(block, (own, (lane * n + low) * LANES), None)
                    other = load(block, (own, (lane * n + min(low + 1, n - 1)) * LANES), None)
                    for b in range(_FN_ROWS):
                        factor = spread(d_product, (min(row + b, rows - 1) * LANES + lane,))
                        sums[2 * b] += one * factor
                        sums[2 * b + 1] += other * factor
                for k in range(2 * _FN_ROWS):
                    if row + k // 2 < rows and low + k % 2 < n:
                        place = own, ((row + k // 2) * n + low + k % 2) * LANES
                        store(partial, place, None, load(partial, place, None) + sums[k])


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


class StepBackwardTensors(NamedTuple):
    grad: Operand
    d_input: Operand
    d_maps: Operand
    x: Operand  # The streams that the step read.
    branch_output: Operand
    last_maps: Operand
    read_maps: Operand  # The same as `maps`, unless the gate is delayed.
    fn: Operand
    base: Operand
    scale: Operand
    norm_weight: Operand
    maps: Operand
    projection: Operand
    d_x: Operand
    d_output: Operand
    d_last_maps: Operand
    d_read_maps: Operand
    d_fn: Operand  # The first part writes its partial sum directly into this.


@kernel
def step_backward(
    start: int,
    stop: int,
    slots: Slots,
    edge: Edge,
    views: tuple[View, ...],
    row_slots: Slots,
    plain_settings: tuple[Any, ...],
    places: Array,
    fn_partial: Array,
    d_base: Array,
    d_scale: Array,
    d_norm_weight: Array,
    scratch: Array,
    block: Array,
    packed_fn: Array,
    d_hidden: Array,
) -> None:
    """Writes each token's gradients and a partial sum of fn's, and adds to the other weights' lane by lane."""
    tensors, settings = StepBackwardTensors(*arrays(views)), Settings(*plain_settings)
    x, grad, d_x, projection = tensors.x, tensors.grad, tensors.d_x, tensors.projection
    d_maps, d_read_maps = tensors.d_maps, tensors.d_read_maps
    panel_count = -(-x.shape[2] // LANES)
    n, rows = len(slots), len(row_slots)
    size = n * (n + 2)
    height = max(rows + n, size)
    z, grads, spare = scratch[:height], scratch[height : 2 * height], scratch[2 * height :]
    d_product, d_norm = grads.reshape(-1), grads[rows:]
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        if count < LANES:
            z[:], grads[:] = 0, 0  # Zero the unused lanes, so that they add nothing.
        for lane in range(count):
            token = first + lane
            for row in range(rows + n):
                z[row, lane] = projection[token, row]
            for row in range(size):
                grads[row, lane] = d_maps[token, row]
            _input_gradient(
                x=x,
                maps=tensors.read_maps,
                d_input=tensors.d_input,
                token=token,
                slots=slots,
                edge=edge,
                norm_weight=tensors.norm_weight,
                inverse_rms=projection[token, rows + n],
                d_norm_weight=d_norm_weight[lane],
                d_hidden=d_hidden[lane],
            )
            for row in range(n if len(d_read_maps) else 0):
                grads[row, lane] = 0
            _add_map_gradients(x, grad, d_hidden[lane], token=token, slots=slots, edge=edge, grads=grads, lane=lane)
            # With a delayed gate, pre's gradient belongs to the previous connection.
            for row in range(size if len(d_read_maps) else 0):
                d_read_maps[token, row] = 0
                if row < n:
                    d_read_maps[token, row], grads[row, lane] = grads[row, lane], d_maps[token, row]

        gates_backward(z, tensors.base, tensors.scale, slots, settings, places=places, divisors=spare, grads=grads)
        is_free = settings.gate == FREE
        _logits_backward(
            z, tensors.scale, slots, is_free=is_free, width=x.shape[2], grads=grads, d_base=d_base, d_scale=d_scale
        )

        for low in range(0, panel_count, len(block)):
            panels = range(low, min(low + len(block), panel_count))
            # Each buffer holds either all the blocks or one at a time. The modulo handles both cases.
            fn, partial = packed_fn[low % len(packed_fn) :], fn_partial[low % len(fn_partial) :]
            if first == start or panel_count > len(packed_fn):
                _pack_fn(tensors.fn, panels, edge, fn)
            if first == start:
                for own in range(len(panels)):
                    for k in range(0, partial.shape[1], LANES):
                        store(partial, (own, k), None, splat(0))
            _project_back(d_product, fn, panels, first, count, slots, row_slots, block=block, ahead=tensors)
            for lane in range(count):
                _stream_gradient(
                    x=x,
                    grad=grad,
                    d_hidden=d_hidden,
                    maps=tensors.maps,
                    read_maps=tensors.read_maps,
                    d_norm=d_norm,
                    panels=panels,
                    lane=lane,
                    token=first + lane,
                    slots=slots,
                    edge=edge,
                    block=block,
                    d_x=d_x,
                )
            _add_fn_gradient(block, d_product, panels, first, count, slots, row_slots, partial=partial, ahead=(x, grad))
            if start == 0 and first + count == stop:
                _unpack_fn(partial, panels, edge, tensors.d_fn)
        for token in range(first, first + count if len(tensors.branch_output) else 0):
            _write_token_backward(
                grad=d_x,
                branch_output=tensors.branch_output,
                maps=tensors.last_maps,
                token=token,
                slots=slots,
                edge=edge,
                d_output=tensors.d_output,
                d_maps=tensors.d_last_maps,
            )


class NormBackwardTensors(NamedTuple):
    x: Operand  # [tokens, C]
    grad: Operand
    norm_weight: Operand
    inverse_rms: Operand
    d_x: Operand


@kernel
def normalise_backward(
    start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...], d_norm_weight: Array
) -> None:
    """Writes `d_x`, and adds to the partial sums `d_norm_weight`, which have a row for each lane."""
    tensors = NormBackwardTensors(*arrays(views))
    x, grad, norm_weight, width = tensors.x, tensors.grad, tensors.norm_weight, tensors.x.shape[1]
    for token in range(start, stop):
        factor, inner = tensors.inverse_rms[token], splat(0)
        for c in range(0, width, LANES):
            product = load(grad, (token, c), edge) * load(x, (token, c), edge) * factor
            store(d_norm_weight, (token % LANES, c), None, load(d_norm_weight, (token % LANES, c), None) + product)
            inner += product * load(norm_weight, (c,), edge)
        along = total(inner) * factor / width
        for c in range(0, width, LANES):
            weighted = load(grad, (token, c), edge) * load(norm_weight, (c,), edge)
            store(tensors.d_x, (token, c), edge, (weighted - load(x, (token, c), edge) * along) * factor)


@kernel
def add_fn_partials(start: int, stop: int, d_fn_view: View, partials: Array) -> None:
    """Adds the later parts' partial sums to these panels, in order, so that the result is the same in every run."""
    (d_fn,) = arrays((d_fn_view,))
    for low in range(start, stop, _PANELS_AT_ONCE):
        for row in range(len(d_fn)):
            for panel in range(low, min(low + _PANELS_AT_ONCE, stop)):
                summed = load(d_fn, (row, panel * LANES), d_fn.shape[1])
                for part in range(1, len(partials)):
                    summed += load(partials, (part, panel, row * LANES), None)
                store(d_fn, (row, panel * LANES), d_fn.shape[1], summed)


@kernel
def sum_over_parts_and_lanes(partials: Array, sums_view: View) -> None:
    """Adds up `[parts, rows, LANES]` into `[rows]`."""
    (sums,) = arrays((sums_view,))
    for row in range(len(sums)):
        values = splat(0)
        for part in range(len(partials)):
            values += load(partials, (part, row, 0), None)
        sums[row] = total(values)


class GatherBackwardTensors(NamedTuple):
    grad: Operand
    d_input: Operand
    x: Operand
    maps: Operand
    d_x: Operand
    d_maps: Operand


@kernel
def gather_backward(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...], scratch: Array) -> None:
    tensors, n = GatherBackwardTensors(*arrays(views)), len(slots)
    x, grad, d_input, maps = tensors.x, tensors.grad, tensors.d_input, tensors.maps
    for token in range(start, stop):
        for row in range(n * (n + 2)):
            scratch[row, 0] = 0
        _add_map_gradients(x, grad, d_input[token], token=token, slots=slots, edge=edge, grads=scratch, lane=0)
        for row in range(n * (n + 2)):
            tensors.d_maps[token, row] = scratch[row, 0]
        for c in range(0, x.shape[2], LANES):
            for i in range(n):
                mixed = load(d_input, (token, c), edge) * spread(maps, (token, i))
                for j in range(n):
                    mixed += load(grad, (token, j, c), edge) * spread(maps, (token, 2 * n + i * n + j))
                store(tensors.d_x, (token, i, c), edge, mixed)
