"""A step and its backward pass, as a backend's kernels with the BLAS's matrix products between them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .arguments import (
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
    joined_rows,
)


class GatedKernels(NamedTuple):
    """A backend's fills for the parts of a step. The activation's also take n."""

    normalise: Callable[[GatedNormInputs, GatedNormOutputs], None]
    activate: Callable[[GatedActivation, int], None]
    mix: Callable[[GatedMixInputs, Tensor], None]
    mix_backward: Callable[[GatedMixBackwardInputs, GatedMixGradients], None]
    activate_backward: Callable[[GatedActivationBackward, int], None]
    normalise_backward: Callable[[GatedNormBackwardInputs, GatedNormGradients], None]
    empty: Callable[..., Tensor] = torch.empty


def step_around_blas(kernels: GatedKernels, inputs: GatedStepInputs, outputs: GatedStepOutputs) -> None:
    streams, dtype, rank = inputs.streams, inputs.product_dtype, inputs.down.shape[0]
    n, size = streams.shape[-2], inputs.down.shape[1]
    tokens = streams.numel() // size

    def kept_or_new(kept: Tensor) -> Tensor:
        return kept if len(kept) else kernels.empty(tokens, kept.shape[1], dtype=kept.dtype, device=kept.device)

    z, hidden = kernels.empty(streams.shape, dtype=dtype, device=streams.device), kept_or_new(outputs.hidden)
    kernels.normalise(
        GatedNormInputs(streams, inputs.last_post, inputs.branch_output, inputs.norm_weight, inputs.norm_eps),
        GatedNormOutputs(outputs.new_streams, z, kept_or_new(outputs.inverse_rms)),
    )
    blocks = _row_blocks(kernels, inputs, n, tokens, dtype)
    if inputs.has_backward and len(blocks[0][1]) < hidden.shape[1]:
        hidden.zero_()  # An operator's result must not depend on what the memory held.
    for rows, weight in blocks:
        torch.mm(z.view(tokens, size), weight.T, out=hidden[:, rows])
    activations, logits = hidden.new_empty(tokens, rank), kept_or_new(outputs.logits)
    kernels.activate(GatedActivation(hidden, activations, None if inputs.inject is None else outputs.post), n)
    torch.mm(activations, inputs.up.to(dtype).T, out=logits)
    kernels.mix(GatedMixInputs(z, logits), outputs.branch_input)


def step_backward_around_blas(
    kernels: GatedKernels, inputs: GatedStepBackwardInputs, gradients: GatedStepGradients
) -> None:
    streams, hidden, logits = inputs.streams, inputs.hidden, inputs.logits
    (rank, size), n, tokens, dtype = inputs.down.shape, streams.shape[-2], len(hidden), hidden.dtype
    written = {"streams": streams, "last_post": inputs.last_post, "branch_output": inputs.branch_output}
    of_norm = {"norm_weight": inputs.norm_weight, "inverse_rms": inputs.inverse_rms}

    def new_rows() -> Tensor:
        return kernels.empty(tokens, size, dtype=dtype, device=streams.device)

    up, activations = inputs.up.to(dtype), hidden.new_empty(tokens, rank)
    if logits is None or inputs.trains_projections:
        kernels.activate(GatedActivation(hidden, activations, post=None), n)
    if logits is None:
        logits = torch.mm(activations, up.T, out=new_rows())
    d_logits, z, d_hidden = new_rows(), new_rows(), torch.empty_like(hidden)
    kernels.mix_backward(
        GatedMixBackwardInputs(logits=logits, d_input=inputs.d_input, **written, **of_norm),
        GatedMixGradients(d_logits, of_normalised=z),
    )
    d_activations = torch.mm(d_logits, up, out=torch.empty_like(activations))
    kernels.activate_backward(GatedActivationBackward(hidden, d_activations, inputs.d_post, d_hidden), n)
    if inputs.trains_projections:
        _product_into(gradients.d_up, d_logits.T, activations)
        _product_into(gradients.d_joined, d_hidden.T, z)

    d_normalised = z  # Its memory is free again.
    for index, (rows, weight) in enumerate(_row_blocks(kernels, inputs, n, tokens, dtype)):
        d_normalised.addmm_(d_hidden[:, rows], weight, beta=min(index, 1))
    kernels.normalise_backward(
        GatedNormBackwardInputs(
            grad=inputs.grad, d_normalised=d_normalised, d_input=inputs.d_input, logits=logits, **written, **of_norm
        ),
        GatedNormGradients(gradients.d_streams, gradients.d_last_post, gradients.d_output, gradients.d_norm_weight),
    )


def _row_blocks(
    kernels: GatedKernels, inputs: GatedStepInputs | GatedStepBackwardInputs, n: int, tokens: int, dtype: torch.dtype
) -> list[tuple[slice, Tensor]]:
    """Gives `down` and `inject` in the products' dtype, each with its columns of `hidden`.

    They are joined into one if they must be cast anyway, or if a copy of them is less than a second pass over z.
    """
    down, inject, (rank, size) = inputs.down, inputs.inject, inputs.down.shape
    if inject is None:
        return [(slice(rank), down.to(dtype))]
    if down.dtype == dtype and tokens < 2 * rank:
        return [(slice(rank), down), (slice(rank, rank + n), inject)]
    joined = kernels.empty(joined_rows(rank, n), size, dtype=dtype, device=down.device)
    joined[:rank], joined[rank : rank + n], joined[rank + n :] = down, inject, 0
    return [(slice(None), joined)]


def _product_into(result: Tensor, left: Tensor, right: Tensor) -> None:
    if result.dtype == left.dtype:
        torch.mm(left, right, out=result)
    else:
        result.copy_(torch.mm(left, right, out=torch.empty_like(result, dtype=left.dtype)))
