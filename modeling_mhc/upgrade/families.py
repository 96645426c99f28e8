"""Each upgraded family's classes. A decoder keeps its own forward pass, in which the layers now hand on streams."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.utils.generic import can_return_tuple

from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.upgraded import UPGRADED_CONFIGS

from ..base import StreamModel
from ..connections.collapse import mean_of
from ..hf_compat import change_class, load_experts_as, register_causal_lm
from ..loss import loss_without_logits
from ..model import StreamLayer, StreamPass
from ..moe import MOE_PARTS, FullPrecisionRouter
from ..outputs import (
    MHCCausalLMOutput,
    MHCModelOutput,
    MHCSequenceClassifierOutput,
    averaged_hidden_states,
    list_for_means,
)
from ..precision import as_input_of


class Family(NamedTuple):
    layer: Any
    decoder: Any
    causal_lm: Any
    classifier: Any


def _collapse(norm: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (as_input_of(norm, mean_of(*args)),)


def _adopt_moe(moe: Any) -> None:
    """A part that a quantiser has replaced is left to it."""
    for part in (moe.gate, moe.experts):
        if type(part) in MOE_PARTS:
            change_class(part, MOE_PARTS[type(part)])
    if isinstance(moe.gate, FullPrecisionRouter):
        moe.gate.to(torch.promote_types(moe.gate.weight.dtype, torch.float32))


def connect_decoder(decoder: Any, family: Family) -> None:
    change_class(decoder, family.decoder)
    for index, layer in enumerate(decoder.layers):
        change_class(layer, family.layer)
        layer.add_connections(decoder.config, index)
        if hasattr(layer.mlp, "experts"):
            _adopt_moe(layer.mlp)
    decoder.norm.register_forward_pre_hook(_collapse)


class UpgradedModel(StreamModel):
    def post_init(self) -> None:
        """The stock constructor calls it last."""
        self.config.validate_fields()  # It may have been edited since it was made.
        if not isinstance(self.base_model.layers[0], StreamLayer):  # A classifier builds our decoder by itself.
            connect_decoder(self.base_model, FAMILY_CLASSES[self.config.model_type.removeprefix("mhc_")])
        super().post_init()
        self.base_model.declare_connections()


def _without_logits(
    model: Any, run: Callable[..., Any], shared: StreamPass, labels: Tensor | None = None, **kwargs: Any
) -> MHCCausalLMOutput:
    """The stock head has to make some logits, so it makes the last token's."""
    fields = dict(run(**kwargs | {"logits_to_keep": 1}).items())
    assert shared.last_hidden_state is not None
    loss = loss_without_logits(model.lm_head, shared.last_hidden_state, labels, **kwargs)
    if "aux_loss" in fields:
        loss = loss + model.router_aux_loss_coef * fields["aux_loss"].to(loss.device)
    del fields["logits"]
    return MHCCausalLMOutput(loss=loss, **fields)


def _with_streams(stock_forward: Callable[..., Any], output_class: type) -> Any:
    @wraps(stock_forward)  # Trainer and `generate` read its signature.
    @can_return_tuple
    def forward(
        self: Any, *args: Any, output_hc_streams: bool = False, output_hc_maps: bool = False, **kwargs: Any
    ) -> Any:
        if "stream_pass" in kwargs:  # A head has called its decoder.
            decoded = stock_forward(self, *args, return_dict=True, **kwargs)
            kwargs["stream_pass"].last_hidden_state = decoded.last_hidden_state
            return decoded
        decoder = self.base_model
        means = list_for_means(self.config, kwargs)
        shared = StreamPass(
            decoder.recompute_block_size, output_hc_streams, output_hc_maps, decoder.stream_dtype, means
        )
        run = partial(stock_forward, self, *args, stream_pass=shared, return_dict=True)
        if output_class is MHCCausalLMOutput and kwargs.pop("skip_logits", False):
            output = _without_logits(self, run, shared, **kwargs)
        else:
            output = run(**kwargs)
        return output_class(**averaged_hidden_states(output, means), **shared.finish())

    return forward


def _family(config: ModelConfig) -> Family:
    stock_type = config.model_type.removeprefix("mhc_")
    stem = config.__name__.removeprefix("MHC").removesuffix("Config")
    module = getattr(getattr(transformers.models, stock_type), f"modeling_{stock_type}")

    def subclass(part: str, first_base: type, output_class: type | None = None) -> Any:
        stock = getattr(module, stem + part)
        members = (
            {"config_class": config, "forward": _with_streams(stock.forward, output_class)} if output_class else {}
        )
        return type(f"MHC{stem}{part}", (first_base, stock), members | {"__module__": __name__})

    family = Family(
        subclass("DecoderLayer", StreamLayer),
        subclass("Model", UpgradedModel, MHCModelOutput),
        subclass("ForCausalLM", UpgradedModel, MHCCausalLMOutput),
        subclass("ForSequenceClassification", UpgradedModel, MHCSequenceClassifierOutput),
    )
    transformers.AutoModel.register(config, family.decoder)
    register_causal_lm(config, family.causal_lm)
    transformers.AutoModelForSequenceClassification.register(config, family.classifier)
    load_experts_as(stock_type)
    globals().update({each.__name__: each for each in (config, *family)})  # A checkpoint's code imports them by name.
    return family


FAMILY_CLASSES = {config.model_type.removeprefix("mhc_"): _family(config) for config in UPGRADED_CONFIGS}
