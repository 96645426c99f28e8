"""The launches of the `triton` backend, as `ops.Launcher` defines them.

Triton starts a kernel on the current device, so each launch first makes that of its tensors current.
"""

import logging
import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..reference import SINKHORN, Settings
from . import backward, forward
from .autotune import Options
from .gates import gate_gradient_kernel
from .starter import INTERPRETED, Grid, Programs, autotuning, ceil_div, starter_for
from .tuning import Form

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


def _by_span(tokens: int, options: Options) -> Programs:
    return ceil_div(tokens, options["BLOCK_T"]) * options["SPANS"], 1, 1


def _after_the_maps(grid: Grid, tokens: int, options: Options) -> Programs:
    return ceil_div(tokens, options["MAP_TOKENS"]) + grid(tokens, options)[0], 1, 1


def _start_alone(kernel: object, grid: Grid, tensors: tuple[Tensor, ...]) -> None:
    starter, tokens = starter_for(tensors[0])
    with torch.cuda.device(tensors[0].get_device()):
        starter.start(Form(kernel), grid, tokens, tensors)


def _sinkhorn_constants(settings: Settings) -> tuple[float | None, ...]:
    """They are compiled in, so that a model pays only for the form that it has."""
    low, high = (None if math.isinf(bound) else bound for bound in (settings.clamp_min, settings.clamp_max))
    return settings.iters, settings.rows_first, settings.eps_everywhere, low, high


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
    *outputs: Tensor,
) -> None:
    starter, tokens = starter_for(streams, settings.gate)
    partials = fn.new_empty(tokens, starter.spans, starter.rows + starter.squares)
    writes, normalises = branch_output is not None, gain is not None
    hidden = (
        None if read_maps is None else torch.empty_like(outputs[0], dtype=streams.dtype) if normalises else outputs[0]
    )
    with torch.cuda.device(streams.get_device()):
        to_project = streams, branch_output, last_maps, new_streams if writes else None, read_maps, hidden, fn, partials
        starter.start(Form(forward.project_kernel, "write" * writes), _by_span, tokens, to_project)
        to_read = (
            hidden if hidden is not None else new_streams if writes else streams,
            partials,
            base,
            scale,
            gain,
            *outputs,
        )
        scalars = float(gain_eps), settings.eps, settings.norm_eps, *_sinkhorn_constants(settings), hidden is not None
        grid = partial(_after_the_maps, _by_block if normalises else _by_chunk)
        starter.start(Form(forward.read_kernel, "norm" * normalises), grid, tokens, to_read, *scalars)


def write(*tensors: Tensor) -> None:
    _start_alone(forward.write_kernel, _by_chunk, tensors)


def write_backward(*tensors: Tensor) -> None:
    _start_alone(backward.write_backward_kernel, _by_block, tensors)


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
    starter, tokens = starter_for(streams, settings.gate)
    n, width, new = starter.n, starter.width, fn.new_empty
    writes = branch_output is not None and starter.fuses_write_backward
    form = Form(backward.stream_gradient_kernel, "write" * writes)
    shares = starter.count_fn_shares(form, tokens)
    map_grads, product_grads, norm_grads = (
        torch.empty_like(maps),
        new(tokens, starter.rows),
        new(tokens, starter.squares),
    )
    gate_shares, fn_shares = new(ceil_div(tokens, starter.gate_tokens), starter.rows + 3), new(shares, fn.numel())
    input_grads, gain_shares = (None, None) if gain is None else (new(tokens), new(shares, width))
    mixing_shares = new(tokens, starter.mixing_shares, n * (n + 1)) if writes else None

    def by_column_and_share(tokens: int, options: Options) -> Programs:
        return ceil_div(width, options["BLOCK_C"]), shares, n // starter.group

    def by_sum(tokens: int, options: Options) -> Programs:
        return 1 + ceil_div(fn.numel(), options["BLOCK_C"]) + writes * ceil_div(tokens, options["MIXING_TOKENS"]), 1, 1

    with torch.cuda.device(streams.get_device()):
        for_pre: Any = d_input, d_maps, streams, gain, maps, projection, map_grads, input_grads
        if read_maps is not None:  # Pre's gradient is then the last connection's.
            for_pre, map_grads = (d_input, None, streams, gain, read_maps, projection, d_read_maps, input_grads), d_maps
        starter.start(Form(backward.pre_gradient_kernel), _by_block, tokens, for_pre)
        for_gate = map_grads, projection, base, scale, product_grads, norm_grads, gate_shares
        starter.start(
            Form(gate_gradient_kernel), _by_block, tokens, for_gate, settings.eps, *_sinkhorn_constants(settings)
        )
        source = (last_streams, branch_output, last_maps) if writes else (streams, None, None)
        inputs = grad, d_input, *source, fn, gain, maps, for_pre[4], projection, product_grads, norm_grads, input_grads
        outputs = d_streams, d_output if writes else None, fn_shares, gain_shares, mixing_shares
        starter.start(form, by_column_and_share, tokens, inputs + outputs)
        sums = d_fn, d_base, d_scale, None if gain is None else d_gain, d_last_maps if writes else None
        for_sums = fn_shares, gate_shares, gain_shares, mixing_shares, *sums
        starter.start(Form(backward.add_shares_kernel), by_sum, tokens, for_sums, shares)
    if last_streams is not None and branch_output is not None and last_maps is not None and not writes:
        write_backward(d_streams, last_streams, branch_output, last_maps, d_output, d_last_maps)


def gather(*tensors: Tensor) -> None:
    _start_alone(forward.gather_kernel, _by_chunk, tensors)


def gather_backward(*tensors: Tensor) -> None:
    _start_alone(backward.gather_backward_kernel, _by_block, tensors)


def tune(
    device: torch.device,
    dtype: torch.dtype,
    n: int,
    width: int,
    gate: int = SINKHORN,
    is_delayed: bool = False,
    elements: int = _TUNING_ELEMENTS,
) -> None:
    """Takes random streams through the launches of a model, and has each kernel keep its fastest settings."""
    random = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device, dtype=torch.float32)
    tokens, settings = ceil_div(elements, n * width), Settings(iters=20, eps=1e-6, norm_eps=1e-6, gate=gate)
    try:
        streams, grad, result, d_streams = (random(tokens, n, width, dtype=dtype) for _ in range(4))
        hidden, branch_result = (random(tokens, width, dtype=dtype) for _ in range(2))
        rows = starter_for(streams, gate)[0].rows
        last_maps, maps, d_maps, d_last_maps, d_read_maps = (random(tokens, n * (n + 2)) for _ in range(5))
        read_maps = last_maps if is_delayed else None
        weights = random(rows, n * width) / (n * width) ** 0.5, random(rows), random(3)
        projection, norm = random(tokens, rows + n + 1), random(width, dtype=dtype)
        d_weights = *map(torch.empty_like, weights), random(width)
        with autotuning():
            write(streams, hidden, maps, result)
            gather(streams, maps, branch_result)
            write_backward(grad, streams, hidden, maps, branch_result, d_maps)
            gather_backward(grad, hidden, streams, maps, result, d_maps)
            # A connection alone, the first in a model or in a checkpointed layer, and any later one.
            for last, *of_write, gain in ([None] * 4, [None, None, None, norm], [streams, hidden, last_maps, norm]):
                for_step: Any = streams, *of_write, read_maps, *weights, gain, 1e-6, dtype, settings
                step(*for_step, result, branch_result, maps, projection)
                saved: Any = result, last, *of_write, read_maps, *weights, gain, maps, projection, settings
                for_backward: Any = grad, hidden, d_maps, *saved, d_streams, branch_result, d_last_maps, d_read_maps
                step_backward(*for_backward, *d_weights)
    except torch.OutOfMemoryError:
        logging.getLogger("mhc_kernels").warning(f"{device} is too full to tune mHC's kernels, which may be slower.")
