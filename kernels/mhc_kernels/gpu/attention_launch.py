"""The `triton` backend's launches for attention residuals."""

import torch
from torch import Tensor

from ..attention_arguments import (
    AttendBackwardInputs,
    AttendGradients,
    AttendInputs,
    AttendOutputs,
    count_block_slots,
    count_queries,
    like_finished,
)
from .attention_starter import ATTEND, ATTEND_BACKWARD, SUM_ATTENTION_PARTIALS, attention_starter
from .autotune import Options
from .starter import Programs, ceil_div


def _by_tile(tokens: int, options: Options) -> Programs:
    return ceil_div(tokens, options["BLOCK_T"]), 1, 1


def _by_columns(tokens: int, options: Options) -> Programs:
    return ceil_div(options["C"], options["BLOCK_C"]), options["Q"], 1


def _in_slots(blocks: list[Tensor], stand_in: Tensor, slots: int) -> tuple[Tensor, ...]:
    """Fills the slots that are left with a tensor of the same dtype, which the kernel never touches."""
    return *blocks, *[stand_in] * (slots - len(blocks))


def attend(inputs: AttendInputs, outputs: AttendOutputs) -> None:
    running, branch_output, stack, blocks, queries, norm_weights, _, _, settings = inputs
    like, width, count = like_finished(inputs, running), running.shape[-1], count_queries(queries)
    starter = attention_starter(like.device, like.dtype, width, count)
    depth, group = 0 if stack is None else stack.shape[-2], starter.forward_group
    with torch.cuda.device(running.get_device()):
        for first in range(0, count, group):
            starter.start(
                ATTEND,
                _by_tile,
                running.numel() // width,
                {
                    "running": running,
                    "branch_output": branch_output,
                    "stack": stack,
                    "blocks": _in_slots(blocks, like, count_block_slots(len(blocks), stack is not None)),
                    "queries": queries,
                    "norm_weights": tuple(norm_weights[first : first + group]) or None,
                    "branch_inputs": tuple(outputs.branch_inputs[first : first + group]),
                    "new_running": None if branch_output is None else outputs.new_running,
                    "statistics": outputs.statistics,
                },
                eps=float(settings.eps),
                norm_eps=float(settings.norm_eps),
                scale=float(settings.scale),
                first_query=first,
                depth=depth,
                finished=depth + len(blocks),
                NORMALISES_VALUES=settings.normalises_values,
            )
            if branch_output is not None:
                running, branch_output = outputs.new_running, None


def attend_backward(inputs: AttendBackwardInputs, gradients: AttendGradients) -> None:
    running, stack, blocks = inputs.running, inputs.stack, inputs.blocks
    like, width, count = like_finished(inputs, gradients.d_running), running.shape[-1], count_queries(inputs.queries)
    starter, tokens = attention_starter(like.device, like.dtype, width, count), running.numel() // width
    depth, slots = 0 if stack is None else stack.shape[-2], count_block_slots(len(blocks), stack is not None)
    group, programs = starter.backward_group, starter.count_programs(tokens)
    partials = inputs.queries.new_empty(programs, 2, count, width)
    later_d_running, later_d_stack, later_d_blocks = inputs.later_d_running, inputs.later_d_stack, inputs.later_d_blocks

    with torch.cuda.device(running.get_device()):
        for first in range(0, count, group):
            # Each group of queries passes its sources' gradients to the next group, as a later sublayer does.
            own = gradients if first + group == count else _with_new_sources(gradients, running)
            starter.start(
                ATTEND_BACKWARD,
                lambda tokens, options: (programs, 1, 1),
                tokens,
                {
                    "running": running,
                    "stack": stack,
                    "blocks": _in_slots(blocks, like, slots),
                    "queries": inputs.queries,
                    "norm_weights": tuple(inputs.norm_weights[first : first + group]) or None,
                    "statistics": inputs.statistics,
                    "d_inputs": tuple(inputs.d_inputs[first : first + group]),
                    "later_d_running": running if later_d_running is None else later_d_running,
                    "later_d_stack": stack if later_d_stack is None else later_d_stack,
                    "later_d_blocks": _in_slots(later_d_blocks, like, slots),
                    "d_running": own.d_running,
                    "d_output": own.d_output if own.d_output.numel() else None,
                    "d_stack": None if stack is None else own.d_stack,
                    "d_blocks": _in_slots(own.d_blocks, like, slots),
                    "partials": partials,
                },
                scale=float(inputs.settings.scale),
                first_query=first,
                depth=depth,
                finished=depth + len(blocks),
                has_later=int(later_d_stack is not None or bool(later_d_blocks)),
                has_later_running=int(later_d_running is not None),
                NORMALISES_VALUES=inputs.settings.normalises_values,
            )
            later_d_running, later_d_blocks = own.d_running, own.d_blocks
            later_d_stack = None if stack is None else own.d_stack

        d_norm_weights = tuple(gradients.d_norm_weights) or None
        sums = {"partials": partials, "d_queries": gradients.d_queries, "d_norm_weights": d_norm_weights}
        starter.start(SUM_ATTENTION_PARTIALS, _by_columns, programs, sums)


def _with_new_sources(gradients: AttendGradients, running: Tensor) -> AttendGradients:
    """Returns room for the sources' gradients, in the dtypes in which later gradients come."""
    return gradients._replace(
        d_running=torch.empty_like(running),
        d_output=running.new_empty(0),
        d_stack=torch.empty_like(gradients.d_stack),
        d_blocks=[torch.empty_like(block) for block in gradients.d_blocks],
    )
