"""The loss of the multi-token prediction (MTP) blocks."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..balancing import sum_of_terms, token_mask
from ..layers.attention_inputs import attention_inputs
from ..loss import IGNORED, summed_loss
from ..outputs import MtpInputs

_PACKED_ATTENTION_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def summed_mtp_loss(
    blocks: Iterable[Any],
    head: nn.Module,
    given: MtpInputs,
    targets: Tensor,
    backend: str,
    input_ids: Tensor | None = None,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    balance_scale: float = 1.0,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns the loss, summed over the tokens and averaged over the blocks, and the blocks' balance term.

    `targets` are the model's own, `[batch, seq]`: each position's next token. The other arguments are the model's.
    """
    embeddings, ids = given.embeddings, input_ids
    is_token = token_mask(attention_mask, embeddings.shape[1])  # The blocks have not seen any cached tokens.
    continues = _continues(embeddings, is_token, position_ids)
    targets = targets.to(continues.device).where(continues, IGNORED)
    packing = {key: kwargs[key] for key in _PACKED_ATTENTION_KEYS if key in kwargs}

    losses, balance_terms, source = [], [], None
    for block in blocks:
        # A document's last position keeps its own token, so that the next document or padding cannot leak in.
        embeddings = embeddings.roll(-1, 1).where(continues[..., None], embeddings)
        if ids is not None:
            ids = ids.to(continues.device)
            ids = ids.roll(-1, 1).where(continues, ids)
        targets = targets.roll(-1, 1).where(continues, IGNORED)
        for_attention = attention_inputs(
            block.self_attn.config,
            lambda *_: given.position_embeddings,
            embeddings,
            attention_mask if is_token is None else is_token,
            position_ids,
        )
        loss, balance_term, *source = block(
            (embeddings, *(source or block.source(given.state, given.hidden))),
            input_ids=ids,
            score=partial(_loss_with, head, targets, backend),
            is_token=is_token,
            balance_scale=balance_scale,
            **for_attention,
            **packing,
        )
        losses.append(loss.to(continues.device))
        balance_terms.append(balance_term)
    return torch.stack(losses).mean(), sum_of_terms(balance_terms)


def _loss_with(
    shared_head: nn.Module, targets: Tensor, backend: str, own_head: nn.Module | None, hidden: Tensor
) -> Tensor:
    return summed_loss(shared_head if own_head is None else own_head, hidden, targets, backend)


def _continues(embeddings: Tensor, is_token: Tensor | None, position_ids: Tensor | None) -> Tensor:
    """Returns `[batch, seq]`: whether a token and the next one belong to one text."""
    linked = embeddings.new_ones(len(embeddings), embeddings.shape[1] - 1, dtype=torch.bool)
    if is_token is not None:
        linked = linked & (is_token[:, :-1] & is_token[:, 1:]).to(linked.device)
    if position_ids is not None:
        linked = linked & (position_ids.diff() == 1).to(linked.device)
    return nn.functional.pad(linked, (0, 1))
