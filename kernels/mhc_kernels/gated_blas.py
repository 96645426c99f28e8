"""A step and its backward pass, as a backend's kernels with the BLAS's matrix products between them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .gated_arguments import (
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
    before_projections,
    joined_rows,
)


def product_into(result: Tensor, left: Tensor, right: Tensor) -> None:
    """Computes result = left @ right, where the result may have another dtype."""
    if result.dtype == left.dtype:
        torch.mm(left, right, out=result)
    else:
        result.copy_(torch.mm(left, right, out=left.new_empty(result.shape)))


class GatedKernels(NamedTuple):
    """A backend's kernels for the parts of a step. Those for the activation also take n."""

    normalise: Callable[[GatedNormInputs, GatedNormOutputs], None]
    activate: Callable[[GatedActivation, int], None]
    mix: Callable[[GatedMixInputs, Tensor], None]
    mix_backward: Callable[[GatedMixBackwardInputs, GatedMixGradients], None]
    activate_backward: Callable[[GatedActivationBackward, int], None]
    normalise_backward: Callable[[GatedNormBackwardInputs, GatedNormGradients], None]
    empty: Callable[..., Tensor] = torch.empty
    # This is the matmul for results that have nC columns.
    wide_product: Callable[[Tensor, Tensor, Tensor], None] = product_into


def step_around_blas(kernels: GatedKernels, inputs: GatedStepInputs, outputs: GatedStepOutputs) -> None:
    streams, dtype, rank = inputs.streams, inputs.product_dtype, inputs.down.shape[0]
    n, size = streams.shape[-2], inputs.down.shape[1]
    tokens = streams.numel() // size
    new = partial(kernels.empty, dtype=dtype, device=streams.device)
    inverse_rms, hidden, logits = GatedKept(*outputs.kept)
    if inverse_rms is None or hidden is None:
        inverse_rms, hidden = new(tokens, n, dtype=torch.float32), new(tokens, joined_rows(rank, n))
    logits = new(tokens, size) if logits is None else logits
    z, activations = new(streams.shape), new(tokens, rank)

    kernels.normalise(
        GatedNormInputs(streams, inputs.last_post, inputs.branch_output, inputs.norm_weight, inputs.norm_eps),
        GatedNormOutputs(outputs.new_streams, z, inverse_rms),
    )
    blocks = _row_blocks(kernels, inputs, n, tokens, dtype)
    if inputs.has_backward and len(blocks[0][1]) < hidden.shape[1]:
        hidden.zero_()  # An operator's result must not contain uninitialised memory.
    for rows, weight in blocks:
        torch.mm(z.view(tokens, size), weight.T, out=hidden[:, rows])
    kernels.activate(GatedActivation(hidden, activations, None if inputs.inject is None else outputs.post), n)
    kernels.wide_product(logits, activations, inputs.up.to(dtype).T)
    kernels.mix(GatedMixInputs(z, logits), outputs.branch_input)


def step_backward_around_blas(
    kernels: GatedKernels, inputs: GatedStepBackwardInputs, gradients: GatedStepGradients
) -> None:
    streams, hidden, logits = inputs.streams, inputs.hidden, inputs.logits
    (rank, size), n, tokens, dtype = inputs.down.shape, streams.shape[-2], len(hidden), hidden.dtype
    of_norm: dict[str, Any] = before_projections(inputs) | {"inverse_rms": inputs.inverse_rms}

    def new_rows() -> Tensor:
        return kernels.empty(tokens, size, dtype=dtype, device=streams.device)

    up, activations = inputs.up.to(dtype), hidden.new_empty(tokens, rank)
    if logits is None or inputs.trains_projections:
        kernels.activate(GatedActivation(hidden, activations, post=None), n)
    if logits is None:
        kernels.wide_product(logits := new_rows(), activations, up.T)
    # One buffer holds z, then its gradient, and then the streams' gradient if that has the same dtype.
    z = gradients.d_streams.view(tokens, size) if streams.dtype == dtype else new_rows()
    d_logits, d_hidden = new_rows(), torch.empty_like(hidden)
    kernels.mix_backward(
        GatedMixBackwardInputs(logits=logits, d_input=inputs.d_input, **of_norm),
        GatedMixGradients(d_logits, of_normalised=z),
    )
    d_activations = torch.mm(d_logits, up, out=torch.empty_like(activations))
    kernels.activate_backward(GatedActivationBackward(hidden, d_activations, inputs.d_post, d_hidden), n)
    if inputs.trains_projections:
        product_into(gradients.d_up, d_logits.T, activations)
        kernels.wide_product(gradients.d_joined, d_hidden.T, z)

    d_normalised = z
    (rows, weight), *others = _row_blocks(kernels, inputs, n, tokens, dtype)
    kernels.wide_product(d_normalised, d_hidden[:, rows], weight)
    for rows, weight in others:
        d_normalised.addmm_(d_hidden[:, rows], weight)
    kernels.normalise_backward(
        GatedNormBackwardInputs(
            grad=inputs.grad, d_normalised=d_normalised, d_input=inputs.d_input, logits=logits, **of_norm
        ),
        GatedNormGradients(gradients.d_streams, gradients.d_last_post, gradients.d_output, gradients.d_norm_weight),
    )


def _row_blocks(
    kernels: GatedKernels, inputs: GatedStepInputs | GatedStepBackwardInputs, n: int, tokens: int, dtype: torch.dtype
) -> list[tuple[slice, Tensor]]:
    """Returns `down` and `inject` in the products' dtype, each with its columns of `hidden`.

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
