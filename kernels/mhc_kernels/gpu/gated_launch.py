"""The gated residual's launches on the `triton` backend, each of which fills what `gated/ops.py` has allocated."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..gated_arguments import (
    GatedActivation,
    GatedActivationBackward,
    GatedMixBackwardInputs,
    GatedMixGradients,
    GatedMixInputs,
    GatedNormBackwardInputs,
    GatedNormGradients,
    GatedNormInputs,
    GatedNormOutputs,
    GatedStepBackwardInputs,
    GatedStepGradients,
    GatedStepInputs,
    GatedStepOutputs,
    GatedWriteBackwardInputs,
    GatedWriteGradients,
    GatedWriteInputs,
    before_projections,
)
from ..gated_blas import GatedKernels, step_around_blas, step_backward_around_blas
from .autotune import Options
from .gated_decoding import gated_down_kernel, gated_up_kernel
from .gated_parts import (
    gated_activation_gradient_kernel,
    gated_activation_kernel,
    gated_mix_gradient_kernel,
    gated_mix_kernel,
    gated_norm_gradient_kernel,
    gated_norm_kernel,
    gated_write_gradient_kernel,
    gated_write_kernel,
)
from .gated_starter import GatedStarter, gated_starter
from .starter import Programs, Tensors, ceil_div
from .tuning import Form

MAX_DECODED_TOKENS = 64  # Each block of 16 tokens reads all the weights, so larger batches go to the BLAS.


def _by_tokens(tokens: int, options: Options) -> Programs:
    return ceil_div(tokens, options["BLOCK_T"]), 1, 1


def _by_tile(tokens: int, options: Options) -> Programs:
    return ceil_div(tokens, options["BLOCK_T"]) * ceil_div(options["C"], options["BLOCK_C"]), 1, 1


def _by_rows_and_stream(tokens: int, options: Options) -> Programs:
    return ceil_div(options["ROWS"], options["BLOCK_R"]), options["N"], ceil_div(tokens, options["BLOCK_T"])


def _by_columns(tokens: int, options: Options) -> Programs:
    return ceil_div(options["C"], options["BLOCK_C"]), ceil_div(tokens, options["BLOCK_T"]), 1


def _starter_and_tokens(streams: Tensor, rank: int = 0) -> tuple[GatedStarter, int]:
    *_, n, width = streams.shape
    return gated_starter(streams.device, n, width, rank), streams.numel() // (n * width)


def _start_by_tile(kernel: Any, tensors: Tensors, streams: Tensor, **scalars: object) -> None:
    starter, tokens = _starter_and_tokens(streams)
    with torch.cuda.device(streams.get_device()):
        starter.start(Form(kernel), _by_tile, tokens, tensors, **scalars)


def gated_write(inputs: GatedWriteInputs, new_streams: Tensor) -> None:
    _start_by_tile(gated_write_kernel, inputs._asdict() | {"new_streams": new_streams}, inputs.streams)


def gated_write_backward(inputs: GatedWriteBackwardInputs, gradients: GatedWriteGradients) -> None:
    _start_by_tile(gated_write_gradient_kernel, inputs._asdict() | gradients._asdict(), inputs.grad)


def gated_normalise(inputs: GatedNormInputs, outputs: GatedNormOutputs) -> None:
    tensors = before_projections(inputs) | outputs._asdict()
    if inputs.branch_output is None:
        tensors["new_streams"] = None
    _start_by_tile(gated_norm_kernel, tensors, inputs.streams, eps=float(inputs.norm_eps))


def gated_normalise_backward(inputs: GatedNormBackwardInputs, gradients: GatedNormGradients) -> None:
    starter, tokens = _starter_and_tokens(inputs.streams)
    count = starter.count_norm_weight_partials(tokens)
    partials = gradients.d_norm_weight.new_empty(count, starter.n * starter.width)
    tensors = inputs._asdict() | {"d_streams": gradients.d_streams, "norm_weight_partials": partials}
    with torch.cuda.device(inputs.streams.get_device()):
        starter.start(Form(gated_norm_gradient_kernel), lambda *_: (starter.n, count, 1), tokens, tensors)
    torch.sum(partials, 0, out=gradients.d_norm_weight)
    if inputs.last_post is not None and inputs.branch_output is not None:
        gated_write_backward(
            GatedWriteBackwardInputs(gradients.d_streams, inputs.last_post, inputs.branch_output),
            GatedWriteGradients(gradients.d_last_post, gradients.d_output),
        )


def gated_mix(inputs: GatedMixInputs, branch_input: Tensor) -> None:
    _start_by_tile(gated_mix_kernel, inputs._asdict() | {"branch_input": branch_input}, inputs.normalised)


def gated_mix_backward(inputs: GatedMixBackwardInputs, gradients: GatedMixGradients) -> None:
    _start_by_tile(gated_mix_gradient_kernel, inputs._asdict() | gradients._asdict(), inputs.streams)


def _start_on_hidden(kernel: Any, tensors: GatedActivation | GatedActivationBackward, n: int) -> None:
    hidden, (tokens, rank) = tensors.hidden, tensors[1].shape
    with torch.cuda.device(hidden.get_device()):
        gated_starter(hidden.device, n, 1, rank).start(Form(kernel), _by_tokens, tokens, tensors._asdict())


_TRITON_KERNELS = GatedKernels(
    normalise=gated_normalise,
    activate=partial(_start_on_hidden, gated_activation_kernel),
    mix=gated_mix,
    mix_backward=gated_mix_backward,
    activate_backward=partial(_start_on_hidden, gated_activation_gradient_kernel),
    normalise_backward=gated_normalise_backward,
)


def gated_step(inputs: GatedStepInputs, outputs: GatedStepOutputs) -> None:
    streams = inputs.streams
    starter, tokens = _starter_and_tokens(streams, rank=inputs.down.shape[0])
    if inputs.has_backward or tokens > MAX_DECODED_TOKENS:
        step_around_blas(_TRITON_KERNELS, inputs, outputs)
        return
    between = {
        "normalised": torch.empty_like(streams, dtype=inputs.product_dtype),
        "partials": outputs.post.new_empty(tokens, starter.n, starter.rows),
    }
    to_down = before_projections(inputs) | between | {"down": inputs.down, "inject": inputs.inject}
    to_down["new_streams"] = None if inputs.branch_output is None else outputs.new_streams
    to_up = between | {"up": inputs.up, "branch_input": outputs.branch_input}
    with torch.cuda.device(streams.get_device()):
        starter.start(Form(gated_down_kernel), _by_rows_and_stream, tokens, to_down, eps=float(inputs.norm_eps))
        starter.start(
            Form(gated_up_kernel),
            _by_columns,
            tokens,
            to_up | {"post": None if inputs.inject is None else outputs.post},
        )


def gated_step_backward(inputs: GatedStepBackwardInputs, gradients: GatedStepGradients) -> None:
    step_backward_around_blas(_TRITON_KERNELS, inputs, gradients)
