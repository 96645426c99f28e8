"""The decoder: copies the embedding to n streams, runs the layers, and collapses the streams again."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache
from transformers.masking_utils import create_causal_mask
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RMSNorm, DeepseekV3RotaryEmbedding
from transformers.utils.deprecation import deprecate_kwarg
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from mhc_configuration import MHCDeepseekV3Config

from .collapse import build_collapse
from .layer import MHCDeepseekV3DecoderLayer, StreamPass
from .outputs import MHCModelOutput, averaged_hidden_states
from .precision import as_input_of, autocast_dtype, check_float16
from .pretrained import MHCDeepseekV3PreTrainedModel

accepts_past_key_values = deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")


def _averages_hidden_states(forward: Callable[..., MHCModelOutput]) -> Callable[..., MHCModelOutput]:
    @wraps(forward)
    def averaging(*args: Any, **kwargs: Any) -> MHCModelOutput:
        return MHCModelOutput(**averaged_hidden_states(forward(*args, return_dict=True, **kwargs)))

    return averaging


class MHCDeepseekV3Model(MHCDeepseekV3PreTrainedModel):
    """DeepSeek-V3's decoder with mHC in place of its residual connections."""

    def __init__(self, config: MHCDeepseekV3Config) -> None:
        super().__init__(config)
        self.padding_idx, self.vocab_size = config.pad_token_id, config.vocab_size
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, self.padding_idx)
        layers = [MHCDeepseekV3DecoderLayer(config, index) for index in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(layers)
        self.num_streams = layers[0].num_streams
        self.hc_head = build_collapse(config, self.num_streams)
        self.norm = DeepseekV3RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.rotary_emb = DeepseekV3RotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()

    @can_return_tuple
    @_averages_hidden_states
    @merge_with_config_defaults
    @capture_outputs
    @accepts_past_key_values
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
        **kwargs: Any,
    ) -> MHCModelOutput:
        """Takes the arguments of `DeepseekV3Model.forward`, and the two flags that `outputs.py` describes."""
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds.")
        embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        check_float16(autocast_dtype(embeddings), self.config.rms_norm_eps)

        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        # First, since it waits for the device to look for packed sequences in any positions that it is given.
        mask = create_causal_mask(
            config=self.config,
            inputs_embeds=embeddings,
            attention_mask=attention_mask,
            cache=cache,
            position_ids=position_ids,
        )
        if position_ids is None:
            first_position = 0 if cache is None else cache.get_seq_length()
            position_ids = first_position + torch.arange(embeddings.shape[1], device=embeddings.device)[None]
        position_embeddings = self.rotary_emb(embeddings, position_ids)

        shared = StreamPass(self.recompute_block_size, keeps_maps=output_hc_maps, dtype=self.stream_dtype)
        streams = shared.start(embeddings, self.num_streams)
        all_streams = [streams] if output_hc_streams else None  # Kept here, as a layer's hooks may change them.
        for layer in self.layers[: self.config.num_hidden_layers]:
            streams = layer(
                streams,
                attention_mask=mask,
                position_ids=position_ids,
                position_embeddings=position_embeddings,
                cache=cache,
                use_cache=use_cache,
                stream_pass=shared,
                **kwargs,
            )
            if all_streams is not None:
                all_streams.append(streams)

        return MHCModelOutput(
            last_hidden_state=self.norm(as_input_of(self.norm, self.hc_head(streams))),
            cache=cache,
            hc_streams=None if all_streams is None else tuple(all_streams),
            **shared.finish(),
        )
