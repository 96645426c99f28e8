"""The differentiable attention residual, on a fused backend.

Every later sublayer reads each source too. Left to itself, autograd would add up their gradients one by one, which
moves more memory than the kernels do. So the sources are also outputs. A later sublayer reads those, and the backward
kernel adds its own gradients to the ones that come back, into new tensors.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ..attention_arguments import AttendBackwardInputs, AttendInputs, AttentionSettings
from ..derivatives import Gradients, Saved, first_order, save_named
from .ops import attend, attend_backward

Tensors = tuple[Tensor, ...]


class _Constants(NamedTuple):
    backend: str
    block_count: int
    sum_dtype: torch.dtype
    input_dtype: torch.dtype
    settings: AttentionSettings


class _Attend(torch.autograd.Function):
    """Autograd does not look for tensors within a list, so the blocks and the norm weights come one by one."""

    @staticmethod
    def forward(
        ctx: Any,
        constants: _Constants,
        running: Tensor,
        branch_output: Tensor | None,
        stack: Tensor | None,
        queries: Tensor,
        *listed: Tensor,
    ) -> Tensors:
        backend, count, sum_dtype, input_dtype, settings = constants
        blocks, norm_weights = list(listed[:count]), list(listed[count:])
        inputs = AttendInputs(
            running, branch_output, stack, blocks, queries, norm_weights, sum_dtype, input_dtype, settings
        )
        outputs = attend.suited_to(running)(backend, inputs)
        ctx.constants, ctx.running_dtype = constants, running.dtype
        ctx.output_dtype = None if branch_output is None else branch_output.dtype
        running = running if branch_output is None else outputs.new_running
        save_named(
            ctx,
            running=running,
            stack=stack,
            queries=queries,
            statistics=outputs.statistics,
            **{f"listed {index}": tensor for index, tensor in enumerate(listed)},
        )
        sources = [*_finished_sources(stack, blocks), running]
        if torch.compiler.is_compiling():  # In eager mode autograd makes these views itself, and faster.
            sources = [source.view_as(source) for source in sources]
        else:
            ctx.set_materialize_grads(False)  # torch.compile cannot trace this.
        return *outputs.branch_inputs, *sources

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Saved, *grads: Tensor | None) -> Gradients:
        backend, count, _, input_dtype, settings = ctx.constants
        running, stack, queries, statistics, *listed = saved.values()
        query_count, blocks = statistics.shape[-1], listed[:count]
        later = _all_or_none(grads[query_count:-1], _finished_sources(stack, blocks))
        inputs = AttendBackwardInputs(
            running=running,
            stack=stack,
            blocks=blocks,
            queries=queries,
            norm_weights=listed[count:],
            statistics=statistics,
            d_inputs=[
                running.new_zeros(running.shape, dtype=input_dtype) if grad is None else grad
                for grad in grads[:query_count]
            ],
            later_d_running=grads[-1],
            later_d_stack=later[0] if later and stack is not None else None,
            later_d_blocks=later if stack is None else later[1:],
            running_dtype=ctx.running_dtype,
            output_dtype=ctx.output_dtype or ctx.running_dtype,
            settings=settings,
        )
        gradients = attend_backward.suited_to(inputs.d_inputs[0])(backend, inputs)
        d_output = gradients.d_running if inputs.output_dtype == inputs.running_dtype else gradients.d_output
        return (
            None,
            gradients.d_running,
            None if ctx.output_dtype is None else d_output,
            None if stack is None else gradients.d_stack,
            gradients.d_queries,
            *gradients.d_blocks,
            *gradients.d_norm_weights,
        )


def _finished_sources(stack: Tensor | None, blocks: list[Tensor]) -> list[Tensor]:
    return blocks if stack is None else [stack, *blocks]


def _all_or_none(grads: Sequence[Tensor | None], sources: list[Tensor]) -> list[Tensor]:
    """Returns a gradient for every source, or an empty list if nothing has read any of them since."""
    if all(grad is None for grad in grads):
        return []
    return [torch.zeros_like(source) if grad is None else grad for grad, source in zip(grads, sources, strict=True)]


def fused_attention(backend: str, inputs: AttendInputs, has_backward: bool) -> tuple[Tensors, Tensors]:
    """Returns each query's branch input, and the sources: the stack if there is one, the blocks and the running sum."""
    running, branch_output, stack, blocks, queries, norm_weights, sum_dtype, input_dtype, settings = inputs
    if not has_backward:  # When decoding, autograd's overhead exceeds the kernel's time.
        outputs = attend.suited_to(running)(backend, inputs)
        new_running = running if branch_output is None else outputs.new_running
        return tuple(outputs.branch_inputs), (*_finished_sources(stack, blocks), new_running)

    tensors = [running, branch_output, stack, queries, *blocks, *norm_weights]
    if torch.compiler.is_compiling():  # Dynamo accepts neither the same tensor twice nor a symbolic float in a tuple.
        tensors = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        plain: list[Any] = [guard_scalar(each) for each in settings]
        settings = AttentionSettings(*plain)
    constants = _Constants(backend, len(blocks), sum_dtype, input_dtype, settings)
    results = _Attend.apply(constants, *tensors)
    source_count = (stack is not None) + len(blocks) + 1
    return results[:-source_count], results[-source_count:]
