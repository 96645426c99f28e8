"""Stock decoders with connections. They keep their own forward pass, in which the layers now hand on streams."""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.utils.generic import can_return_tuple

from mhc_configuration.retrofits import (
    MHCLlamaConfig,
    MHCMistralConfig,
    MHCQwen2Config,
    MHCQwen3Config,
    MHCQwen3MoeConfig,
)

from .collapse import mean_of
from .layer import StreamLayer, StreamPass
from .moe import MHCQwen3MoeExperts, MHCQwen3MoeTopKRouter
from .outputs import MHCCausalLMOutput, MHCModelOutput, averaged_hidden_states
from .precision import as_input_of
from .pretrained import StreamModel, change_class, load_experts_as


class Family(NamedTuple):
    layer: Any
    decoder: Any
    causal_lm: Any


FAMILIES: dict[str, Family] = {}  # By the stock model_type.


def _collapse(norm: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (as_input_of(norm, mean_of(*args)),)


def _adopt_moe(moe: Any) -> None:
    """A part that a quantiser has replaced is left to it."""
    for part, ours in ((moe.gate, MHCQwen3MoeTopKRouter), (moe.experts, MHCQwen3MoeExperts)):
        if type(part) is ours.__bases__[-1]:
            change_class(part, ours)
    if isinstance(moe.gate, MHCQwen3MoeTopKRouter):
        moe.gate.to(torch.promote_types(moe.gate.weight.dtype, torch.float32))


def connect_decoder(decoder: Any, family: Family) -> None:
    change_class(decoder, family.decoder)
    for index, layer in enumerate(decoder.layers):
        change_class(layer, family.layer)
        layer.add_connections(decoder.config, index)
        if hasattr(layer.mlp, "experts"):
            _adopt_moe(layer.mlp)
    decoder.norm.register_forward_pre_hook(_collapse)


class RetrofitModel(StreamModel):
    def post_init(self) -> None:
        """The stock constructor calls it last."""
        self.config.validate_fields()  # It may have been edited since it was made.
        connect_decoder(self.base_model, FAMILIES[self.config.model_type.removeprefix("mhc_")])
        super().post_init()
        self.base_model.declare_connections()


def _with_streams(stock_forward: Callable[..., Any], output_class: type) -> Any:
    @wraps(stock_forward)  # Trainer and `generate` read its signature.
    @can_return_tuple
    def forward(
        self: Any, *args: Any, output_hc_streams: bool = False, output_hc_maps: bool = False, **kwargs: Any
    ) -> Any:
        if "stream_pass" in kwargs:  # A head has called its decoder.
            return stock_forward(self, *args, return_dict=True, **kwargs)
        decoder = self.base_model
        shared = StreamPass(decoder.recompute_block_size, output_hc_streams, output_hc_maps, decoder.stream_dtype)
        output = stock_forward(self, *args, stream_pass=shared, return_dict=True, **kwargs)
        return output_class(**averaged_hidden_states(output), **shared.finish())

    return forward


def _family(config: Any) -> Family:
    stock_type, stem = (
        config.model_type.removeprefix("mhc_"),
        config.__name__.removeprefix("MHC").removesuffix("Config"),
    )
    module = getattr(getattr(transformers.models, stock_type), f"modeling_{stock_type}")

    def subclass(part: str, first_base: type, output_class: type | None = None) -> Any:
        stock = getattr(module, stem + part)
        members = (
            {"config_class": config, "forward": _with_streams(stock.forward, output_class)} if output_class else {}
        )
        return type(f"MHC{stem}{part}", (first_base, stock), members | {"__module__": __name__})

    family = FAMILIES[stock_type] = Family(
        subclass("DecoderLayer", StreamLayer),
        subclass("Model", RetrofitModel, MHCModelOutput),
        subclass("ForCausalLM", RetrofitModel, MHCCausalLMOutput),
    )
    transformers.AutoModel.register(config, family.decoder)
    transformers.AutoModelForCausalLM.register(config, family.causal_lm)
    load_experts_as(stock_type)
    return family


MHCLlamaDecoderLayer, MHCLlamaModel, MHCLlamaForCausalLM = _family(MHCLlamaConfig)
MHCMistralDecoderLayer, MHCMistralModel, MHCMistralForCausalLM = _family(MHCMistralConfig)
MHCQwen2DecoderLayer, MHCQwen2Model, MHCQwen2ForCausalLM = _family(MHCQwen2Config)
MHCQwen3DecoderLayer, MHCQwen3Model, MHCQwen3ForCausalLM = _family(MHCQwen3Config)
MHCQwen3MoeDecoderLayer, MHCQwen3MoeModel, MHCQwen3MoeForCausalLM = _family(MHCQwen3MoeConfig)
