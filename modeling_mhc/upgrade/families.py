"""Each upgraded family's classes. A decoder keeps its own forward pass, in which the layers now hand on streams."""

from collections.abc import Callable
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any, NamedTuple

import transformers
from torch import Tensor, nn
from transformers.utils.generic import can_return_tuple

from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.heads import stock_class_names
from mhc_configuration.upgraded import UPGRADED_CONFIGS

from ..base import StreamModel
from ..connections import build_head
from ..connections.protocol import Shown
from ..hf_compat import change_class, load_experts_as, register_model, yields_to_patches_of
from ..layers.forward_pass import ForwardPass
from ..loss import loss_without_logits
from ..model import StreamLayer
from ..outputs import (
    OUTPUTS,
    MHCCausalLMOutput,
    averaged_hidden_states,
    list_for_means,
)
from ..precision import as_input_of
from .layers import LAYERS


class Family(NamedTuple):
    layer: Any
    models: dict[str, Any]  # By the name of the Auto class.

    @property
    def decoder(self) -> Any:
        return self.models["AutoModel"]


def _collapse(decoder: Any, norm: nn.Module, args: tuple[Shown]) -> tuple[Tensor]:
    return (as_input_of(norm, decoder.hc_head(args[0])),)


def connect_decoder(decoder: Any, family: Family) -> None:
    change_class(decoder, family.decoder)
    for index, layer in enumerate(decoder.layers):
        change_class(layer, family.layer)
        layer.add_connections(decoder.config, index)
    decoder.hc_head = build_head(decoder.config, decoder.layers[0].attn_hc)
    # PEFT may wrap a head that has weights, so that is looked up at each call. The cycle would delay `del model`.
    owner = decoder if list(decoder.hc_head.parameters()) else SimpleNamespace(hc_head=decoder.hc_head)
    decoder.norm.register_forward_pre_hook(partial(_collapse, owner))


class UpgradedModel(StreamModel):
    def post_init(self) -> None:
        """The stock constructor calls it last."""
        self.config.validate_fields()  # It may have been edited since it was made.
        if not isinstance(self.base_model.layers[0], StreamLayer):  # Most heads build our decoder by itself.
            connect_decoder(self.base_model, FAMILY_CLASSES[self.config.model_type.removeprefix("mhc_")])
        super().post_init()
        self.base_model.declare_connections()


def _without_logits(
    model: Any, run: Callable[..., Any], shared: ForwardPass, labels: Tensor | None = None, **kwargs: Any
) -> MHCCausalLMOutput:
    """The stock head has to make some logits, so it makes the last token's."""
    if getattr(model.config, "final_logit_softcapping", None):
        raise ValueError("skip_logits cannot apply final_logit_softcapping.")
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
        if "this_pass" in kwargs:  # A head has called its decoder.
            decoded = stock_forward(self, *args, return_dict=True, **kwargs)
            kwargs["this_pass"].last_hidden_state = decoded.last_hidden_state
            return decoded
        decoder = self.base_model
        means = list_for_means(self.config, kwargs)
        layers = list(decoder.layers)[: self.config.num_hidden_layers]
        shared = ForwardPass(
            layers, decoder.recompute_block_size, decoder.stream_dtype, output_hc_streams, output_hc_maps, means
        )
        run = partial(stock_forward, self, *args, this_pass=shared, return_dict=True)
        if output_class is MHCCausalLMOutput and kwargs.pop("skip_logits", False):
            output = _without_logits(self, run, shared, **kwargs)
        else:
            output = run(**kwargs)
        return output_class(**averaged_hidden_states(output, means), **shared.finish())

    return forward


def _family(config: ModelConfig) -> Family:
    """The classes are made and not written out, since the heads that a family has depend on Transformers' version."""
    models = {}
    for auto, name in stock_class_names(config.model_type).items():
        stock = getattr(transformers, name)
        forward = yields_to_patches_of(stock)(_with_streams(stock.forward, OUTPUTS[auto]))
        members = {"config_class": config, "forward": forward, "__module__": __name__}
        # Pickle and a checkpoint's code look it up by name.
        models[auto] = globals()[f"MHC{name}"] = type(f"MHC{name}", (UpgradedModel, stock), members)
        register_model(auto, config, models[auto])
    load_experts_as(config.model_type.removeprefix("mhc_"))
    return Family(LAYERS[config.model_type], models)


FAMILY_CLASSES = {config.model_type.removeprefix("mhc_"): _family(config) for config in UPGRADED_CONFIGS}
