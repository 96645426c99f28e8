"""The forward pass of the decoder, from the embedding to the final norm. Every family shares it."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache
from transformers.utils.generic import merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from .balancing import token_mask
from .base import StreamModel
from .connections import build_head
from .connections.protocol import Shown, as_state, shown
from .hf_compat import CACHE, hidden_state_places, names_cache_as_transformers_does
from .integrations.mixed_adapters import call_with_adapters
from .layers.attention_inputs import attention_inputs
from .layers.fusion import has_checkpoint_wrapper
from .layers.running import PassOptions, plan_layers, run_layers
from .outputs import MHCModelOutput, MtpInputs
from .precision import as_input_of, autocast_dtype, check_float16


class StreamDecoder(StreamModel):
    """The decoder of every family. It comes before a stock model among the bases."""

    embed_tokens: Any
    layers: Any
    norm: Any
    rotary_emb: Any

    def _connect_layers(self) -> None:
        """Adds what stands before the first layer and after the last, once the layers have their connections."""
        self.kind, self.start_state = self.layers[0].kind, self.layers[0].start_state
        self.hc_head = build_head(self.config, self.layers[0].attn_hc)

    @merge_with_config_defaults
    @capture_outputs
    @names_cache_as_transformers_does
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        *,
        output_hc_streams: bool = False,
        output_hc_maps: bool = False,
        balance_scale: float = 1.0,
        **kwargs: Any,
    ) -> MHCModelOutput:
        """Runs the decoder.

        Args:
            input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, kwargs: As in the stock decoder.
                The first three are `[batch, seq]`, and `inputs_embeds` is `[batch, seq, C]`.
            output_hc_streams: Whether to return `hc_streams`: the streams `[batch, seq, n, C]` before the first layer
                and after each one.
            output_hc_maps: Whether to return `hc_maps`: for each sublayer, `pre` and `post` `[batch, seq, n]`, and
                `res` `[batch, seq, n, n]`.
            balance_scale: Scales the gradients that balance the experts. If you compute your own loss and multiply it
                by a factor, as in gradient accumulation or fp16's loss scaling, pass the same factor here.

        Returns:
            The stock output, whose `last_hidden_state` is `[batch, seq, C]`, with the fields that were asked for.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds.")
        embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        check_float16(autocast_dtype(embeddings), self.config.rms_norm_eps)
        layers = list(self.layers)[: self.config.num_hidden_layers]
        cache = kwargs.pop("past_key_values", cache)
        if use_cache and cache is None:
            # Activation checkpointing reruns a layer in the backward pass, which would append to the cache twice.
            runs_again = self.training and torch.is_grad_enabled() and any(map(has_checkpoint_wrapper, layers))
            cache = None if runs_again else DynamicCache(config=self.config)

        asked = kwargs.get("output_hidden_states")
        places = hidden_state_places(self.config.output_hidden_states if asked is None else asked, len(layers))
        # Our heads get the extra fields through this callback, since a stock head drops the fields it does not know.
        on_output = kwargs.pop("on_output", None)
        wants_mtp_inputs = kwargs.pop("output_mtp_inputs", False)
        options = PassOptions(
            stream_dtype=self.stream_dtype,
            recompute_block_size=self.recompute_block_size,
            is_token=token_mask(attention_mask, embeddings.shape[1]) if self.training else None,
            balance_scale=balance_scale,
            keeps_balance_term=kwargs.pop("output_balance_term", False),
            keeps_maps=output_hc_maps,
            keeps_streams=output_hc_streams,
            kept_hidden_states=[place for place in places if place is not None],
            hidden_state_of=self.kind.hidden,
        )
        by_layer = self._attention_inputs(embeddings, attention_mask, position_ids, cache)[: len(layers)]
        by_layer = [inputs | {"use_cache": use_cache} | kwargs for inputs in by_layer]

        streams = shown(self.start_state(embeddings.to(self.stream_dtype or embeddings.dtype)))
        ran = run_layers(layers, plan_layers(layers, options), streams, by_layer, options)
        hidden = last_hidden_state(self.hc_head, self.norm, ran.state)

        hidden_states: Any = ran.hidden_states | {len(layers): hidden, None: None}
        mtp_inputs = MtpInputs(embeddings, as_state(ran.state), hidden, by_layer[0]["position_embeddings"])
        fields: dict[str, Any] = {
            "last_hidden_state": hidden,
            CACHE: cache,
            "hidden_states": tuple(hidden_states[place] for place in places) or None,
            "hc_streams": ran.streams,
            "hc_maps": ran.maps,
            "mtp_inputs": mtp_inputs if wants_mtp_inputs else None,
            "balance_term": ran.balance_term,
        }
        output = MHCModelOutput(**fields)
        if on_output is not None:
            on_output(output)
        return output

    def _attention_inputs(
        self, embeddings: Tensor, attention_mask: Any, position_ids: Tensor | None, cache: Cache | None
    ) -> list[dict[str, Any]]:
        """Returns the mask, the positions and the cache for each layer."""
        inputs = attention_inputs(self.config, self.rotary_emb, embeddings, attention_mask, position_ids, cache)
        return [inputs] * self.config.num_hidden_layers


def last_hidden_state(hc_head: nn.Module, norm: nn.Module, state: Shown) -> Any:
    """Collapses the last state to `[batch, seq, C]`, and applies the final norm."""
    return norm(as_input_of(norm, call_with_adapters(hc_head, state)))
