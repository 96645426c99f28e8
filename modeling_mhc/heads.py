"""The decoder with a language-model head, and with a classification head."""

from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, DeepseekV3ForCausalLM
from transformers.cache_utils import Cache
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils.generic import can_return_tuple

from mhc_configuration import MHCDeepseekV3Config

from .decoder import MHCDeepseekV3Model, accepts_past_key_values
from .outputs import MHCCausalLMOutput, MHCSequenceClassifierOutput
from .pretrained import MHCDeepseekV3PreTrainedModel, load_experts_as


class MHCDeepseekV3ForCausalLM(MHCDeepseekV3PreTrainedModel, DeepseekV3ForCausalLM):
    """`DeepseekV3ForCausalLM` with mHC. Generation, weight tying and the parallel plans are inherited."""

    def __init__(self, config: MHCDeepseekV3Config) -> None:
        super().__init__(config)
        self.model = MHCDeepseekV3Model(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    @accepts_past_key_values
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
        **kwargs: Any,
    ) -> MHCCausalLMOutput:
        """Takes the arguments of `DeepseekV3ForCausalLM.forward`, and `output_hc_streams` and `output_hc_maps`."""
        decoded = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            return_dict=True,
            **kwargs,
        )
        fields = dict(decoded.items())
        logits = self.lm_head(slice_logits_to_keep(fields.pop("last_hidden_state"), logits_to_keep))
        if labels is not None:
            fields["loss"] = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        return MHCCausalLMOutput(logits=logits, **fields)


class MHCDeepseekV3ForSequenceClassification(GenericForSequenceClassification, MHCDeepseekV3PreTrainedModel):
    """Classifies a sequence by its last token that is not `config.pad_token_id`."""

    model: MHCDeepseekV3Model

    @can_return_tuple
    @accepts_past_key_values
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> MHCSequenceClassifierOutput:
        """Takes the arguments of Transformers' classifiers, and `output_hc_streams` and `output_hc_maps`."""
        extras: dict[str, Any] = {}

        def keep_extras(module: nn.Module, args: object, decoded: Any) -> None:
            extras.update(hc_streams=decoded.hc_streams, hc_maps=decoded.hc_maps)

        with ExitStack() as stack:
            # The stock head passes on only the decoder's fields that it knows.
            if kwargs.get("output_hc_streams") or kwargs.get("output_hc_maps"):
                stack.enter_context(self.model.register_forward_hook(keep_extras))
            inputs = input_ids, attention_mask, position_ids, cache, inputs_embeds, labels, use_cache
            output = super().forward(*inputs, return_dict=True, **kwargs)
        return MHCSequenceClassifierOutput(**output, **extras)


AutoModel.register(MHCDeepseekV3Config, MHCDeepseekV3Model)
AutoModelForCausalLM.register(MHCDeepseekV3Config, MHCDeepseekV3ForCausalLM)
AutoModelForSequenceClassification.register(MHCDeepseekV3Config, MHCDeepseekV3ForSequenceClassification)
# Class names count too, because a stock config may be passed with a stock checkpoint.
load_experts_as(
    "deepseek_v3", "MHCDeepseekV3Model", "MHCDeepseekV3ForCausalLM", "MHCDeepseekV3ForSequenceClassification"
)
