"""The two launches of attention residuals. `attention_arguments.py` has the names and shapes of their tensors."""

from functools import lru_cache

import torch

from ..attention_arguments import (
    AttendBackwardInputs,
    AttendGradients,
    AttendInputs,
    AttendOutputs,
    count_queries,
    count_sources,
)
from ..launching import empty_like, empty_like_if_given, filled_by


def _attention_sizes(inputs: AttendInputs | AttendBackwardInputs) -> dict[str, int]:
    shape, sources, queries = inputs.running.shape, count_sources(inputs), count_queries(inputs.queries)
    return _attention_sizes_for(shape, sources, sources - len(inputs.blocks) - 1, queries)


@lru_cache(maxsize=256)
def _attention_sizes_for(shape: torch.Size, sources: int, depth: int, queries: int) -> dict[str, int]:
    """Returns the number of elements that a launch touches of each input."""
    size, width = shape.numel(), shape[-1]
    return {
        **dict.fromkeys(("running", "branch_output", "blocks", "d_inputs", "later_d_running", "later_d_blocks"), size),
        **dict.fromkeys(("stack", "later_d_stack"), depth * size),
        **{"queries": queries * width, "norm_weights": width},
        "statistics": size // width * (3 + 2 * sources) * queries,
    }


@filled_by(lambda launcher: launcher.attend, _attention_sizes)
def attend(inputs: AttendInputs) -> AttendOutputs:
    shape, new, queries = inputs.running.shape, inputs.running.new_empty, count_queries(inputs.queries)
    return AttendOutputs(
        branch_inputs=[new(shape, dtype=inputs.input_dtype) for _ in range(queries)],
        new_running=new(0 if inputs.branch_output is None else shape, dtype=inputs.sum_dtype),
        statistics=inputs.queries.new_empty((*shape[:-1], 3 + 2 * count_sources(inputs), queries)),
    )


@filled_by(lambda launcher: launcher.attend_backward, _attention_sizes)
def attend_backward(inputs: AttendBackwardInputs) -> AttendGradients:
    shape, new = inputs.running.shape, inputs.running.new_empty
    return AttendGradients(
        d_running=new(shape, dtype=inputs.running_dtype),
        d_output=new(0 if inputs.output_dtype == inputs.running_dtype else shape, dtype=inputs.output_dtype),
        d_stack=empty_like_if_given(inputs.stack, inputs.running),
        d_blocks=[empty_like(block) for block in inputs.blocks],
        d_queries=empty_like(inputs.queries),
        d_norm_weights=[empty_like(weight) for weight in inputs.norm_weights],
    )
