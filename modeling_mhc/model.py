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

This file builds the modules. A call goes through `heads.py`, `decoder.py`, `layers/running.py` and `layers/layer.py`.
"""

from typing import Any

import torch
from torch import nn
from transformers import DeepseekV3ForCausalLM
from transformers.modeling_layers import GenericForSequenceClassification, GenericForTokenClassification
from transformers.models.deepseek_v3 import modeling_deepseek_v3
from transformers.models.deepseek_v3.modeling_deepseek_v3 import (
    DeepseekV3DecoderLayer,
    DeepseekV3PreTrainedModel,
    DeepseekV3RotaryEmbedding,
)

from mhc_configuration import MHCDeepseekV3Config

from .base import StreamModel
from .decoder import StreamDecoder
from .heads import StreamCausalLM, is_from_liger, with_stream_outputs
from .hf_compat import DraftingHooks, load_experts_as, register_model
from .layers.layer import StreamLayer
from .mtp.block import MtpBlock
from .mtp.drafting import MtpDrafter
from .mtp.loading import load_with_blocks
from .outputs import MHCSequenceClassifierOutput, MHCTokenClassifierOutput
from .precision import check_float16
from .xing import xing_conversions


class MHCDeepseekV3DecoderLayer(StreamLayer, DeepseekV3DecoderLayer):
    def __init__(self, config: MHCDeepseekV3Config, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.add_connections(config, layer_idx)


class MHCDeepseekV3MtpBlock(MtpBlock, MHCDeepseekV3DecoderLayer):  # type: ignore[misc]
    """One more layer, which predicts the token after the next one."""


class MHCDeepseekV3PreTrainedModel(StreamModel, DeepseekV3PreTrainedModel):
    config: MHCDeepseekV3Config

    def __init__(self, config: MHCDeepseekV3Config) -> None:
        config.validate_fields()  # The config may have been edited since it was created.
        check_float16(torch.get_default_dtype(), config.rms_norm_eps)
        # Skip the stock model's constructor, which would build a stock decoder only for us to replace it.
        DeepseekV3PreTrainedModel.__init__(self, config)


class MHCDeepseekV3Model(StreamDecoder, MHCDeepseekV3PreTrainedModel):
    """DeepSeek-V3's decoder with mHC in place of its residual connections.

    Args:
        config: An `MHCDeepseekV3Config`.
    """

    config: MHCDeepseekV3Config

    def __init__(self, config: MHCDeepseekV3Config) -> None:
        super().__init__(config)
        self.padding_idx, self.vocab_size = config.pad_token_id, config.vocab_size
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, self.padding_idx)
        layers = [MHCDeepseekV3DecoderLayer(config, index) for index in range(config.num_hidden_layers)]
        self.layers = nn.ModuleList(layers)
        self._connect_layers()
        # Look the class up in its module, where Liger may have replaced it.
        self.norm = modeling_deepseek_v3.DeepseekV3RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.rotary_emb = DeepseekV3RotaryEmbedding(config)
        self.gradient_checkpointing = False
        self.post_init()


class MHCDeepseekV3ForCausalLM(DraftingHooks, StreamCausalLM, MHCDeepseekV3PreTrainedModel, DeepseekV3ForCausalLM):
    """`DeepseekV3ForCausalLM` with mHC. Generation, weight tying and the parallel plans are inherited.

    Args:
        config: An `MHCDeepseekV3Config`.
    """

    config: MHCDeepseekV3Config
    stock_class = DeepseekV3ForCausalLM
    _drafter_class = MtpDrafter

    def __init__(self, config: MHCDeepseekV3Config) -> None:
        super().__init__(config)
        self.model = MHCDeepseekV3Model(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        # Fork the RNG, so that a seed gives the same other weights with or without MTP blocks.
        with torch.random.fork_rng(devices=[]):
            blocks = [MHCDeepseekV3MtpBlock(config, depth) for depth in range(config.num_mtp_layers)]
        self.mtp = nn.ModuleList(blocks) if blocks else None
        self.post_init()

    def train(self, mode: bool = True) -> Any:
        if mode and self.mtp and self.config.mtp_loss_weight and is_from_liger(self.forward):
            raise ValueError(
                "Liger's fused loss has replaced this model's forward pass, and would leave the multi-token prediction "
                "block untrained. Pass fused_linear_cross_entropy=False to Liger, and skip_logits=True to the model."
            )
        return super().train(mode)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """As in Transformers. It keeps any multi-token prediction block, and `num_mtp_layers=1` adds a fresh one."""
        load = super().from_pretrained
        return load_with_blocks(load, MHCDeepseekV3Config, pretrained_model_name_or_path, *args, **kwargs)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        """Resizes the embeddings as in Transformers, with any copies that a multi-token prediction block has."""
        embedding = super().resize_token_embeddings(*args, **kwargs)
        block: Any
        for block in self.mtp or ():
            block.resize_copies(embedding, self.lm_head)
        return embedding


class MHCDeepseekV3ForSequenceClassification(GenericForSequenceClassification, MHCDeepseekV3PreTrainedModel):
    """Classifies a sequence by its last token that is not `config.pad_token_id`.

    Args:
        config: An `MHCDeepseekV3Config`, whose `num_labels` is the number of classes.
    """

    forward = with_stream_outputs(GenericForSequenceClassification.forward, MHCSequenceClassifierOutput)


class MHCDeepseekV3ForTokenClassification(GenericForTokenClassification, MHCDeepseekV3PreTrainedModel):
    """Classifies each token.

    Args:
        config: An `MHCDeepseekV3Config`, whose `num_labels` is the number of classes.
    """

    forward = with_stream_outputs(GenericForTokenClassification.forward, MHCTokenClassifierOutput)


for _auto_name, _model_class in {
    "AutoModel": MHCDeepseekV3Model,
    "AutoModelForCausalLM": MHCDeepseekV3ForCausalLM,
    "AutoModelForSequenceClassification": MHCDeepseekV3ForSequenceClassification,
    "AutoModelForTokenClassification": MHCDeepseekV3ForTokenClassification,
}.items():
    register_model(_auto_name, MHCDeepseekV3Config, _model_class)
    # Register under the class name too, since a stock checkpoint may be loaded with its stock config.
    load_experts_as("deepseek_v3", _model_class.__name__, also=xing_conversions())
