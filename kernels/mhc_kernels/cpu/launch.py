"""The launches of the `cpu` backend, each of which fills the outputs that `ops.py` has allocated."""

import itertools
from functools import cache

import numba
import numpy as np
import torch
from torch import Tensor

from ..arguments import (
    GatherBackwardInputs,
    GatherGradients,
    GatherInputs,
    NormBackwardInputs,
    NormGradients,
    NormInputs,
    NormOutputs,
    StepBackwardInputs,
    StepGradients,
    StepInputs,
    StepOutputs,
    WriteBackwardInputs,
    WriteGradients,
    WriteInputs,
)
from ..reference import EXCHANGES, PERMUTATIONS
from . import backward, forward
from .attention_launch import attend as attend
from .attention_launch import attend_backward as attend_backward
from .gated_launch import gated_mix as gated_mix
from .gated_launch import gated_mix_backward as gated_mix_backward
from .gated_launch import gated_normalise as gated_normalise
from .gated_launch import gated_normalise_backward as gated_normalise_backward
from .gated_launch import gated_step as gated_step
from .gated_launch import gated_step_backward as gated_step_backward
from .gated_launch import gated_write as gated_write
from .gated_launch import gated_write_backward as gated_write_backward
from .loss import cross_entropy as cross_entropy
from .memory import prefer_huge_pages, view
from .running import aligned_empty, aligned_zeros, optional_view, run_kernel, split_tokens
from .simd import HAS_FLOAT16, LANES, Array
from .threads import run_parts

IS_TESTED = numba.version_info.short >= (0, 68)  # An older Numba may fail to compile the kernels.


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"the tensors are on {device}"
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return "NUMBA_DISABLE_JIT is set, and the kernels must be compiled"
    if dtype == torch.float16 and not HAS_FLOAT16:
        return "this CPU cannot convert float16"
    return None


def _scratch(parts: int, n: int, rows: int, iters: int) -> Array:
    """Returns scratch space: two tiles for each part, and room for a third or for Sinkhorn's divisors.

    Stray denormals would be slow.
    """
    return np.zeros((parts, 3 * max(rows + n, n * (n + 2)) + 2 * iters * n, LANES), np.float32)


@cache
def _places(n: int, gate: int) -> Array:
    orders = list(itertools.permutations(range(n))) if gate == PERMUTATIONS else []
    if gate == EXCHANGES:
        orders = [tuple(j ^ mask for j in range(n)) for mask in range(n)]
    return 2 * n + n * np.array(orders, np.int64).reshape(-1, n) + np.arange(n)


def step(inputs: StepInputs, outputs: StepOutputs) -> None:
    streams, fn, settings = inputs.streams, inputs.fn, inputs.settings
    tokens, n, width, parts = sizes = split_tokens(streams)
    rows, size = fn.shape[0], n * (n + 2)
    prefer_huge_pages(outputs.new_streams, outputs.branch_input)
    last_x, maps = view(streams, tokens, n, width), view(outputs.maps, tokens, size)
    x = streams if inputs.branch_output is None else outputs.new_streams
    tensors = forward.StepTensors(
        last_x=last_x,
        branch_output=optional_view(inputs.branch_output, streams, tokens, width),
        last_maps=optional_view(inputs.last_maps, fn, tokens, size),
        read_maps=maps if inputs.read_maps is None else view(inputs.read_maps, tokens, size),
        x=view(x, tokens, n, width),
        flat_x=view(x, tokens, n * width),
        fn=view(fn, rows, n * width),
        base=view(inputs.base, rows),
        scale=view(inputs.scale, 3),
        norm_weight=optional_view(inputs.norm_weight, outputs.branch_input, width),
        branch_input=view(outputs.branch_input, tokens, width),
        maps=maps,
        projection=view(outputs.projection, tokens, rows + n + 1),
    )
    run_kernel(
        forward.step,
        sizes,
        tensors,
        by_part={"scratch": _scratch(parts, n, rows, settings.iters)},
        flat_edge=n * width if width % LANES else None,
        plain_settings=tuple(settings),
        input_norm_eps=float(inputs.input_norm_eps),
        places=_places(n, settings.gate),
    )


def step_backward(inputs: StepBackwardInputs, gradients: StepGradients) -> None:
    streams, fn, settings = inputs.streams, inputs.fn, inputs.settings
    tokens, n, width, parts = sizes = split_tokens(streams)
    rows, size = fn.shape[0], n * (n + 2)
    writes, is_delayed = inputs.branch_output is not None, inputs.read_maps is not None
    prefer_huge_pages(gradients.d_streams, gradients.d_output, gradients.d_fn)

    maps = view(inputs.maps, tokens, size)
    tensors = backward.StepBackwardTensors(
        grad=view(inputs.grad, tokens, n, width),
        d_input=view(inputs.d_input, tokens, width),
        d_maps=view(inputs.d_maps, tokens, size),
        x=view(streams, tokens, n, width),
        branch_output=optional_view(inputs.branch_output, streams, tokens, width),
        last_maps=optional_view(inputs.last_maps, fn, tokens, size),
        read_maps=maps if inputs.read_maps is None else view(inputs.read_maps, tokens, size),
        fn=view(fn, rows * n, width),
        base=view(inputs.base, rows),
        scale=view(inputs.scale, 3),
        norm_weight=optional_view(inputs.norm_weight, inputs.d_input, width),
        maps=maps,
        projection=view(inputs.projection, tokens, rows + n + 1),
        d_x=view(gradients.d_streams, tokens, n, width),
        d_output=optional_view(gradients.d_output if writes else None, streams, tokens, width),
        d_last_maps=optional_view(gradients.d_last_maps if writes else None, fn, tokens, size),
        d_read_maps=optional_view(gradients.d_read_maps if is_delayed else None, fn, tokens, size),
        d_fn=view(gradients.d_fn, rows * n, width),
    )
    panels, lanes = -(-width // LANES), min(tokens, LANES)
    padded_width, in_block = panels * LANES, max(1, min(backward.SPAN // (n * LANES), panels))
    # With fewer tokens, packing all of `fn` at once costs more than it saves.
    is_fn_reused = tokens >= 4 * LANES * parts
    by_part = {
        "fn_partial": aligned_empty(parts, panels if parts > 1 or tokens > LANES else in_block, rows * n * LANES),
        "d_base": aligned_zeros(parts, rows, LANES),
        "d_scale": aligned_zeros(parts, 3, LANES),
        "d_norm_weight": aligned_zeros(parts, lanes, 0 if inputs.norm_weight is None else padded_width),
        "scratch": _scratch(parts, n, rows, settings.iters),
        "block": aligned_empty(parts, in_block, LANES * n * LANES),
        "packed_fn": aligned_empty(parts, panels if is_fn_reused else in_block, rows * n * LANES),
        "d_hidden": aligned_empty(parts, lanes, padded_width),
    }
    run_kernel(
        backward.step_backward,
        sizes,
        tensors,
        by_part,
        row_slots=(0,) * rows,
        plain_settings=tuple(settings),
        places=_places(n, settings.gate),
    )

    if parts > 1:
        run_parts(backward.add_fn_partials, panels, parts, d_fn_view=tensors.d_fn, partials=by_part["fn_partial"])
    backward.sum_over_parts_and_lanes(by_part["d_base"], view(gradients.d_base, rows))
    backward.sum_over_parts_and_lanes(by_part["d_scale"], view(gradients.d_scale, 3))
    _sum_over_lanes(by_part["d_norm_weight"], gradients.d_norm_weight)


def _sum_over_lanes(partials: Array, d_norm_weight: Tensor) -> None:
    """Adds up partial sums `[parts, LANES, padded C]` into `[C]`, or into nothing if the gradient is empty."""
    partials[..., : d_norm_weight.numel()].sum((0, 1), out=d_norm_weight.numpy())


def write(inputs: WriteInputs, new_streams: Tensor) -> None:
    tokens, n, width, _ = sizes = split_tokens(inputs.streams)
    prefer_huge_pages(new_streams)
    tensors = forward.WriteTensors(
        x=view(inputs.streams, tokens, n, width),
        branch_output=view(inputs.branch_output, tokens, width),
        maps=view(inputs.maps, tokens, n * (n + 2)),
        new_x=view(new_streams, tokens, n, width),
    )
    run_kernel(forward.write, sizes, tensors)


def write_backward(inputs: WriteBackwardInputs, gradients: WriteGradients) -> None:
    tokens, n, width, _ = sizes = split_tokens(inputs.grad)
    prefer_huge_pages(gradients.d_output)
    tensors = backward.WriteBackwardTensors(
        grad=view(inputs.grad, tokens, n, width),
        branch_output=view(inputs.branch_output, tokens, width),
        maps=view(inputs.maps, tokens, n * (n + 2)),
        d_output=view(gradients.d_output, tokens, width),
        d_maps=view(gradients.d_maps, tokens, n * (n + 2)),
    )
    run_kernel(backward.write_backward, sizes, tensors)


def gather(inputs: GatherInputs, branch_input: Tensor) -> None:
    tokens, n, width, _ = sizes = split_tokens(inputs.streams)
    prefer_huge_pages(branch_input)
    tensors = forward.GatherTensors(
        x=view(inputs.streams, tokens, n, width),
        maps=view(inputs.maps, tokens, n * (n + 2)),
        branch_input=view(branch_input, tokens, width),
    )
    run_kernel(forward.gather, sizes, tensors)


def gather_backward(inputs: GatherBackwardInputs, gradients: GatherGradients) -> None:
    tokens, n, width, parts = sizes = split_tokens(inputs.streams)
    prefer_huge_pages(gradients.d_streams)
    tensors = backward.GatherBackwardTensors(
        grad=view(inputs.grad, tokens, n, width),
        d_input=view(inputs.d_input, tokens, width),
        x=view(inputs.streams, tokens, n, width),
        maps=view(inputs.maps, tokens, n * (n + 2)),
        d_x=view(gradients.d_streams, tokens, n, width),
        d_maps=view(gradients.d_maps, tokens, n * (n + 2)),
    )
    run_kernel(backward.gather_backward, sizes, tensors, by_part={"scratch": _scratch(parts, n, rows=0, iters=0)})


def normalise(inputs: NormInputs, outputs: NormOutputs) -> None:
    tokens, _, width, _ = sizes = split_tokens(inputs.streams)
    prefer_huge_pages(outputs.branch_input)
    tensors = forward.NormTensors(
        x=view(inputs.streams, tokens, width),
        norm_weight=view(inputs.norm_weight, width),
        result=view(outputs.branch_input, tokens, width),
        inverse_rms=view(outputs.inverse_rms, tokens),
    )
    run_kernel(forward.normalise, sizes, tensors, eps=float(inputs.input_norm_eps))


def normalise_backward(inputs: NormBackwardInputs, gradients: NormGradients) -> None:
    tokens, _, width, parts = sizes = split_tokens(inputs.streams)
    prefer_huge_pages(gradients.d_streams)
    tensors = backward.NormBackwardTensors(
        x=view(inputs.streams, tokens, width),
        grad=view(inputs.d_input, tokens, width),
        norm_weight=view(inputs.norm_weight, width),
        inverse_rms=view(inputs.inverse_rms, tokens),
        d_x=view(gradients.d_streams, tokens, width),
    )
    partials = aligned_zeros(parts, LANES, -(-width // LANES) * LANES)
    run_kernel(backward.normalise_backward, sizes, tensors, by_part={"d_norm_weight": partials})
    _sum_over_lanes(partials, gradients.d_norm_weight)
