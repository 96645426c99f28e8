"""The launches of the `triton` backend, each of which fills the outputs that `ops.py` has allocated.

Triton starts a kernel on the current device, so each launch first makes that of its tensors current.
"""

import math
from functools import cache, partial

import torch
from torch import Tensor

from ..arguments import (
    GatherBackwardInputs,
    GatherGradients,
    GatherInputs,
    StepBackwardInputs,
    StepGradients,
    StepInputs,
    StepOutputs,
    WriteBackwardInputs,
    WriteGradients,
    WriteInputs,
)
from ..reference import Settings
from . import backward, forward
from .attention_launch import attend as attend
from .attention_launch import attend_backward as attend_backward
from .autotune import Options
from .gated_launch import gated_mix as gated_mix
from .gated_launch import gated_mix_backward as gated_mix_backward
from .gated_launch import gated_normalise as gated_normalise
from .gated_launch import gated_normalise_backward as gated_normalise_backward
from .gated_launch import gated_step as gated_step
from .gated_launch import gated_step_backward as gated_step_backward
from .gated_launch import gated_write as gated_write
from .gated_launch import gated_write_backward as gated_write_backward
from .gates import gate_gradient_kernel
from .loss import cross_entropy as cross_entropy
from .starter import INTERPRETED, Grid, Programs, ceil_div
from .starter import autotuning as autotuning
from .stream_starter import starter_for
from .tuning import Form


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


def _start_alone(kernel: object, grid: Grid, **tensors: Tensor) -> None:
    streams = tensors["streams"]
    starter, tokens = starter_for(streams)
    with torch.cuda.device(streams.get_device()):
        starter.start(Form(kernel), grid, tokens, tensors)


@cache
def _gate_scalars(settings: Settings) -> dict[str, object]:
    """Returns the gate's scalars.

    Those in capitals are compiled in, so a model pays only for its own form of Sinkhorn.
    """
    return {
        "eps": settings.eps,
        "ITERS": settings.iters,
        "ROWS_FIRST": settings.rows_first,
        "EPS_EVERYWHERE": settings.eps_everywhere,
        "LOW": None if math.isinf(settings.clamp_min) else settings.clamp_min,
        "HIGH": None if math.isinf(settings.clamp_max) else settings.clamp_max,
        "POST_MAGNITUDE": settings.post_magnitude,
    }


def step(inputs: StepInputs, outputs: StepOutputs) -> None:
    streams, settings = inputs.streams, inputs.settings
    starter, tokens = starter_for(streams, settings.gate)
    writes, normalises = inputs.branch_output is not None, inputs.norm_weight is not None
    partials = inputs.fn.new_empty(tokens, starter.spans, starter.rows + starter.squares)
    hidden, to_read = None, outputs.new_streams if writes else streams
    if inputs.read_maps is not None:  # Pre is known already, so the first kernel gives the weighted sum too.
        hidden = torch.empty_like(outputs.branch_input, dtype=streams.dtype) if normalises else outputs.branch_input
        to_read = hidden

    with torch.cuda.device(streams.get_device()):
        starter.start(
            Form(forward.project_kernel, "write" * writes),
            _by_span,
            tokens,
            {
                "streams": streams,
                "branch_output": inputs.branch_output,
                "last_maps": inputs.last_maps,
                "new_streams": outputs.new_streams if writes else None,
                "read_maps": inputs.read_maps,
                "hidden": hidden,
                "fn": inputs.fn,
                "partials": partials,
            },
        )
        starter.start(
            Form(forward.read_kernel, "norm" * normalises),
            partial(_after_the_maps, _by_block if normalises else _by_chunk),
            tokens,
            {
                "streams": to_read,
                "partials": partials,
                "base": inputs.base,
                "scale": inputs.scale,
                "norm_weight": inputs.norm_weight,
                "branch_input": outputs.branch_input,
                "maps": outputs.maps,
                "projection": outputs.projection,
            },
            input_norm_eps=float(inputs.input_norm_eps),
            norm_eps=settings.norm_eps,
            POST_OFFSET=settings.post_offset,
            DELAYED=hidden is not None,
            **_gate_scalars(settings),
        )


def step_backward(inputs: StepBackwardInputs, gradients: StepGradients) -> None:
    streams, fn, norm_weight = inputs.streams, inputs.fn, inputs.norm_weight
    starter, tokens = starter_for(streams, inputs.settings.gate)
    n, width, new = starter.n, starter.width, fn.new_empty
    fuses_write = inputs.branch_output is not None and starter.fuses_write_backward
    # A delayed gate reads with the previous connection's pre, so pre's gradient belongs to that connection.
    is_delayed = inputs.read_maps is not None
    read_maps = inputs.read_maps if is_delayed else inputs.maps
    stream_form = Form(backward.stream_gradient_kernel, "write" * fuses_write)
    count = starter.count_fn_partials(stream_form, tokens)

    map_grads = inputs.d_maps if is_delayed else torch.empty_like(inputs.maps)
    product_grads, rms_grads = new(tokens, starter.rows), new(tokens, starter.squares)
    input_norm_grads = None if norm_weight is None else new(tokens)
    gate_partials = new(ceil_div(tokens, starter.gate_tokens), starter.rows + 3)
    fn_partials = new(count, fn.numel())
    norm_weight_partials = None if norm_weight is None else new(count, width)
    mixing_partials = new(tokens, starter.mixing_partials, n * (n + 1)) if fuses_write else None

    def by_column_and_partial(tokens: int, options: Options) -> Programs:
        return ceil_div(width, options["BLOCK_C"]), count, n // starter.group

    def by_sum(tokens: int, options: Options) -> Programs:
        for_mixing = ceil_div(tokens, options["MIXING_TOKENS"]) if fuses_write else 0
        return 1 + ceil_div(fn.numel(), options["BLOCK_C"]) + for_mixing, 1, 1

    with torch.cuda.device(streams.get_device()):
        starter.start(
            Form(backward.pre_gradient_kernel),
            _by_block,
            tokens,
            {
                "d_input": inputs.d_input,
                "d_maps": None if is_delayed else inputs.d_maps,
                "streams": streams,
                "norm_weight": norm_weight,
                "maps": read_maps,
                "projection": inputs.projection,
                "map_grads": gradients.d_read_maps if is_delayed else map_grads,
                "input_norm_grads": input_norm_grads,
            },
        )
        starter.start(
            Form(gate_gradient_kernel),
            _by_block,
            tokens,
            {
                "map_grads": map_grads,
                "projection": inputs.projection,
                "base": inputs.base,
                "scale": inputs.scale,
                "product_grads": product_grads,
                "rms_grads": rms_grads,
                "gate_partials": gate_partials,
            },
            **_gate_scalars(inputs.settings),
        )
        starter.start(
            stream_form,
            by_column_and_partial,
            tokens,
            {
                "grad": inputs.grad,
                "d_input": inputs.d_input,
                "streams": inputs.last_streams if fuses_write else streams,
                "branch_output": inputs.branch_output if fuses_write else None,
                "last_maps": inputs.last_maps if fuses_write else None,
                "fn": fn,
                "norm_weight": norm_weight,
                "maps": inputs.maps,
                "read_maps": read_maps,
                "projection": inputs.projection,
                "product_grads": product_grads,
                "rms_grads": rms_grads,
                "input_norm_grads": input_norm_grads,
                "d_streams": gradients.d_streams,
                "d_output": gradients.d_output if fuses_write else None,
                "fn_partials": fn_partials,
                "norm_weight_partials": norm_weight_partials,
                "mixing_partials": mixing_partials,
            },
        )
        starter.start(
            Form(backward.sum_partials_kernel),
            by_sum,
            tokens,
            {
                "fn_partials": fn_partials,
                "gate_partials": gate_partials,
                "norm_weight_partials": norm_weight_partials,
                "mixing_partials": mixing_partials,
                "d_fn": gradients.d_fn,
                "d_base": gradients.d_base,
                "d_scale": gradients.d_scale,
                "d_norm_weight": None if norm_weight is None else gradients.d_norm_weight,
                "d_last_maps": gradients.d_last_maps if fuses_write else None,
            },
            count=count,
        )

    if inputs.branch_output is not None and not fuses_write:
        assert inputs.last_streams is not None
        assert inputs.last_maps is not None
        write_backward(
            WriteBackwardInputs(
                grad=gradients.d_streams,
                streams=inputs.last_streams,
                branch_output=inputs.branch_output,
                maps=inputs.last_maps,
            ),
            WriteGradients(d_output=gradients.d_output, d_maps=gradients.d_last_maps),
        )


def write(inputs: WriteInputs, new_streams: Tensor) -> None:
    _start_alone(forward.write_kernel, _by_chunk, **inputs._asdict(), new_streams=new_streams)


def write_backward(inputs: WriteBackwardInputs, gradients: WriteGradients) -> None:
    _start_alone(backward.write_backward_kernel, _by_block, **inputs._asdict(), **gradients._asdict())


def gather(inputs: GatherInputs, branch_input: Tensor) -> None:
    _start_alone(forward.gather_kernel, _by_chunk, **inputs._asdict(), branch_input=branch_input)


def gather_backward(inputs: GatherBackwardInputs, gradients: GatherGradients) -> None:
    _start_alone(backward.gather_backward_kernel, _by_block, **inputs._asdict(), **gradients._asdict())
