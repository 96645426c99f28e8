"""DeepSeek-V3 with mHC, from the layer to the heads. Attention, MoE, caches and generation are Transformers' own.

A residual network carries one hidden state of width C for each token. This one carries n, the streams:

    embed_tokens                        [batch, seq, C]
         | copied n times
       | | | |                          [batch, seq, n, C]
       | | | +-----------+
       | | | |         H_pre            a weighted sum of the streams
      [ H_res ]          |              [batch, seq, C]
       | | | |      norm, then F        attention, or the MLP or MoE
       | | | |           |
      [   +   ] <----- H_post           each stream gets its share of F's output
       | | | |                          ... twice in each layer: attn_hc, then ffn_hc
       hc_head                          their mean, or a learned sum
          |                             [batch, seq, C]
    norm, lm_head

So a connection computes x' = H_res x + H_post^T F(H_pre x). It makes the three maps anew from each token's streams,
and H_res is doubly stochastic. `mhc_kernels/reference.py` has that maths. All that lies between one F and the next
is one step of the kernels: the write, the maps, the read and the norm.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DeepseekV3ForCausalLM
from transformers.cache_utils import Cache, DynamicCache
from transformers.masking_utils import create_causal_mask
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.models.deepseek_v3 import modeling_deepseek_v3
from transformers.models.deepseek_v3.modeling_deepseek_v3 import (
    DeepseekV3DecoderLayer,
    DeepseekV3PreTrainedModel,
    DeepseekV3RotaryEmbedding,
)
from transformers.utils.generic import can_return_tuple, merge_with_config_defaults
from transformers.utils.output_capturing import capture_outputs

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.hc_fields import ModelConfig

from .balancing import OwnBalancer
from .base import StreamModel
from .connections import build_connection, build_head
from .connections.protocol import Pending, Shown, as_state
from .hf_compat import (
    CACHE,
    DraftingHooks,
    accepts_cache,
    kept_positions,
    load_experts_as,
    register_model,
    yields_to_patches_of,
)
from .layers.forward_pass import ForwardPass
from .loss import loss_without_logits
from .moe import adopt_moe, stack_saved_experts
from .mtp.block import MtpBlock
from .mtp.drafting import MtpDrafter
from .mtp.loading import load_with_blocks
from .mtp.loss import Handover, adds_mtp_loss, keeping_mtp_loss
from .outputs import (
    MHCCausalLMOutput,
    MHCModelOutput,
    MHCSequenceClassifierOutput,
    MHCTokenClassifierOutput,
    averaged_hidden_states,
    list_for_means,
)
from .precision import as_input_of, autocast_dtype, check_float16
from .xing import xing_conversions


class StreamLayer(nn.Module):
    """A layer with a connection around each sublayer. It comes before a stock layer among the bases."""

    gain_offset = 0.0  # What its pre-norms add to their weight.
    takes_pending = True
    is_sharded_plainly = False  # By FSDP2, with hooks that cast nothing.
    self_attn: Any
    mlp: Any
    input_layernorm: Any
    post_attention_layernorm: Any

    def add_connections(self, config: ModelConfig, layer_idx: int) -> None:
        self.attn_hc = build_connection(config, 2 * layer_idx)
        self.ffn_hc = build_connection(config, 2 * layer_idx + 1)
        self.kind = type(self.attn_hc)
        self.start_state = partial(self.kind.start, config=config)
        for name, module in list(self.named_children()):
            if self.kind.has_own_norm and module in self.pre_norms():
                setattr(self, name, nn.Identity())
        if hasattr(self.mlp, "experts"):
            adopt_moe(self.mlp)
            self.register_load_state_dict_pre_hook(stack_saved_experts)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is tuple:  # Reentrant checkpointing would lose the gradients of tensors in a tuple.
            return super().__call__(*args[0], is_state=True, **kwargs)
        return super().__call__(*args, **kwargs)

    def forward(
        self, hidden_states: Any, *rest: Tensor, is_state: bool = False, this_pass: Any = None, **kwargs: Any
    ) -> Shown | Pending:
        """Takes and returns streams `[batch, seq, n, C]`. If nobody is looking, their last write is left pending."""
        this_pass, (attention_norm, mlp_norm) = this_pass or ForwardPass(), self.pre_norms()
        state = this_pass.enter(self, (hidden_states, *rest) if is_state else hidden_states)

        x, carry, write = this_pass.read(self, self.attn_hc, state, attention_norm)
        state = Pending(write, carry, self.attend(x, **kwargs))

        x, carry, write = this_pass.read(self, self.ffn_hc, state, mlp_norm)
        state = Pending(write, carry, self.feed_forward(x))

        return this_pass.leave(self, state)  # type: ignore[no-any-return]

    def pre_norms(self) -> tuple[Any, Any]:
        return self.input_layernorm, self.post_attention_layernorm

    def attend(self, x: Tensor, **kwargs: Any) -> Any:
        return self.self_attn(hidden_states=x, **kwargs)[0]

    def feed_forward(self, x: Tensor) -> Any:
        return self.mlp(x)


class MHCDeepseekV3DecoderLayer(StreamLayer, DeepseekV3DecoderLayer):
    def __init__(self, config: MHCDeepseekV3Config, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.add_connections(config, layer_idx)


class MHCDeepseekV3MtpBlock(MtpBlock, MHCDeepseekV3DecoderLayer):  # type: ignore[misc]
    """One more layer, which predicts the token after the next one."""


class MHCDeepseekV3PreTrainedModel(StreamModel, DeepseekV3PreTrainedModel):
    config: MHCDeepseekV3Config

    def __init__(self, config: MHCDeepseekV3Config) -> None:
        config.validate_fields()  # It may have been edited since it was made.
        check_float16(torch.get_default_dtype(), config.rms_norm_eps)
        # Past any stock model among the bases, which would build a stock decoder only for us to replace it.
        DeepseekV3PreTrainedModel.__init__(self, config)

    def post_init(self) -> None:
        super().post_init()
        OwnBalancer(self)  # Its hooks keep it.


def _averages_hidden_states(forward: Callable[..., MHCModelOutput]) -> Callable[..., MHCModelOutput]:
    @wraps(forward)
    def averaging(self: StreamModel, *args: Any, **kwargs: Any) -> MHCModelOutput:
        means = list_for_means(self.config, kwargs)
        return MHCModelOutput(
            **averaged_hidden_states(forward(self, *args, return_dict=True, means=means, **kwargs), means)
        )

    return averaging


class MHCDeepseekV3Model(MHCDeepseekV3PreTrainedModel):
    """DeepSeek-V3's decoder with mHC in place of its residual connections."""

    def __init__(self, config: MHCDeepseekV3Config) -> None:
        super().__init__(config)
        self.padding_idx, self.vocab_size = config.pad_token_id, config.vocab_size
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, self.padding_idx)
        layers = [MHCDeepseekV3DecoderLayer(config, index) for index in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(layers)
        self.start_state, self.hc_head = layers[0].start_state, build_head(config, layers[0].attn_hc)
        # Through the module, where Liger may have replaced it.
        self.norm = modeling_deepseek_v3.DeepseekV3RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.rotary_emb = DeepseekV3RotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()

    @can_return_tuple
    @_averages_hidden_states
    @merge_with_config_defaults
    @capture_outputs
    @accepts_cache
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
        """Takes the arguments of `DeepseekV3Model.forward`, and two more.

        Args:
            output_hc_streams: Also return `hc_streams`, the streams before the first layer and after each one.
            output_hc_maps: Also return `hc_maps`, which has `pre`, `post` and `res` for each sublayer.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass either input_ids or inputs_embeds.")
        embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        check_float16(autocast_dtype(embeddings), self.config.rms_norm_eps)

        if use_cache and cache is None:
            cache = DynamicCache(config=self.config)
        with_cache: dict[str, Any] = {CACHE: cache}
        # First, since it waits for the device to look for packed sequences in any positions that it is given.
        mask = create_causal_mask(
            config=self.config,
            inputs_embeds=embeddings,
            attention_mask=attention_mask,
            position_ids=position_ids,
            **with_cache,
        )
        handover: Handover | None = kwargs.pop("handover", None)
        if handover:
            handover.keep(
                input_ids=input_ids, embeddings=embeddings, attention_mask=attention_mask, position_ids=position_ids
            )
        if position_ids is None:
            first_position = 0 if cache is None else cache.get_seq_length()
            position_ids = first_position + torch.arange(embeddings.shape[1], device=embeddings.device)[None]
        position_embeddings = self.rotary_emb(embeddings, position_ids)

        layers = list(self.layers)[: self.config.num_hidden_layers]
        may_defer = [] if output_hc_streams else layers
        this_pass = ForwardPass(
            may_defer,
            self.recompute_block_size,
            self.stream_dtype,
            keeps_maps=output_hc_maps,
            means=kwargs.pop("means"),
        )
        streams = this_pass.start(self, embeddings)
        all_streams: Any = [streams] if output_hc_streams else None  # Kept here, as a layer's hooks may change them.
        for layer in layers:
            streams = layer(
                streams,
                attention_mask=mask,
                position_ids=position_ids,
                position_embeddings=position_embeddings,
                use_cache=use_cache,
                this_pass=this_pass,
                **with_cache,
                **kwargs,
            )
            if all_streams is not None:
                all_streams.append(streams)

        hidden = self.norm(as_input_of(self.norm, self.hc_head(streams)))
        if handover:
            handover.keep(state=as_state(streams), hidden=hidden, position_embeddings=position_embeddings)
        return MHCModelOutput(
            last_hidden_state=hidden,
            hc_streams=None if all_streams is None else tuple(all_streams),
            **with_cache,
            **this_pass.finish(),
        )


class MHCDeepseekV3ForCausalLM(DraftingHooks, MHCDeepseekV3PreTrainedModel, DeepseekV3ForCausalLM):
    """`DeepseekV3ForCausalLM` with mHC. Generation, weight tying and the parallel plans are inherited."""

    _drafter_class = MtpDrafter

    def __init__(self, config: MHCDeepseekV3Config) -> None:
        super().__init__(config)
        self.model = MHCDeepseekV3Model(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        with torch.random.fork_rng(devices=[]):  # A seed gives the other weights, with blocks or without.
            blocks = [MHCDeepseekV3MtpBlock(config, depth) for depth in range(config.num_mtp_layers)]
        self.mtp = nn.ModuleList(blocks) if blocks else None
        self.post_init()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, keeping_mtp_loss(value) if name == "forward" else value)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """As in Transformers. It keeps any multi-token prediction block, and `num_mtp_layers=1` adds a fresh one."""
        load = super().from_pretrained
        return load_with_blocks(load, MHCDeepseekV3Config, pretrained_model_name_or_path, *args, **kwargs)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        """As in Transformers, with any copies that a multi-token prediction block has."""
        embedding = super().resize_token_embeddings(*args, **kwargs)
        block: Any
        for block in self.mtp or ():
            block.resize_copies(embedding, self.lm_head)
        return embedding

    @adds_mtp_loss
    @yields_to_patches_of(DeepseekV3ForCausalLM)
    @can_return_tuple
    @accepts_cache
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
        skip_logits: bool = False,
        **kwargs: Any,
    ) -> MHCCausalLMOutput:
        """Takes the arguments of `DeepseekV3ForCausalLM.forward`, and `output_hc_streams` and `output_hc_maps`.

        With `skip_logits` it returns the loss and no logits, in a fraction of the memory. In training, `loss`
        includes that of any multi-token prediction block. `output_mtp_loss` returns `mtp_loss` in evaluation too.
        """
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
        hidden_states = kept_positions(fields.pop("last_hidden_state"), logits_to_keep)
        if skip_logits:
            return MHCCausalLMOutput(loss=loss_without_logits(self.lm_head, hidden_states, labels, **kwargs), **fields)
        logits = self.lm_head(hidden_states)
        if labels is not None:
            fields["loss"] = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        return MHCCausalLMOutput(logits=logits, **fields)


def _with_stream_outputs(stock_forward: Callable[..., Any], output_class: type) -> Any:
    """A stock head passes on only the decoder's fields that it knows."""

    @wraps(stock_forward)  # Trainer reads its signature.
    @can_return_tuple
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        extras: dict[str, Any] = {}

        def keep_extras(module: nn.Module, args: object, decoded: Any) -> None:
            extras.update(hc_streams=decoded.hc_streams, hc_maps=decoded.hc_maps)

        with ExitStack() as stack:
            if kwargs.get("output_hc_streams") or kwargs.get("output_hc_maps"):
                stack.enter_context(self.model.register_forward_hook(keep_extras))
            output = stock_forward(self, *args, return_dict=True, **kwargs)
        return output_class(**output, **extras)

    forward.__doc__ = "Takes the stock head's arguments, and `output_hc_streams` and `output_hc_maps`."
    return forward


class MHCDeepseekV3ForSequenceClassification(GenericForSequenceClassification, MHCDeepseekV3PreTrainedModel):
    """Classifies a sequence by its last token that is not `config.pad_token_id`."""

    forward = _with_stream_outputs(GenericForSequenceClassification.forward, MHCSequenceClassifierOutput)


class MHCDeepseekV3ForTokenClassification(GenericForTokenClassification, MHCDeepseekV3PreTrainedModel):
    """Classifies each token."""

    forward = _with_stream_outputs(GenericForTokenClassification.forward, MHCTokenClassifierOutput)


for _auto_name, _model_class in {
    "AutoModel": MHCDeepseekV3Model,
    "AutoModelForCausalLM": MHCDeepseekV3ForCausalLM,
    "AutoModelForSequenceClassification": MHCDeepseekV3ForSequenceClassification,
    "AutoModelForTokenClassification": MHCDeepseekV3ForTokenClassification,
}.items():
    register_model(_auto_name, MHCDeepseekV3Config, _model_class)
    # By the class's name too, since a stock config may be passed with a stock checkpoint.
    load_experts_as("deepseek_v3", _model_class.__name__, also=xing_conversions())
