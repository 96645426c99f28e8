"""DeepSeek-V3's expert balancing (arXiv 2412.19437), as a gradient.

Transformers routes by a bias for each expert, but never updates it. Here that bias is a parameter, and each router
computes one *balance term*:

    term = sequence_loss_weight * (the sequence-wise balance loss) + sum(bias * 1e-4 * (load / mean load - 1))

The term is attached to the router's output, so every backward pass through the router adds the term's gradient. An
Adam-like optimizer then lowers a busy expert's bias by about the learning rate. No loss changes its value.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mhc_kernels.reference import widen

from .transforms import is_transformed

ROUTING_BIAS = "e_score_correction_bias"
BIAS_GRADIENT_SCALE = 1e-4  # This is too small to affect gradient clipping, but far above Adam's epsilon.


class Balancing:
    """What one call of a router needs in order to balance its experts. The router leaves its `term` here.

    Args:
        is_token: `[batch, seq]`, with 0 for padding. None means that there is no padding.
        scale: The factor on the term's gradient.
    """

    def __init__(self, is_token: Tensor | None = None, scale: float = 1.0) -> None:
        self.is_token, self.scale = is_token, scale
        self.term: Tensor | None = None


class _AttachGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, term: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        ctx.scale = scale
        return tensor.clone(), term.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_term: Tensor) -> tuple[Tensor, Tensor, None]:
        # The incoming gradient is 0 if the loss does not include the term.
        grad_term = grad_term.masked_fill(grad_term == 0, ctx.scale)
        # Under `create_graph`, a second derivative runs this again, and must not add the term's gradient twice.
        if torch.is_grad_enabled():
            ctx.scale = 0.0
        return grad, grad_term, None


def attach_gradient(tensor: Tensor, term: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Returns copies of `tensor` and of the scalar `term`.

    A backward pass through the first also adds the gradient of `scale * term`, unless the loss holds the second.
    `torch.func` differentiates a function just as it is, so there nothing is attached.
    """
    if is_transformed(tensor, term):
        return tensor, term
    attached: tuple[Tensor, Tensor] = _AttachGradient.apply(tensor, term, scale)
    return attached


def scaled_with(loss: Tensor, term: Tensor, weight: Tensor | float) -> Tensor:
    """Returns the value of `loss`, whose backward pass now treats `weight * term` as a part of it.

    So the term follows whatever the loss is multiplied by later, in gradient accumulation or fp16's loss scaling.
    """
    term = term.to(loss.device)
    # The 1e-12 matters: at exactly 0 the routers would treat the term as absent from the loss, and add it in full.
    return loss + ((weight + 1e-12) * (term - term.detach())).to(loss.dtype)


def sum_of_terms(terms: list[Tensor | None]) -> Tensor | None:
    """Adds up the terms that are not None, on the first one's device."""
    present = [term for term in terms if term is not None]
    return torch.stack([term.to(present[0].device) for term in present]).sum() if present else None


def token_mask(attention_mask: Any, length: int) -> Tensor | None:
    """Returns the last `length` columns of a `[batch, seq]` attention mask. No other form of mask marks padding."""
    return (
        attention_mask[:, -length:].ne(0) if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2 else None
    )


def bias_gradient(chosen: Tensor, is_token: Tensor, experts: int) -> Tensor:
    """Returns `1e-4 * (load / mean load - 1)` for each expert. `chosen` is `[batch * seq, top_k]`."""
    load = _count_by_sequence(chosen, is_token, experts).sum(0)
    total = load.sum()
    # The difference is taken in integers, so that an even load gives exactly 0.
    return BIAS_GRADIENT_SCALE * (experts * load - total).float() / total.clamp(min=1)


def sequence_loss(logits: Tensor, top_k: int, is_token: Tensor) -> Tensor:
    """Returns the paper's sum_i f_i P_i, averaged over the sequences. `logits` are `[batch * seq, experts]`."""
    return _load_times_probability(logits, nn.functional.logsigmoid(widen(logits)).softmax(-1), top_k, is_token)


def switch_loss(logits: Tensor, top_k: int, is_token: Tensor) -> Tensor:
    """Returns the balance loss of Mixtral and Qwen3-MoE for one layer, averaged over the sequences.

    It has the scale of Transformers' `aux_loss`, which is `top_k` at an even load.
    """
    return top_k * _load_times_probability(logits, widen(logits).softmax(-1), top_k, is_token)


def _load_times_probability(logits: Tensor, probabilities: Tensor, top_k: int, is_token: Tensor) -> Tensor:
    experts = logits.shape[-1]
    chosen = logits.detach().topk(top_k).indices  # The paper's eq. 18 leaves out the bias.
    counts = _count_by_sequence(chosen, is_token, experts)
    relative_loads = experts * counts / counts.sum(-1, keepdim=True).clamp(min=1)
    probabilities = probabilities.view(*is_token.shape, experts)
    mean_probabilities = (probabilities * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True).clamp(min=1)
    # Weight each sequence as the next-token loss does, so that padded micro-batches add up to the whole batch.
    targets = (is_token.sum(1) - 1).clamp(min=0)
    return torch.sum(torch.sum(relative_loads * mean_probabilities, -1) * targets) / targets.sum().clamp(min=1)


def _count_by_sequence(chosen: Tensor, is_token: Tensor, experts: int) -> Tensor:
    """Returns `[batch, experts]`. `bincount` would wait for the GPU."""
    weights = is_token.long().repeat_interleave(chosen.shape[-1], dim=1)
    return weights.new_zeros(len(weights), experts).scatter_add(1, chosen.reshape(weights.shape), weights)
