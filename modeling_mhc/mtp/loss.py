"""The blocks' loss, and how it joins the model's."""

from collections.abc import Callable, Iterable
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_causal_mask
from transformers.utils.generic import can_return_tuple

from ..connections.protocol import State
from ..hf_compat import CACHE
from ..loss import IGNORED, next_labels, summed_loss

_FOR_PACKED_ATTENTION = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Handover:
    """What a pass of the decoder leaves for the blocks. It goes in as an argument, which wrappers pass on as it is."""

    input_ids: Tensor | None
    embeddings: Tensor
    attention_mask: Any = None  # This and the positions are as the caller gave them.
    position_ids: Tensor | None
    position_embeddings: tuple[Tensor, Tensor]
    state: State
    hidden: Tensor
    loss: Tensor  # The blocks', for each of this pass's labels, if it was taken.

    def keep(self, **fields: Any) -> None:
        vars(self).update(fields)


def blocks_loss(blocks: Iterable[Any], head: nn.Module, given: Handover, targets: Tensor, **kwargs: Any) -> Tensor:
    """The sum over the tokens, and the mean over the blocks. `targets` are the model's own, for each position."""
    embeddings, ids, mask, losses = given.embeddings, given.input_ids, given.attention_mask, []
    if isinstance(mask, Tensor) and mask.ndim == 2:
        mask = mask[:, -embeddings.shape[1] :]  # Without any cached tokens, which the blocks have not seen.
    goes_on = _goes_on(embeddings, mask, given.position_ids)
    targets, state, hidden = targets.to(goes_on.device).where(goes_on, IGNORED), given.state, given.hidden
    source = None
    for block in blocks:
        # Where a text ends, a position keeps its own token, so that no other text's or padding's comes in.
        embeddings = embeddings.roll(-1, 1).where(goes_on[..., None], embeddings)
        ids = None if ids is None else ids.to(goes_on.device).roll(-1, 1).where(goes_on, ids.to(goes_on.device))
        targets = targets.roll(-1, 1).where(goes_on, IGNORED)
        loss, *source = block(
            (embeddings, *(source or block.source(state, hidden))),
            input_ids=ids,
            score=partial(_loss_with, head, targets),
            attention_mask=create_causal_mask(
                config=block.self_attn.config,
                inputs_embeds=embeddings,
                attention_mask=mask,
                position_ids=given.position_ids,
                **{CACHE: None},
            ),
            position_ids=given.position_ids,
            position_embeddings=given.position_embeddings,
            **{key: kwargs[key] for key in _FOR_PACKED_ATTENTION if key in kwargs},
        )
        losses.append(loss.to(goes_on.device))
    return torch.stack(losses).mean()


def _loss_with(shared_head: nn.Module, targets: Tensor, own_head: nn.Module | None, hidden: Tensor) -> Tensor:
    return summed_loss(shared_head if own_head is None else own_head, hidden, targets)


def _goes_on(embeddings: Tensor, mask: Any, position_ids: Tensor | None) -> Tensor:
    """`[batch, seq]`: whether a token and the next one belong to one text."""
    linked = embeddings.new_ones(len(embeddings), embeddings.shape[1] - 1, dtype=torch.bool)
    if isinstance(mask, Tensor) and mask.ndim == 2:
        linked = linked & (mask[:, :-1].ne(0) & mask[:, 1:].ne(0)).to(linked.device)
    if position_ids is not None:
        linked = linked & (position_ids.diff() == 1).to(linked.device)
    return nn.functional.pad(linked, (0, 1))


def adds_mtp_loss(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Around the head's forward pass, since Liger may have replaced that."""

    @can_return_tuple
    def with_loss(self: Any, labels: Tensor, /, *args: Any, handover: Handover | None = None, **kwargs: Any) -> Any:
        handover = handover or Handover()
        output = forward(self, *args, handover=handover, return_dict=True, **kwargs)
        targets = next_labels(labels) if kwargs.get("shift_labels") is None else kwargs["shift_labels"]
        total = blocks_loss(self.mtp, self.lm_head, handover, targets, **kwargs).to(output.loss.device)
        # By the count of the model's own labels, as in the paper. Accumulated batches then add up to a whole one.
        own_count, count = targets.ne(IGNORED).sum().to(total.device), kwargs.get("num_items_in_batch")
        vars(handover).clear()
        handover.loss = total.detach() / own_count
        count = own_count if count is None else count.to(total.device) if isinstance(count, Tensor) else count
        output.mtp_loss = total / count
        if self.training:
            output.loss = output.loss + self.config.mtp_loss_weight * output.mtp_loss
        return output

    @wraps(forward)
    def choose(self: Any, *args: Any, output_mtp_loss: bool = False, **kwargs: Any) -> Any:
        labels = args[5] if len(args) > 5 else kwargs.get("labels")
        if output_mtp_loss and (labels is None or not self.mtp):
            raise ValueError("output_mtp_loss needs labels, and a model whose num_mtp_layers is 1 or more.")
        if output_mtp_loss or (self.training and labels is not None and self.mtp and self.config.mtp_loss_weight):
            return with_loss(self, labels, *args, **kwargs)
        return forward(self, *args, **kwargs)

    return choose


def keeping_mtp_loss(method: Any) -> Any:
    """Of a forward pass that is given to one model. Liger's takes the place of ours, and anyone else's calls it."""
    home = getattr(getattr(method, "__func__", None), "__globals__", {}).get("__name__", "")  # `wraps` leaves it alone.
    return MethodType(adds_mtp_loss(method.__func__), method.__self__) if home.startswith("liger_kernel.") else method
