"""The launches of the `cpu` backend, as `ops.Launcher` defines them."""

import math
from collections.abc import Callable

import numba
import numpy as np
import torch
from torch import Tensor

from ..reference import Settings
from . import backward, forward
from .memory import prefer_huge_pages, view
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


def _scratch(parts: int, n: int, iters: int) -> Array:
    """Two tiles with a spare row each, and Sinkhorn's divisors. Zeros, as stray denormals would be slow."""
    return np.zeros((parts, 2 * (n + 1) ** 2 + 2 * iters * n, LANES), np.float32)


def _zeros(*shape: int) -> Array:
    """Aligned to a cache line, as NumPy's own are not."""
    size = math.prod(shape)
    buffer = np.zeros(size + 16, np.float32)
    skipped = -buffer.ctypes.data % 64 // 4
    return buffer[skipped : skipped + size].reshape(shape)


def read(
    streams: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    settings: Settings,
    branch_input: Tensor,
    maps: Tensor,
    projection: Tensor,
) -> None:
    tokens, n, width, parts = sizes = _measure(streams)
    rows = n * (n + 2)
    prefer_huge_pages(branch_input)
    inputs = view(streams, tokens, n, width), view(fn, rows, n, width), view(base, rows), view(scale, 3)
    outputs = view(branch_input, tokens, width), view(maps, tokens, rows), view(projection, tokens, rows + 1)
    _run(forward.read, sizes, (inputs + outputs, tuple(settings)), _scratch(parts, n, settings.iters))


def write(streams: Tensor, branch_output: Tensor, maps: Tensor, new_streams: Tensor) -> None:
    tokens, n, width, _ = sizes = _measure(streams)
    prefer_huge_pages(new_streams)
    inputs = view(streams, tokens, n, width), view(branch_output, tokens, width), view(maps, tokens, n * (n + 2))
    _run(forward.write, sizes, ((*inputs, view(new_streams, tokens, n, width)),))


def write_backward(grad: Tensor, branch_output: Tensor, maps: Tensor, d_output: Tensor, d_maps: Tensor) -> None:
    tokens, n, width, _ = sizes = _measure(grad)
    rows = n * (n + 2)
    prefer_huge_pages(d_output)
    inputs = view(grad, tokens, n, width), view(branch_output, tokens, width), view(maps, tokens, rows)
    outputs = view(d_output, tokens, width), view(d_maps, tokens, rows)
    _run(backward.write_backward, sizes, (inputs + outputs,))


def read_backward(
    grad: Tensor,
    d_input: Tensor,
    d_maps: Tensor,
    streams: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    maps: Tensor,
    projection: Tensor,
    settings: Settings,
    d_streams: Tensor,
    d_fn: Tensor,
    d_base: Tensor,
    d_scale: Tensor,
) -> None:
    tokens, n, width, parts = sizes = _measure(streams)
    rows = n * (n + 2)
    prefer_huge_pages(d_streams)
    panels = _zeros(-(-width // LANES), rows * n * LANES)
    backward.to_panels((view(fn, rows * n, width),), panels)
    upstream = view(grad, tokens, n, width), view(d_input, tokens, width), view(d_maps, tokens, rows)
    inputs = view(streams, tokens, n, width), view(base, rows), view(scale, 3)
    saved = view(maps, tokens, rows), view(projection, tokens, rows + 1)
    views = *upstream, *inputs, *saved, view(d_streams, tokens, n, width)

    shares = [_zeros(parts, *shape) for shape in (panels.shape, (rows, LANES), (3, LANES))]
    through_fn = _zeros(parts, backward.MAX_GROUP, len(panels), n * LANES)
    scratch = _scratch(parts, n, settings.iters)
    _run(backward.read_backward, sizes, (views, panels, tuple(settings)), *shares, scratch, through_fn)
    backward.add_shares((view(d_fn, rows * n, width), view(d_base, rows), view(d_scale, 3)), *shares)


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
    _run(backward.gather_backward, sizes, (upstream + inputs + outputs,), _scratch(parts, n, 0))
