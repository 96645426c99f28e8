"""The launches of the `cpu` backend, as `ops.Launcher` defines them."""

import itertools
import math
from collections.abc import Callable
from functools import cache

import numba
import numpy as np
import torch
from torch import Tensor

from ..reference import EXCHANGES, PERMUTATIONS, Settings
from . import backward, forward
from .memory import View, prefer_huge_pages, view
from .simd import HAS_FLOAT16, LANES, Array
from .threads import run_parts

IS_TESTED = numba.version_info.short >= (0, 68)  # An older Numba may fail to compile the kernels.
_MIN_ELEMENTS_PER_THREAD = 1 << 16  # Below this, waking a thread costs more than it saves.


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"the tensors are on {device}"
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return "NUMBA_DISABLE_JIT is set, and the kernels must be compiled"
    if dtype == torch.float16 and not HAS_FLOAT16:
        return "this CPU cannot convert float16"
    return None


def _measure(streams: Tensor) -> tuple[int, int, int, int]:
    """Tokens, n, C, and the number of parts to split the tokens into."""
    *_, n, width = streams.shape
    elements = streams.numel()
    tokens = elements // (n * width)
    if tokens < 2 * LANES:
        return tokens, n, width, 1
    return tokens, n, width, max(1, min(elements // _MIN_ELEMENTS_PER_THREAD, tokens // LANES, torch.get_num_threads()))


def _run(
    kernel: Callable[..., None], sizes: tuple[int, int, int, int], shared: tuple[object, ...], *private: Array
) -> None:
    """Each part gets an even share of the tokens, all of `shared`, and its own row of each `private` array."""
    tokens, n, width, parts = sizes
    layout = (0,) * n, width if width % LANES else None

    def work(part: int) -> None:
        own = [array[part] for array in private]
        kernel(tokens * part // parts, tokens * (part + 1) // parts, *layout, *shared, *own)

    if parts == 1:
        work(0)
    else:
        run_parts(work, parts)


def _scratch(parts: int, n: int, rows: int, iters: int) -> Array:
    """Two tiles, and room for a third or for Sinkhorn's divisors. Zeros, as stray denormals would be slow."""
    return np.zeros((parts, 3 * max(rows + n, n * (n + 2)) + 2 * iters * n, LANES), np.float32)


@cache
def _places(n: int, gate: int) -> Array:
    orders = list(itertools.permutations(range(n))) if gate == PERMUTATIONS else []
    if gate == EXCHANGES:
        orders = [tuple(j ^ share for j in range(n)) for share in range(n)]
    return 2 * n + n * np.array(orders, np.int64).reshape(-1, n) + np.arange(n)


def _optional(tensor: Tensor | None, stand_in: Tensor, length: int, *sizes: int) -> View:
    """With a length of 0 if it is absent, so that one build of a kernel serves both cases."""
    return view(stand_in, 0, *sizes) if tensor is None else view(tensor, length, *sizes)


def _zeros(*shape: int) -> Array:
    """Aligned to a cache line, as NumPy's own are not."""
    size = math.prod(shape)
    buffer = np.zeros(size + 16, np.float32)
    skipped = -buffer.ctypes.data % 64 // 4
    return buffer[skipped : skipped + size].reshape(shape)


def step(
    streams: Tensor,
    branch_output: Tensor | None,
    last_maps: Tensor | None,
    read_maps: Tensor | None,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    gain: Tensor | None,
    gain_eps: float,
    input_dtype: torch.dtype,
    settings: Settings,
    new_streams: Tensor,
    branch_input: Tensor,
    maps: Tensor,
    projection: Tensor,
) -> None:
    tokens, n, width, parts = sizes = _measure(streams)
    rows, size = len(base), n * (n + 2)
    prefer_huge_pages(new_streams, branch_input)
    views = (
        view(streams, tokens, n, width),
        _optional(branch_output, streams, tokens, width),
        _optional(last_maps, fn, tokens, size),
        view(maps if read_maps is None else read_maps, tokens, size),
        view(streams if branch_output is None else new_streams, tokens, n, width),
        *(view(fn, rows, n, width), view(base, rows), view(scale, 3), _optional(gain, branch_input, width)),
        *(view(branch_input, tokens, width), view(maps, tokens, size), view(projection, tokens, rows + n + 1)),
    )
    shared = views, tuple(settings), float(gain_eps), _places(n, settings.gate)
    _run(forward.step, sizes, shared, _scratch(parts, n, rows, settings.iters))


def write(streams: Tensor, branch_output: Tensor, maps: Tensor, new_streams: Tensor) -> None:
    tokens, n, width, _ = sizes = _measure(streams)
    prefer_huge_pages(new_streams)
    inputs = view(streams, tokens, n, width), view(branch_output, tokens, width), view(maps, tokens, n * (n + 2))
    _run(forward.write, sizes, ((*inputs, view(new_streams, tokens, n, width)),))


def write_backward(
    grad: Tensor, streams: Tensor, branch_output: Tensor, maps: Tensor, d_output: Tensor, d_maps: Tensor
) -> None:
    tokens, n, width, _ = sizes = _measure(grad)
    rows = n * (n + 2)
    prefer_huge_pages(d_output)
    inputs = view(grad, tokens, n, width), view(branch_output, tokens, width), view(maps, tokens, rows)
    outputs = view(d_output, tokens, width), view(d_maps, tokens, rows)
    _run(backward.write_backward, sizes, (inputs + outputs,))


def step_backward(
    grad: Tensor,
    d_input: Tensor,
    d_maps: Tensor,
    streams: Tensor,
    last_streams: Tensor | None,
    branch_output: Tensor | None,
    last_maps: Tensor | None,
    read_maps: Tensor | None,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    gain: Tensor | None,
    maps: Tensor,
    projection: Tensor,
    settings: Settings,
    d_streams: Tensor,
    d_output: Tensor,
    d_last_maps: Tensor,
    d_read_maps: Tensor,
    d_fn: Tensor,
    d_base: Tensor,
    d_scale: Tensor,
    d_gain: Tensor,
) -> None:
    tokens, n, width, parts = sizes = _measure(streams)
    rows, size = len(base), n * (n + 2)
    prefer_huge_pages(d_streams, d_output)
    panels = _zeros(-(-width // LANES), rows * n * LANES)
    backward.to_panels((view(fn, rows * n, width),), panels)
    views = (
        *(view(grad, tokens, n, width), view(d_input, tokens, width), view(d_maps, tokens, size)),
        *(view(streams, tokens, n, width), view(base, rows), view(scale, 3), _optional(gain, d_input, width)),
        *(view(maps, tokens, size), view(projection, tokens, rows + n + 1), view(d_streams, tokens, n, width)),
        view(maps if read_maps is None else read_maps, tokens, size),
        _optional(None if read_maps is None else d_read_maps, fn, tokens, size),
    )
    of_write = [None] * 4 if branch_output is None else [branch_output, last_maps, d_output, d_last_maps]
    write_views = tuple(map(_optional, of_write, [streams, fn] * 2, [tokens] * 4, [width, size] * 2))

    padded = len(panels) * LANES
    shares = [_zeros(parts, *shape) for shape in (panels.shape, (rows, LANES), (3, LANES))]
    gain_shares = _zeros(parts, LANES, padded)
    through_fn, d_hidden = _zeros(parts, backward.GROUP, len(panels), n * LANES), _zeros(parts, LANES, padded)
    shared = (0,) * rows, views, write_views, panels, tuple(settings), _places(n, settings.gate)
    scratch = _scratch(parts, n, rows, settings.iters)
    _run(backward.step_backward, sizes, shared, *shares, gain_shares, scratch, through_fn, d_hidden)
    backward.add_shares((view(d_fn, rows * n, width), view(d_base, rows), view(d_scale, 3)), *shares)
    gain_shares[..., : len(d_gain)].sum((0, 1), out=d_gain.numpy())


def normalise(
    stream: Tensor, gain: Tensor, eps: float, dtype: torch.dtype, result: Tensor, inverse_rms: Tensor
) -> None:
    tokens, _, width, _ = sizes = _measure(stream)
    prefer_huge_pages(result)
    views = view(stream, tokens, width), view(gain, width), view(result, tokens, width), view(inverse_rms, tokens)
    _run(forward.normalise, sizes, (views, float(eps)))


def normalise_backward(
    stream: Tensor, grad: Tensor, gain: Tensor, inverse_rms: Tensor, d_stream: Tensor, d_gain: Tensor
) -> None:
    tokens, _, width, parts = sizes = _measure(stream)
    prefer_huge_pages(d_stream)
    inputs = view(stream, tokens, width), view(grad, tokens, width), view(gain, width), view(inverse_rms, tokens)
    shares = _zeros(parts, LANES, -(-width // LANES) * LANES)
    _run(backward.normalise_backward, sizes, ((*inputs, view(d_stream, tokens, width)),), shares)
    shares[..., :width].sum((0, 1), out=d_gain.numpy())


def gather(streams: Tensor, maps: Tensor, branch_input: Tensor) -> None:
    tokens, n, width, _ = sizes = _measure(streams)
    prefer_huge_pages(branch_input)
    views = view(streams, tokens, n, width), view(maps, tokens, n * (n + 2)), view(branch_input, tokens, width)
    _run(forward.gather, sizes, (views,))


def gather_backward(
    grad: Tensor, d_input: Tensor, streams: Tensor, maps: Tensor, d_streams: Tensor, d_maps: Tensor
) -> None:
    tokens, n, width, parts = sizes = _measure(streams)
    rows = n * (n + 2)
    prefer_huge_pages(d_streams)
    upstream = view(grad, tokens, n, width), view(d_input, tokens, width)
    inputs = view(streams, tokens, n, width), view(maps, tokens, rows)
    outputs = view(d_streams, tokens, n, width), view(d_maps, tokens, rows)
    _run(backward.gather_backward, sizes, (upstream + inputs + outputs,), _scratch(parts, n, 0, 0))
