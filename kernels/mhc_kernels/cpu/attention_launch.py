"""The `cpu` backend's launches for attention residuals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..attention_arguments import (
    AttendBackwardInputs,
    AttendGradients,
    AttendInputs,
    AttendOutputs,
    count_sources,
    like_finished,
)
from .attention_kernels import (
    FACTOR_ROWS,
    STRIDE,
    AttendBackwardTensors,
    AttendTensors,
    attend_to_sources,
    attend_to_sources_backward,
    sum_attention_partials,
)
from .memory import View, prefer_huge_pages, view
from .running import aligned_zeros, optional_view
from .threads import run_parts

_MIN_READS_PER_THREAD = 1 << 16  # With fewer elements to read, waking a thread costs more than it saves.


def _count_parts(tokens: int, sources: int, width: int) -> int:
    parts = tokens * sources * width // _MIN_READS_PER_THREAD
    return min(parts, tokens, torch.get_num_threads()) if parts > 1 else 1


def _padded(size: int) -> int:
    return -(-size // STRIDE) * STRIDE


def _finished(stack: Tensor | None, blocks: list[Tensor], like: Tensor, width: int) -> tuple[Any, ...]:
    """Returns the fields of `Finished`, for tensors in the dtype of `like`."""
    addresses, depth, row_bytes = [view(block)[0] for block in blocks], 0, width * like.itemsize
    if stack is not None:
        (first, _), depth = view(stack), stack.shape[-2]
        addresses[:0] = range(first, first + depth * row_bytes, row_bytes)
    return np.array(addresses, np.int64), depth, view(like)[1], row_bytes, width


def _norm_weight_views(weights: Sequence[Tensor], stand_in: Tensor, count: int, width: int) -> tuple[View, ...]:
    return tuple([view(weight, width) for weight in weights]) or (view(stand_in, 0),) * count


def attend(inputs: AttendInputs, outputs: AttendOutputs) -> None:
    sources, running, branch_inputs = count_sources(inputs), inputs.running, outputs.branch_inputs
    count, width = len(branch_inputs), running.shape[-1]
    parts = _count_parts(tokens := running.numel() // width, sources, width)
    prefer_huge_pages(outputs.new_running, *branch_inputs)
    last_running = view(running, tokens, width)
    tensors = AttendTensors(
        last_running=last_running,
        branch_output=optional_view(inputs.branch_output, running, tokens, width),
        running=last_running if inputs.branch_output is None else view(outputs.new_running, tokens, width),
        queries=view(inputs.queries, count, width),
        statistics=view(outputs.statistics, tokens, 3 + 2 * sources, count),
    )
    run_parts(
        attend_to_sources,
        tokens,
        parts,
        by_part={"scratch": aligned_zeros(parts, _padded(width) + _padded(sources))},
        views=tuple(tensors),
        edge=width if width % STRIDE else None,
        plain_finished=_finished(inputs.stack, inputs.blocks, like_finished(inputs, running), width),
        norm_weight_views=_norm_weight_views(inputs.norm_weights, branch_inputs[0], count, width),
        input_views=tuple([view(branch_input, tokens, width) for branch_input in branch_inputs]),
        plain_settings=tuple(inputs.settings),
    )


def attend_backward(inputs: AttendBackwardInputs, gradients: AttendGradients) -> None:
    sources, running, d_inputs = count_sources(inputs), inputs.running, inputs.d_inputs
    count, width = len(d_inputs), running.shape[-1]
    parts = _count_parts(tokens := running.numel() // width, sources, width)
    d_stack = None if inputs.stack is None else gradients.d_stack
    d_output = gradients.d_output if gradients.d_output.numel() else None
    prefer_huge_pages(gradients.d_running, gradients.d_output, gradients.d_stack, *gradients.d_blocks)
    tensors = AttendBackwardTensors(
        running=view(running, tokens, width),
        queries=view(inputs.queries, count, width),
        statistics=view(inputs.statistics, tokens, 3 + 2 * sources, count),
        later_d_running=optional_view(inputs.later_d_running, running, tokens, width),
        d_running=view(gradients.d_running, tokens, width),
        d_output=optional_view(d_output, gradients.d_running, tokens, width),
    )
    like = like_finished(inputs, running)
    rows = aligned_zeros(parts, 3, count, _padded(width))
    run_parts(
        attend_to_sources_backward,
        tokens,
        parts,
        by_part={"rows": rows, "scratch": aligned_zeros(parts, FACTOR_ROWS, count, _padded(sources))},
        views=tuple(tensors),
        edge=width if width % STRIDE else None,
        plain_finished=_finished(inputs.stack, inputs.blocks, like, width),
        plain_later=_finished(inputs.later_d_stack, inputs.later_d_blocks, like, width),
        plain_d_finished=_finished(d_stack, gradients.d_blocks, like, width),
        norm_weight_views=_norm_weight_views(inputs.norm_weights, d_inputs[0], count, width),
        d_input_views=tuple([view(d_input, tokens, width) for d_input in d_inputs]),
        plain_settings=tuple(inputs.settings),
    )
    d_norm_weights = _norm_weight_views(gradients.d_norm_weights, d_inputs[0], count, width)
    sum_attention_partials(rows, view(gradients.d_queries, count, width), d_norm_weights)
