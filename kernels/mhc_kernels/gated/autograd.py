"""The differentiable launches of the gated residual, on a fused backend.

Left to itself, autograd would add up two stream-sized gradients, one from the read and one from the write. So a read
gives the streams back, the write hands its gradient to those untouched, and the read's backward pass writes the sum.
"""

from typing import Any, cast

import torch
from torch import Tensor

from ..derivatives import Gradients, Saved, first_order, save_named
from ..gated_arguments import (
    GatedKept,
    GatedMixBackwardInputs,
    GatedMixInputs,
    GatedNormBackwardInputs,
    GatedNormGradients,
    GatedNormInputs,
    GatedStepBackwardInputs,
    GatedStepGradients,
    GatedStepInputs,
    GatedWriteBackwardInputs,
    GatedWriteInputs,
    before_projections,
)
from . import ops


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def _norm_input_gradients(gradients: GatedStepGradients | GatedNormGradients, saved: Saved) -> Gradients:
    """Returns the gradients of `before_projections`, in their order."""
    of_write = (None, None) if saved["branch_output"] is None else (gradients.d_last_post, gradients.d_output)
    return gradients.d_streams, *of_write, gradients.d_norm_weight


class _GatedStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, *fields: Any) -> tuple[Tensor, Tensor, Tensor]:
        inputs = GatedStepInputs(*fields)  # Autograd does not look for tensors within a tuple.
        outputs = ops.gated_step.suited_to(inputs.streams)(backend, inputs)
        kept = GatedKept(*outputs.kept)
        save_named(
            ctx,
            **before_projections(inputs),
            down=inputs.down,
            up=inputs.up,
            inject=inputs.inject,
            inverse_rms=kept.inverse_rms,
            hidden=kept.hidden,
            logits=kept.logits,
        )
        ctx.backend = backend
        ctx.trains = any(each is not None and each.requires_grad for each in (inputs.down, inputs.up, inputs.inject))
        streams = inputs.streams.view_as(inputs.streams) if inputs.branch_output is None else outputs.new_streams
        return outputs.branch_input, streams, outputs.post

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Saved, d_input: Tensor, grad: Tensor, d_post: Tensor) -> Gradients:
        rank, n, is_head = saved["down"].shape[0], grad.shape[-2], saved["inject"] is None
        inputs = GatedStepBackwardInputs(
            grad=grad, d_input=d_input, d_post=None if is_head else d_post, trains_projections=ctx.trains, **saved
        )
        gradients = ops.gated_step_backward.suited_to(grad)(ctx.backend, inputs)
        of_projections: Gradients = None, None, None
        if ctx.trains:
            d_joined = gradients.d_joined
            of_projections = d_joined[:rank], gradients.d_up, None if is_head else d_joined[rank : rank + n]
        return None, *_norm_input_gradients(gradients, saved), *of_projections, None, None, None


class _GatedNormalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, *fields: Any) -> tuple[Tensor, Tensor]:
        inputs = GatedNormInputs(*fields)
        outputs = ops.gated_normalise.suited_to(inputs.streams)(backend, inputs)
        save_named(ctx, **before_projections(inputs), inverse_rms=outputs.inverse_rms)
        ctx.backend = backend
        streams = inputs.streams.view_as(inputs.streams) if inputs.branch_output is None else outputs.new_streams
        return outputs.normalised, streams

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Saved, d_normalised: Tensor, grad: Tensor) -> Gradients:
        inputs = GatedNormBackwardInputs(grad=grad, d_normalised=d_normalised, **saved)
        gradients = ops.gated_normalise_backward.suited_to(grad)(ctx.backend, inputs)
        return None, *_norm_input_gradients(gradients, saved), None


class _GatedMix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, normalised: Tensor, logits: Tensor) -> Tensor:
        save_named(ctx, streams=normalised, logits=logits)
        ctx.backend = backend
        return ops.gated_mix.suited_to(normalised)(backend, GatedMixInputs(normalised, logits))

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Saved, d_input: Tensor) -> Gradients:
        inputs = GatedMixBackwardInputs(d_input=d_input, **saved)
        gradients = ops.gated_mix_backward.suited_to(d_input)(ctx.backend, inputs)
        return None, gradients.of_normalised, gradients.d_logits


class _GatedWrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, streams: Tensor, post: Tensor, branch_output: Tensor) -> Tensor:
        save_named(ctx, last_post=post, branch_output=branch_output)
        ctx.backend = backend
        return ops.gated_write.suited_to(branch_output)(backend, GatedWriteInputs(streams, post, branch_output))

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
        grad = grad.contiguous()
        inputs = GatedWriteBackwardInputs(grad=grad, **saved)
        gradients = ops.gated_write_backward.suited_to(grad)(ctx.backend, inputs)
        return None, grad, gradients.d_last_post, gradients.d_output


# When decoding, autograd's overhead exceeds the kernels' time, so the functions below bypass it when they can.
def fused_gated_step(backend: str, inputs: GatedStepInputs) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the branch's input, the streams that it was read from, and post, which is empty for a head."""
    if inputs.has_backward:
        return cast(tuple[Tensor, Tensor, Tensor], _GatedStep.apply(backend, *inputs))
    outputs = ops.gated_step.suited_to(inputs.streams)(backend, inputs)
    return outputs.branch_input, inputs.streams if inputs.branch_output is None else outputs.new_streams, outputs.post


def fused_gated_norm(backend: str, inputs: GatedNormInputs) -> tuple[Tensor, Tensor]:
    """Returns z `[..., n, C]`, and the streams that it is the norm of."""
    if torch.is_grad_enabled():
        return cast(tuple[Tensor, Tensor], _GatedNormalise.apply(backend, *inputs))
    outputs = ops.gated_normalise.suited_to(inputs.streams)(backend, inputs)
    return outputs.normalised, inputs.streams if inputs.branch_output is None else outputs.new_streams


def fused_gated_mix(backend: str, inputs: GatedMixInputs) -> Tensor:
    if torch.is_grad_enabled():
        return cast(Tensor, _GatedMix.apply(backend, *inputs))
    return ops.gated_mix.suited_to(inputs.normalised)(backend, inputs)


def fused_gated_write(backend: str, inputs: GatedWriteInputs) -> Tensor:
    if torch.is_grad_enabled():
        return cast(Tensor, _GatedWrite.apply(backend, *inputs))
    return ops.gated_write.suited_to(inputs.branch_output)(backend, inputs)
