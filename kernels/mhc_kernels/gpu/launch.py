"""The launches of the `triton` backend, as `ops.Launcher` defines them.

Triton starts a kernel on the current device, so each launch first makes that of its tensors current.
"""

import logging
import math
from functools import partial

import torch
from torch import Tensor

from ..reference import Settings
from . import backward, forward
from .autotune import Options
from .gates import gate_gradient_kernel
from .starter import INTERPRETED, Grid, Programs, autotuning, ceil_div, starter_for

_TUNING_ELEMENTS = 2**25  # More than a card's cache holds.


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if INTERPRETED and device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}, and it needs a GPU, or CPU tensors and TRITON_INTERPRET=1"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or more"
    return None


def _by_block(tokens: int, options: Options) -> Programs:
    return ceil_div(tokens, options["BLOCK_T"]), 1, 1


def _by_chunk(tokens: int, options: Options) -> Programs:
    return ceil_div(tokens, options["BLOCK_T"]) * ceil_div(options["C"], options["CHUNK"]), 1, 1


def _by_chunk_and_maps(tokens: int, options: Options) -> Programs:
    return ceil_div(tokens, options["BLOCK_T"]) * (1 + ceil_div(options["C"], options["CHUNK"])), 1, 1


def _by_chunk_of_all_streams(tokens: int, options: Options) -> Programs:
    return ceil_div(tokens, options["BLOCK_T"]) * options["CHUNKS"], 1, 1


def _start_alone(kernel: object, grid: Grid, tensors: tuple[Tensor, ...]) -> None:
    starter, tokens = starter_for(tensors[0])
    with torch.cuda.device(tensors[0].get_device()):
        starter.start(kernel, grid, tokens, tensors)


def _sinkhorn_constants(settings: Settings) -> tuple[float | None, ...]:
    """They are compiled in, so that a model pays only for the form that it has."""
    low, high = (None if math.isinf(bound) else bound for bound in (settings.clamp_min, settings.clamp_max))
    return settings.iters, settings.rows_first, settings.eps_everywhere, low, high


def read(streams: Tensor, fn: Tensor, base: Tensor, scale: Tensor, settings: Settings, *outputs: Tensor) -> None:
    starter, tokens = starter_for(streams)
    partials = fn.new_empty(tokens, starter.chunks, starter.rows + 1)
    with torch.cuda.device(streams.get_device()):
        starter.start(forward.project_kernel, _by_chunk_of_all_streams, tokens, (streams, fn, partials))
        tensors = streams, partials, base, scale, *outputs
        scalars = settings.eps, settings.norm_eps, *_sinkhorn_constants(settings)
        starter.start(forward.read_kernel, _by_chunk_and_maps, tokens, tensors, *scalars)


def write(*tensors: Tensor) -> None:
    _start_alone(forward.write_kernel, _by_chunk, tensors)


def write_backward(*tensors: Tensor) -> None:
    _start_alone(backward.write_backward_kernel, _by_block, tensors)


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
    starter, tokens = starter_for(streams)
    map_grads, product_grads, norm_grads = torch.empty_like(maps), torch.empty_like(maps), fn.new_empty(tokens)
    gate_shares = fn.new_empty(ceil_div(tokens, starter.gate_tokens), starter.rows + 3)
    shares = starter.count_fn_shares(tokens)
    fn_shares = fn.new_empty(shares, fn.numel())

    def by_column_and_share(tokens: int, options: Options) -> Programs:
        return ceil_div(starter.width, options["BLOCK_C"]), shares, starter.n // starter.group

    def by_weight(tokens: int, options: Options) -> Programs:
        return 1 + ceil_div(fn.numel(), options["BLOCK_C"]), 1, 1

    with torch.cuda.device(streams.get_device()):
        starter.start(backward.map_gradient_kernel, _by_block, tokens, (grad, d_input, streams, d_maps, map_grads))
        gate_args = map_grads, projection, base, scale, product_grads, norm_grads, gate_shares
        starter.start(gate_gradient_kernel, _by_block, tokens, gate_args, settings.eps, *_sinkhorn_constants(settings))
        stream_args = grad, d_input, streams, fn, maps, product_grads, norm_grads, d_streams, fn_shares
        starter.start(backward.stream_gradient_kernel, by_column_and_share, tokens, stream_args)
        sum_args = fn_shares, gate_shares, d_fn, d_base, d_scale
        starter.start(backward.add_shares_kernel, by_weight, tokens, sum_args, shares)


def gather(*tensors: Tensor) -> None:
    _start_alone(forward.gather_kernel, _by_chunk, tensors)


def gather_backward(*tensors: Tensor) -> None:
    _start_alone(backward.gather_backward_kernel, _by_block, tensors)


def tune(device: torch.device, dtype: torch.dtype, n: int, width: int, elements: int = _TUNING_ELEMENTS) -> None:
    """Takes random streams through every launch, and has each kernel keep its fastest settings."""
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=torch.float32)
    tokens, rows = ceil_div(elements, n * width), n * (n + 2)
    try:
        streams, grad, result = (random(tokens, n, width, dtype=dtype) for _ in range(3))
        hidden, branch_result = (random(tokens, width, dtype=dtype) for _ in range(2))
        maps, d_maps, projection = random(tokens, rows), random(tokens, rows), random(tokens, rows + 1)
        weights = random(rows, n * width) / (n * width) ** 0.5, random(rows), random(3)
        settings = Settings(iters=20, eps=1e-6, norm_eps=1e-6)
        with autotuning():
            read(streams, *weights, settings, branch_result, maps, projection)
            write(streams, hidden, maps, result)
            gather(streams, maps, branch_result)
            write_backward(grad, hidden, maps, branch_result, d_maps)
            gather_backward(grad, hidden, streams, maps, result, d_maps)
            inputs = grad, hidden, d_maps, streams, *weights, maps, projection
            read_backward(*inputs, settings, result, *map(torch.empty_like, weights))
    except torch.OutOfMemoryError:
        logging.getLogger("mhc_kernels").warning(f"{device} is too full to tune mHC's kernels, which may be slower.")
