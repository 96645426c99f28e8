"""Saves tensors by name for the fused backward passes, and limits those to first derivatives in reverse mode."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

Saved = dict[str, Any]
Gradients = tuple[Tensor | None, ...]


def is_under_torch_func() -> bool:
    """Returns whether a transform of `torch.func`, such as `vmap` or `grad`, is active."""
    return bool(torch._C._are_functorch_transforms_active())


def save_named(ctx: Any, **tensors: Tensor | None) -> None:
    """Saves tensors for the backward pass, where `first_order` gives them back by name."""
    ctx.save_for_backward(*tensors.values())
    ctx.saved_names = tuple(tensors)


class _NoSecondDerivative(torch.autograd.Function):
    """Runs a backward pass whose graph is being recorded, and refuses to be differentiated."""

    @staticmethod
    def forward(ctx: Any, backward: Callable[[], Gradients], *sources: Tensor | None) -> Gradients:
        return backward()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        raise RuntimeError(
            "mHC's fused kernels have no second derivatives. Use the 'reference' backend: call "
            "model.set_hc_backend('reference'), pass backend='reference', or set MHC_BACKEND=reference."
        )


def first_order(backward: Callable[..., Gradients]) -> Callable[..., Gradients]:
    """Hands a backward pass its saved tensors, and makes a derivative of its results an error.

    The error's node depends on all that the results do. That of torch's `once_differentiable` depends on nothing, so
    `autograd.grad` passes it by and silently leaves terms out.
    """

    def with_saved(ctx: Any, *grads: Tensor) -> Gradients:
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        if not torch.is_grad_enabled():
            return backward(ctx, saved, *grads)
        run = partial(backward, ctx, saved, *grads)
        return cast(Gradients, _NoSecondDerivative.apply(run, *grads, *saved.values()))

    return with_saved
