"""The next-token loss without the whole logits, which are the largest activation of a model with a large vocabulary."""

from typing import Any

import torch
from torch import Tensor, nn

from mhc_kernels.cross_entropy import loss_and_gradient
from mhc_kernels.reference import widen, without_autocast

from .layers.fusion import is_hooked
from .precision import autocast_dtype
from .transforms import is_transformed

IGNORED = -100
_CHUNKS = 8  # Each extra chunk rounds the weight's gradient once more in bf16.


class _SummedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are there, so that no product is made twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        stored_weight: Tensor,
        labels: Tensor,
        backend: str,
        needs_hidden: bool,
        needs_weight: bool,
    ) -> Tensor:
        weight = stored_weight.to(hidden.dtype)
        grad_hidden, grad_weight = [], torch.zeros_like(weight) if needs_weight else None
        total = hidden.new_zeros((), dtype=torch.promote_types(hidden.dtype, torch.float32))
        for rows, targets in zip(hidden.chunk(_CHUNKS), labels.chunk(_CHUNKS), strict=True):
            loss, d_logits = loss_and_gradient(rows @ weight.T, targets, backend)
            total += loss
            if needs_hidden:
                grad_hidden.append(d_logits @ weight)
            if grad_weight is not None:
                grad_weight.addmm_(d_logits.T, rows)
            del d_logits
        ctx.save_for_backward(
            hidden, stored_weight, labels, torch.cat(grad_hidden) if needs_hidden else None, grad_weight
        )
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, *gradients = ctx.saved_tensors
        # Under `create_graph`, recompute the gradients: the saved ones are constants to a second derivative.
        if torch.is_grad_enabled():
            inputs = [each if each.requires_grad else each.detach().requires_grad_() for each in (hidden, weight)]
            # Without these views, a tied weight would also get the gradient that flows through `hidden`.
            hidden, weight = (each.view_as(each) for each in inputs)
            total = _summed_at_once(hidden, weight, labels)
            gradients = list(torch.autograd.grad(total, (hidden, weight), create_graph=True))
        # Do not scale in place: pipeline parallelism runs this once for the input and once for the weight.
        return *(None if each is None else each * grad for each in gradients), None, None, None, None


def _summed_at_once(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(widen(hidden @ weight.to(hidden.dtype).T), labels, reduction="sum")


def next_labels(labels: Tensor) -> Tensor:
    return nn.functional.pad(labels[..., 1:], (0, 1), value=IGNORED)


def targets_of(labels: Tensor | None, shift_labels: Tensor | None) -> Tensor | None:
    """Returns the token that each position is to predict, from Transformers' two ways of giving it."""
    return shift_labels if shift_labels is not None or labels is None else next_labels(labels)


def per_target(total: Tensor, targets: Tensor, num_items_in_batch: Tensor | float | None) -> Tensor:
    """Divides by the number of targets: those of the whole accumulated batch, if that is given. With none it is 0."""
    count = (targets != IGNORED).sum() if num_items_in_batch is None else num_items_in_batch
    if isinstance(count, Tensor):
        return total / count.masked_fill(count == 0, 1).to(total.device)
    return total / (count or 1)


def _why_logits_are_needed(head: Any, hidden_states: Tensor) -> str | None:
    if type(head) is not nn.Linear or head.bias is not None or head.weight.is_meta != hidden_states.is_meta:
        return "needs a plain lm_head, with no bias, adapter, quantisation or offloading"
    if (autocast_dtype(hidden_states) or head.weight.dtype) == torch.float16:
        return "computes its gradients before loss scaling, so it cannot be used in float16"
    return None


def _summed_in_chunks(head: Any, hidden_states: Tensor, targets: Tensor, backend: str) -> Tensor:
    device, dtype = head.weight.device, autocast_dtype(hidden_states) or head.weight.dtype
    rows = hidden_states.flatten(0, -2).to(device, dtype)
    inputs = rows, head.weight, targets.flatten().to(device, torch.int64)
    needs = [torch.is_grad_enabled() and each.requires_grad for each in (rows, head.weight)]
    with without_autocast(device):
        if is_transformed(*inputs):
            return _summed_at_once(*inputs)
        total: Tensor = _SummedCrossEntropy.apply(*inputs, backend, *needs)
    return total


def summed_loss(head: nn.Module, hidden_states: Tensor, targets: Tensor, backend: str) -> Tensor:
    """Returns the summed loss for any head. It makes the logits only if it must, as when a hook gathers the weight."""
    if not (is_hooked(head) or _why_logits_are_needed(head, hidden_states)):
        return _summed_in_chunks(head, hidden_states, targets, backend)
    logits = widen(head(hidden_states)).flatten(0, -2)
    return nn.functional.cross_entropy(logits, targets.flatten().to(logits.device), reduction="sum")


def loss_without_logits(
    head: nn.Module,
    hidden_states: Tensor,
    labels: Tensor | None,
    backend: str,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Tensor | float | None = None,
    **_: object,
) -> Tensor:
    """Returns Transformers' causal loss of `head(hidden_states)`, with its arguments."""
    if reason := _why_logits_are_needed(head, hidden_states):
        raise ValueError(f"skip_logits {reason}.")
    targets = targets_of(labels, shift_labels)
    if targets is None:
        raise ValueError("skip_logits needs labels, since the loss is all that it returns.")
    return per_target(_summed_in_chunks(head, hidden_states, targets, backend), targets, num_items_in_batch)
