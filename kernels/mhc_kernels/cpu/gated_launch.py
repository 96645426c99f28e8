"""The gated residual's launches on the `cpu` backend, each of which fills what `gated/ops.py` has allocated."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..gated_arguments import (
    GatedActivation,
    GatedActivationBackward,
    GatedKept,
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
    is_thin,
    joined_rows,
)
from ..gated_blas import GatedKernels, product_into, step_around_blas, step_backward_around_blas
from . import gated_parts, gated_thin
from .memory import View, prefer_huge_pages, view
from .running import TokenSplit, aligned_zeros, optional_view, run_kernel, split_tokens
from .simd import LANES, Edge
from .threads import run_parts

# Up to this many elements in `down`, one kernel that does its own matmuls beats the BLAS.
_MAX_CACHED_WEIGHTS = 1 << 17
# Up to these token counts a matmul is bound by reading its weight, which the BLAS would first copy or need cast.
_FEW_TOKENS, _FEW_FOR_16_BITS = 64, 16
_COLUMNS_PER_THREAD = 256
_TOKENS_TO_TRANSPOSE = 16  # From this many tokens on, a thin `up` is worth transposing.
_TILE_TOKENS, _TILE_ELEMENTS = 64, 1 << 17  # These limit a tile's size. The weights are read once per tile.
_FLOAT32 = np.float32(0)


def _edge_of(size: int) -> Edge:
    return size if size % LANES else None


def _optional_float32(tensor: Tensor | None, length: int, *sizes: int) -> View:
    """Works like `optional_view`, for when there is no float32 tensor to stand in."""
    return (0, _FLOAT32, 0, *sizes) if tensor is None else view(tensor, length, *sizes)


def _written_views(inputs: Any, sizes: TokenSplit) -> dict[str, View]:
    """Returns the streams, and the write that is to be done on them."""
    tokens, n, width, _ = sizes
    return {
        "x": view(inputs.streams, tokens, n, width),
        "last_post": _optional_float32(inputs.last_post, tokens, n),
        "branch_output": optional_view(inputs.branch_output, inputs.streams, tokens, width),
    }


def _written_gradient_views(inputs: Any, gradients: Any, sizes: TokenSplit) -> dict[str, View]:
    tokens, n, width, _ = sizes
    writes = inputs.branch_output is not None
    prefer_huge_pages(gradients.d_streams, gradients.d_output)
    return {
        "d_x": view(gradients.d_streams, tokens, n, width),
        "d_last_post": _optional_float32(gradients.d_last_post if writes else None, tokens, n),
        "d_output": optional_view(gradients.d_output if writes else None, inputs.streams, tokens, width),
    }


def gated_write(inputs: GatedWriteInputs, new_streams: Tensor) -> None:
    tokens, n, width, _ = sizes = split_tokens(inputs.streams)
    prefer_huge_pages(new_streams)
    tensors = gated_parts.WriteTensors(**_written_views(inputs, sizes), new_x=view(new_streams, tokens, n, width))
    run_kernel(gated_parts.write, sizes, tensors)


def gated_write_backward(inputs: GatedWriteBackwardInputs, gradients: GatedWriteGradients) -> None:
    tokens, n, width, _ = sizes = split_tokens(inputs.grad)
    prefer_huge_pages(gradients.d_output)
    tensors = gated_parts.WriteBackwardTensors(
        grad=view(inputs.grad, tokens, n, width),
        last_post=view(inputs.last_post, tokens, n),
        branch_output=view(inputs.branch_output, tokens, width),
        d_last_post=view(gradients.d_last_post, tokens, n),
        d_output=view(gradients.d_output, tokens, width),
    )
    run_kernel(gated_parts.write_backward, sizes, tensors)


def gated_normalise(inputs: GatedNormInputs, outputs: GatedNormOutputs) -> None:
    tokens, n, width, _ = sizes = split_tokens(inputs.streams)
    prefer_huge_pages(outputs.new_streams, outputs.normalised)
    tensors = gated_parts.NormTensors(
        **_written_views(inputs, sizes),
        norm_weight=view(inputs.norm_weight, n, width),
        new_x=view(inputs.streams if inputs.branch_output is None else outputs.new_streams, tokens, n, width),
        z=view(outputs.normalised, tokens, n, width),
        inverse_rms=view(outputs.inverse_rms, tokens, n),
    )
    run_kernel(gated_parts.normalise, sizes, tensors, eps=float(inputs.norm_eps))


def gated_normalise_backward(inputs: GatedNormBackwardInputs, gradients: GatedNormGradients) -> None:
    tokens, n, width, parts = sizes = split_tokens(inputs.streams)
    tensors = gated_parts.NormBackwardTensors(
        grad=view(inputs.grad, tokens, n, width),
        d_z=view(inputs.d_normalised, tokens, n, width),
        **_written_views(inputs, sizes),
        norm_weight=view(inputs.norm_weight, n, width),
        inverse_rms=view(inputs.inverse_rms, tokens, n),
        d_input=optional_view(inputs.d_input, inputs.streams, tokens, width),
        logits=optional_view(inputs.logits, inputs.d_normalised, tokens, n, width),
        **_written_gradient_views(inputs, gradients, sizes),
    )
    by_part = {"d_z": aligned_zeros(parts, 1, n, width), "d_norm_weight": aligned_zeros(parts, n, width)}
    run_kernel(gated_parts.normalise_backward, sizes, tensors, by_part)
    by_part["d_norm_weight"].reshape(parts, -1).sum(0, out=gradients.d_norm_weight.numpy())


def gated_mix(inputs: GatedMixInputs, branch_input: Tensor) -> None:
    tokens, n, width, _ = sizes = split_tokens(inputs.normalised)
    prefer_huge_pages(branch_input)
    z, logits = view(inputs.normalised, tokens, n, width), view(inputs.logits, tokens, n, width)
    run_kernel(gated_parts.mix, sizes, (z, logits, view(branch_input, tokens, width)))


def gated_mix_backward(inputs: GatedMixBackwardInputs, gradients: GatedMixGradients) -> None:
    tokens, n, width, _ = sizes = split_tokens(inputs.streams)
    prefer_huge_pages(*gradients)
    z, d_z = (
        (inputs.streams, gradients.of_normalised) if inputs.norm_weight is None else (gradients.of_normalised, None)
    )
    tensors = gated_parts.MixBackwardTensors(
        **_written_views(inputs, sizes),
        norm_weight=_optional_float32(inputs.norm_weight, n, width),
        inverse_rms=_optional_float32(inputs.inverse_rms, tokens, n),
        logits=view(inputs.logits, tokens, n, width),
        d_input=view(inputs.d_input, tokens, width),
        z=view(z, tokens, n, width),
        d_logits=view(gradients.d_logits, tokens, n, width),
        d_z=optional_view(d_z, z, tokens, n, width),
    )
    run_kernel(gated_parts.mix_backward, sizes, tensors)


def _matrix(tensor: Tensor) -> View:
    return view(tensor, *tensor.shape)


def _activate(tensors: GatedActivation, n: int) -> None:
    post = _optional_float32(tensors.post, len(tensors.hidden), n)
    gated_parts.activate((_matrix(tensors.hidden), _matrix(tensors.activations), post), n)


def _activate_backward(tensors: GatedActivationBackward, n: int) -> None:
    d_post = _optional_float32(tensors.d_post, len(tensors.hidden), n)
    views = _matrix(tensors.hidden), _matrix(tensors.d_activations), d_post, _matrix(tensors.d_hidden)
    gated_parts.activate_backward(views, n)


def _empty_on_huge_pages(*shape: Any, **options: Any) -> Tensor:
    tensor = torch.empty(*shape, **options)
    prefer_huge_pages(tensor)
    return tensor


def _product_by_columns(result: Tensor, left: Tensor, right: Tensor) -> None:
    """Multiplies a few columns at a time. MKL is then up to a fifth faster, since the results stay in cache."""
    if left.dtype != torch.float32 or min(left.shape) <= _FEW_TOKENS:
        product_into(result, left, right)
        return
    columns = _COLUMNS_PER_THREAD * torch.get_num_threads()
    for part, factor in zip(result.split(columns, 1), right.split(columns, 1), strict=True):
        product_into(part, left, factor)


_CPU_KERNELS = GatedKernels(
    normalise=gated_normalise,
    activate=_activate,
    mix=gated_mix,
    mix_backward=gated_mix_backward,
    activate_backward=_activate_backward,
    normalise_backward=gated_normalise_backward,
    empty=_empty_on_huge_pages,
    wide_product=_product_by_columns,
)


def _fits_in_cache(down: Tensor) -> bool:
    return down.numel() <= _MAX_CACHED_WEIGHTS and is_thin(down.shape[0])


def gated_step(inputs: GatedStepInputs, outputs: GatedStepOutputs) -> None:
    sizes = split_tokens(inputs.streams)
    is_in_16_bits = inputs.down.dtype == inputs.product_dtype != torch.float32
    if _fits_in_cache(inputs.down):
        _thin_step(inputs, outputs, sizes)
    elif sizes.tokens <= (_FEW_FOR_16_BITS if is_in_16_bits else _FEW_TOKENS):
        _few_tokens_step(inputs, outputs, sizes)
    else:
        prefer_huge_pages(*outputs.kept)
        step_around_blas(_CPU_KERNELS, inputs, outputs)


def gated_step_backward(inputs: GatedStepBackwardInputs, gradients: GatedStepGradients) -> None:
    if _fits_in_cache(inputs.down):
        _thin_step_backward(inputs, gradients)
    else:
        prefer_huge_pages(gradients.d_joined, gradients.d_up)
        step_backward_around_blas(_CPU_KERNELS, inputs, gradients)


def _few_tokens_step(inputs: GatedStepInputs, outputs: GatedStepOutputs, sizes: TokenSplit) -> None:
    """Runs a step on a few tokens. The threads split the weights' rows, and all intermediate values are float32."""
    (tokens, n, width, _), (rank, size) = sizes, inputs.down.shape
    new = partial(inputs.streams.new_empty, dtype=torch.float32)
    z, logits, activations, inverse_rms = new(tokens, n, width), new(tokens, size), new(tokens, rank), new(tokens, n)
    hidden = z.new_zeros(tokens, joined_rows(rank, n))
    gated_normalise(
        GatedNormInputs(inputs.streams, inputs.last_post, inputs.branch_output, inputs.norm_weight, inputs.norm_eps),
        GatedNormOutputs(outputs.new_streams, z, inverse_rms),
    )
    flat = view(z, tokens, size)
    _project_by_rows(flat, inputs.down, hidden)
    if inputs.inject is not None:
        gated_parts.project(0, n, _edge_of(size), (flat, _matrix(inputs.inject), _matrix(hidden)), rank)
    _activate(GatedActivation(hidden, activations, None if inputs.inject is None else outputs.post), n)
    _project_by_rows(_matrix(activations), inputs.up, logits)
    gated_mix(GatedMixInputs(z, logits), outputs.branch_input)
    for kept, values in zip(outputs.kept, (inverse_rms, hidden, logits), strict=False):
        kept.copy_(values)


def _project_by_rows(values: View, weight: Tensor, result: Tensor) -> None:
    (rows, size), views = weight.shape, (values, _matrix(weight), _matrix(result))
    run_parts(gated_parts.project, rows, torch.get_num_threads(), edge=_edge_of(size), views=views, offset=0)


def _transposed(weight: Tensor) -> Tensor:
    result = weight.new_empty(weight.shape[::-1])
    gated_thin.transpose((_matrix(weight), _matrix(result)))
    return result


def _tile(sizes: TokenSplit) -> int:
    return min(sizes.tokens, _TILE_TOKENS, max(4, _TILE_ELEMENTS // (sizes.n * sizes.width)))


def _thin_step(inputs: GatedStepInputs, outputs: GatedStepOutputs, sizes: TokenSplit) -> None:
    (tokens, n, width, parts), (rank, size) = sizes, inputs.down.shape
    streams, kept, rows = inputs.streams, GatedKept(*outputs.kept), joined_rows(rank, n)
    up_transposed = _transposed(inputs.up) if tokens >= _TOKENS_TO_TRANSPOSE else None
    prefer_huge_pages(outputs.new_streams, outputs.branch_input)
    tensors = gated_thin.StepTensors(
        **_written_views(inputs, sizes),
        norm_weight=view(inputs.norm_weight, n, width),
        down=view(inputs.down, rank, size),
        inject=optional_view(inputs.inject, inputs.down, n, size),
        up=view(inputs.up, size, rank),
        up_transposed=optional_view(up_transposed, inputs.up, rank, size),
        new_x=view(streams if inputs.branch_output is None else outputs.new_streams, tokens, n, width),
        branch_input=view(outputs.branch_input, tokens, width),
        post=_optional_float32(None if inputs.inject is None else outputs.post, tokens, n),
        inverse_rms=_optional_float32(kept.inverse_rms, tokens, n),
        hidden=optional_view(kept.hidden, streams, tokens, rows),
    )
    scratch = aligned_zeros(parts, _tile(sizes), gated_thin.step_scratch(n, size, rank, rows))
    flat_edge = size if width % LANES else None
    run_kernel(gated_thin.step, sizes, tensors, {"scratch": scratch}, flat_edge=flat_edge, eps=float(inputs.norm_eps))


def _thin_step_backward(inputs: GatedStepBackwardInputs, gradients: GatedStepGradients) -> None:
    tokens, n, width, parts = sizes = split_tokens(inputs.streams)
    (rank, size), rows, up_transposed = inputs.down.shape, inputs.hidden.shape[1], _transposed(inputs.up)
    tensors = gated_thin.StepBackwardTensors(
        grad=view(inputs.grad, tokens, n, width),
        d_input=view(inputs.d_input, tokens, width),
        d_post=_optional_float32(inputs.d_post, tokens, n),
        **_written_views(inputs, sizes),
        norm_weight=view(inputs.norm_weight, n, width),
        down=view(inputs.down, rank, size),
        inject=optional_view(inputs.inject, inputs.down, n, size),
        up_transposed=view(up_transposed, rank, size),
        inverse_rms=view(inputs.inverse_rms, tokens, n),
        hidden=view(inputs.hidden, tokens, rows),
        **_written_gradient_views(inputs, gradients, sizes),
    )
    by_part = {
        "scratch": aligned_zeros(parts, _tile(sizes), gated_thin.step_backward_scratch(size, rank, rows)),
        "d_weights": aligned_zeros(parts, 1 + (rows + rank) * inputs.trains_projections, size),
    }
    run_kernel(gated_thin.step_backward, sizes, tensors, by_part, flat_edge=size if width % LANES else None)
    trained = inputs.trains_projections
    sums = (
        view(gradients.d_norm_weight, 1, size),
        optional_view(gradients.d_joined if trained else None, inputs.down, rows, size),
        optional_view(gradients.d_up if trained else None, inputs.down, size, rank),
    )
    gated_thin.sum_partials(sums, by_part["d_weights"], spare=by_part["scratch"].reshape(1, -1))
