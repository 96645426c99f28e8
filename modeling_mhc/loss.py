"""The next-token loss without the whole logits, which are the largest activation of a model with a large vocabulary."""

from typing import Any

import torch
from torch import Tensor, nn

from mhc_kernels.reference import without_autocast

from .precision import autocast_dtype

_IGNORED = -100
_CHUNKS = 8  # In bf16 each one rounds the weight's gradient once more.


class _SummedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are there, so that no product is made twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, needs_hidden: bool, needs_weight: bool
    ) -> Tensor:
        grad_hidden, grad_weight = [], torch.zeros_like(weight) if needs_weight else None
        total = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
        for rows, targets in zip(hidden.chunk(_CHUNKS), labels[:, None].chunk(_CHUNKS), strict=True):
            is_scored, targets = targets != _IGNORED, targets.masked_fill(targets == _IGNORED, 0)
            scores = torch.log_softmax(rows @ weight.T, -1, dtype=total.dtype)
            total -= scores.gather(1, targets).where(is_scored, 0).sum()
            if needs_hidden or needs_weight:
                scores.exp_().scatter_add_(1, targets, scores.new_full(targets.shape, -1))
                scores = scores.to(weight.dtype)
                if needs_hidden:
                    grad_hidden.append((scores @ weight) * is_scored)
                if grad_weight is not None:
                    grad_weight.addmm_(scores.T, rows * is_scored)
            del scores
        ctx.save_for_backward(torch.cat(grad_hidden) if needs_hidden else None, grad_weight)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Not in place: a pipeline comes here once for the input and once for the weight.
        return *(None if saved is None else saved * grad for saved in ctx.saved_tensors), None, None, None


def loss_without_logits(
    head: nn.Module,
    hidden_states: Tensor,
    labels: Tensor | None,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Tensor | float | None = None,
    **_: object,
) -> Tensor:
    """Transformers' causal loss of `head(hidden_states)`, with its arguments."""
    if type(head) is not nn.Linear or head.bias is not None or head.weight.is_meta != hidden_states.is_meta:
        raise ValueError("skip_logits needs a plain lm_head, with no bias, adapter, quantisation or offloading.")
    if (dtype := autocast_dtype(hidden_states) or head.weight.dtype) == torch.float16:
        raise ValueError("skip_logits takes its gradients before any loss scaling, so it cannot be used in float16.")
    if shift_labels is None:
        if labels is None:
            raise ValueError("skip_logits needs labels, since the loss is all that it returns.")
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=_IGNORED)
    device = head.weight.device
    targets, rows = shift_labels.flatten().to(device), hidden_states.flatten(0, -2).to(device, dtype)
    needs = [torch.is_grad_enabled() and each.requires_grad for each in (rows, head.weight)]
    with without_autocast(device):
        total: Tensor = _SummedCrossEntropy.apply(rows, head.weight.to(dtype), targets, *needs)
    count = (targets != _IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(device) if isinstance(count, Tensor) else count)
