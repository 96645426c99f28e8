"""The four launches of the `cpu` path, as `launches.Launcher` defines them."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from . import backward, forward
from .memory import as_array, prefer_huge_pages
from .simd import HAS_FLOAT16, LANES, Array
from .threads import run_parts

_MIN_ELEMENTS_PER_THREAD = 1 << 16  # Below this, waking a thread costs more than it saves.


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"the tensors are on {device}"
    if dtype == torch.float16 and not HAS_FLOAT16:
        return "this CPU cannot convert float16"
    return None


def _count_parts(x: Array) -> int:
    return max(1, min(x.size // _MIN_ELEMENTS_PER_THREAD, len(x) // LANES, torch.get_num_threads()))


def _run(kernel: Callable[..., None], x: Array, shared: tuple[object, ...], private: tuple[Array, ...] = ()) -> None:
    """Splits the tokens of `x` evenly. Each part gets all of `shared`, then its own row of each `private` array."""
    tokens, n, width = x.shape
    layout = (0,) * n, width if width % LANES else None
    parts = len(private[0]) if private else _count_parts(x)

    def work(part: int) -> None:
        own = [array[part] for array in private]
        kernel(tokens * part // parts, tokens * (part + 1) // parts, *layout, *shared, *own)

    if parts == 1:
        work(0)
    else:
        run_parts(work, parts)


def _scratch(parts: int, n: int, iters: int) -> Array:
    """Two tiles and Sinkhorn's divisors. Zeros, as stray denormals in unused lanes would be slow."""
    return np.zeros((parts, 2 * n * (n + 2) + 2 * iters * n, LANES), np.float32)


def read(
    streams: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    iters: int,
    eps: float,
    norm_eps: float,
    branch_input: Tensor,
    maps: Tensor,
    projection: Tensor,
) -> None:
    n, width = streams.shape[-2:]
    rows = n * (n + 2)
    prefer_huge_pages(branch_input)
    x = as_array(streams, -1, n, width)
    weights = as_array(fn, rows, n, width), as_array(base, rows), as_array(scale, 3)
    outputs = as_array(branch_input, -1, width), as_array(maps, -1, rows), as_array(projection, -1, rows + 1)
    _run(forward.read, x, (x, *weights, iters, eps, norm_eps, *outputs), (_scratch(_count_parts(x), n, iters),))


def write(streams: Tensor, branch_output: Tensor, maps: Tensor, new_streams: Tensor) -> None:
    n, width = streams.shape[-2:]
    prefer_huge_pages(new_streams)
    x, new_x = as_array(streams, -1, n, width), as_array(new_streams, -1, n, width)
    _run(forward.write, x, (x, as_array(branch_output, -1, width), as_array(maps, len(x), -1), new_x))


def write_backward(grad: Tensor, branch_output: Tensor, maps: Tensor, d_output: Tensor, d_maps: Tensor) -> None:
    n, width = grad.shape[-2:]
    prefer_huge_pages(d_output)
    grad_array = as_array(grad, -1, n, width)
    by_token = [as_array(tensor, len(grad_array), -1) for tensor in (branch_output, maps, d_output, d_maps)]
    _run(backward.write_backward, grad_array, (grad_array, *by_token))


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
    iters: int,
    eps: float,
    d_streams: Tensor,
    d_fn: Tensor,
    d_base: Tensor,
    d_scale: Tensor,
) -> None:
    n, width = streams.shape[-2:]
    rows = n * (n + 2)
    prefer_huge_pages(d_streams)
    x, d_x = as_array(streams, -1, n, width), as_array(d_streams, -1, n, width)
    upstream = as_array(grad, *x.shape), as_array(d_input, -1, width), as_array(d_maps, -1, rows)
    weights = as_array(fn, rows, n, width), as_array(base, rows), as_array(scale, 3)
    saved = as_array(maps, -1, rows), as_array(projection, -1, rows + 1)

    # Each part sums on its own and the parts are added in order, so the result is the same in every run.
    parts = _count_parts(x)
    fn_shares = as_array(fn.new_zeros(parts, *fn.shape), parts, rows, n, width)
    shares = fn_shares, np.zeros((parts, rows)), np.zeros((parts, 3))
    _run(
        backward.read_backward,
        x,
        (*upstream, x, *weights, *saved, iters, eps, d_x),
        (*shares, _scratch(parts, n, iters)),
    )
    for result, share in zip((d_fn, d_base, d_scale), shares, strict=True):
        share.sum(0, out=as_array(result, *share.shape[1:]))
