"""The forward passes of the heads, from the decoder's output to the loss. Every family shares them."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from transformers.utils.generic import can_return_tuple

from .balancing import scaled_with, sum_of_terms
from .base import StreamModel
from .hf_compat import CACHE, kept_positions, names_cache_as_transformers_does
from .loss import IGNORED, loss_without_logits, per_target, targets_of
from .mtp.loss import summed_mtp_loss
from .outputs import MHCCausalLMOutput

_logger: Any = logging.getLogger("modeling_mhc")


class StreamCausalLM(StreamModel):
    """The language-model head of every family. It comes before a stock head among the bases."""

    stock_class: Any
    model: Any
    lm_head: Any

    @can_return_tuple
    @names_cache_as_transformers_does
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        *,
        skip_logits: bool | None = None,
        output_mtp_loss: bool = False,
        mtp_loss_weight: float | None = None,
        router_aux_loss_coef: float | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs the decoder and the language-model head, and computes the loss if there are labels.

        Args:
            input_ids, attention_mask, position_ids, cache, inputs_embeds, labels, use_cache, logits_to_keep: As in the
                stock model.
            skip_logits: Whether to return the loss and no logits, which takes far less memory.
            output_mtp_loss: Whether to return `mtp_loss`, the loss of multi-token prediction, in evaluation too.
            mtp_loss_weight: The weight with which `loss` includes `mtp_loss` in training. The default is the config's.
            router_aux_loss_coef: For an upgraded Mixtral or Qwen3-MoE, the weight of `aux_loss` in `loss`.
            kwargs: Further arguments of our decoder, such as `output_hc_maps`.

        Returns:
            The stock output, with `loss` and `logits` `[batch, seq, vocab_size]`, and our decoder's extra fields.
        """
        sequence: Any = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        cache = kwargs.pop("past_key_values", cache)
        inputs = sequence | {CACHE: cache, "inputs_embeds": inputs_embeds, "use_cache": use_cache, "return_dict": True}
        blocks: Any = getattr(self, "mtp", None)
        if is_from_liger(self.stock_class.forward) and not blocks:  # Liger's fused loss calls our decoder itself.
            options = {"labels": labels, "logits_to_keep": logits_to_keep, "skip_logits": skip_logits}
            output, decoded = _through_stock_head(self.stock_class.forward, self, **inputs, **options, **kwargs)
            if output.loss is not None and decoded.balance_term is not None:
                targets: Any = targets_of(labels, kwargs.get("shift_labels"))
                share = _share_of_batch(output.loss, targets, kwargs.get("num_items_in_batch"))
                output.loss = scaled_with(output.loss, decoded.balance_term, share)
            return output

        if output_mtp_loss and (labels is None or not blocks):
            raise ValueError("output_mtp_loss needs labels, and a model whose num_mtp_layers is 1 or more.")
        if blocks and mtp_loss_weight is None:
            mtp_loss_weight = self.config.mtp_loss_weight
        is_trained = self.training and labels is not None
        runs_mtp = output_mtp_loss or bool(is_trained and blocks and mtp_loss_weight)
        returns_mtp_inputs = kwargs.pop("output_mtp_inputs", False)
        if blocks and self.training and labels is None and not torch.compiler.is_compiling():
            _warn_of_untrained_blocks(blocks)

        asked = {"output_mtp_inputs": runs_mtp or returns_mtp_inputs, "output_balance_term": is_trained}
        fields = dict(self.model(**inputs, **asked, **kwargs).items())
        hidden_states = kept_positions(fields.pop("last_hidden_state"), logits_to_keep)
        balance_term = fields.pop("balance_term", None)
        logits, loss = self._logits_and_loss(hidden_states, labels, bool(skip_logits), kwargs)

        targets = targets_of(labels, kwargs.get("shift_labels"))
        batch_items = kwargs.get("num_items_in_batch")
        if runs_mtp:
            mtp_inputs = fields["mtp_inputs"] if returns_mtp_inputs else fields.pop("mtp_inputs")
            total, blocks_term = summed_mtp_loss(
                blocks, self.lm_head, mtp_inputs, targets, self.loss_backend, **sequence, **kwargs
            )
            fields["mtp_loss"] = per_target(total.to(loss.device), targets, batch_items)
            balance_term = sum_of_terms([balance_term, blocks_term])
            if is_trained:
                loss = loss + mtp_loss_weight * fields["mtp_loss"]

        if "router_logits" in fields and hasattr(self, "router_aux_loss_coef"):  # Mixtral and Qwen3-MoE have these.
            routing: Any = fields["router_logits"], self.num_experts, self.num_experts_per_tok, attention_mask
            fields["aux_loss"] = load_balancing_loss_func(*routing)
            if loss is not None:
                weight: Any = self.router_aux_loss_coef if router_aux_loss_coef is None else router_aux_loss_coef
                loss = loss + weight * _share_of_batch(loss, targets, batch_items) * fields["aux_loss"].to(loss.device)

        if is_trained and balance_term is not None:
            loss = scaled_with(loss, balance_term, _share_of_batch(loss, targets, batch_items))
        return MHCCausalLMOutput(loss=loss, logits=logits, **fields)

    def add_model_tags(self, tags: list[str] | str) -> None:
        """Adds tags as in Transformers.

        TRL's trainers tag a model "trl", which freezes any multi-token prediction block.

        Their losses go around `forward`, so the block would get no gradient, on which DDP fails.
        """
        super().add_model_tags(tags)
        blocks: Any = getattr(self, "mtp", None)
        if "trl" in (self.model_tags or ()) and blocks and _are_trainable(blocks):
            blocks.requires_grad_(False)
            _logger.warning(
                "TRL's loss does not train the multi-token prediction block, so it is now frozen, and its drafts will "
                "be accepted less often. Afterwards, `mhc train --model M --mtp-only` trains it on the tuned model."
            )

    def _logits_and_loss(
        self, hidden_states: Tensor, labels: Tensor | None, skip_logits: bool, kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        """Returns the logits and the next token's loss. Either may be None."""
        cap = getattr(self.config, "final_logit_softcapping", None)  # Gemma 3 can cap its logits.
        if skip_logits:
            if cap:
                raise ValueError("skip_logits cannot apply final_logit_softcapping. Pass skip_logits=False.")
            return None, loss_without_logits(self.lm_head, hidden_states, labels, self.loss_backend, **kwargs)
        logits = self.lm_head(hidden_states)
        if cap:
            logits = torch.tanh(logits / cap) * cap
        if labels is None:
            return logits, None
        return logits, self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)


def _are_trainable(blocks: nn.Module) -> bool:
    return any(weight.requires_grad for weight in blocks.parameters())


def _warn_of_untrained_blocks(blocks: nn.Module) -> None:
    if torch.is_grad_enabled() and _are_trainable(blocks):
        _logger.warning_once(
            "This training pass has no labels, so its loss does not train the multi-token prediction block. Pass "
            "labels and use the output's loss or mtp_loss, or freeze the block with model.mtp.requires_grad_(False)."
        )


def _share_of_batch(loss: Tensor, targets: Tensor, num_items_in_batch: Tensor | float | None) -> Tensor | float:
    """Returns this micro-batch's fraction of the accumulated batch, by which its balance loss must be scaled too."""
    if num_items_in_batch is None:
        return 1.0
    return per_target(targets.ne(IGNORED).sum().to(loss.device), targets, num_items_in_batch)


def is_from_liger(forward: Callable[..., Any]) -> bool:
    return str(getattr(forward, "__module__", "")).startswith("liger_kernel.")


def _through_stock_head(forward: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Runs a head's forward pass that calls our decoder itself. Returns its output, and the decoder's."""
    decoded: list[Any] = []
    output = forward(model, *args, output_balance_term=model.training, on_output=decoded.append, **kwargs)
    return output, decoded[0]


def with_stream_outputs(stock_forward: Callable[..., Any], output_class: type) -> Any:
    """Wraps the forward pass of a stock task head, which passes on only those of the decoder's fields that it knows."""

    @wraps(stock_forward)  # Trainer reads the signature of `forward`.
    @can_return_tuple
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        output, decoded = _through_stock_head(stock_forward, self, *args, return_dict=True, **kwargs)
        if output.loss is not None and decoded.balance_term is not None:
            output.loss = scaled_with(output.loss, decoded.balance_term, 1.0)
        return output_class(**output, hc_streams=decoded.hc_streams, hc_maps=decoded.hc_maps)

    forward.__doc__ = """Runs the decoder and the task's head, and returns the stock output with our decoder's fields.

    Args:
        input_ids, attention_mask, position_ids, cache, inputs_embeds, labels, use_cache: As in the stock model.
        kwargs: Further arguments of our decoder, such as `output_hc_maps`.
    """
    return forward
