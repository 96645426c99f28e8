"""`add_hyper_connections`: upgrades a model that is loaded."""

import copy
import dataclasses
import itertools
from typing import Any, TypeVar

import torch
from torch import nn

from mhc_configuration.hc_fields import ConnectionFields, ModelConfig

from ..connections.base import StreamConnection
from ..connections.residual import ResidualConnection
from ..hf_compat import change_class, was_loaded_on_its_own
from ..layers.trial import check_upgrade
from .families import FAMILY_CLASSES, Family, connect_decoder
from .layer_checks import check_class, check_same_decoder, check_same_forward, stock_class

_Model = TypeVar("_Model", bound=nn.Module)


def add_hyper_connections(model: _Model, **fields: Any) -> _Model:
    """Adds connections to a loaded model, such as a Llama, in place. The model still computes the same function.

    A model that is refused is left unchanged.

    Args:
        model: A Transformers model of a supported family, with any task head or none.
        fields: The config's `hc_` fields, such as `hc_mult=2`.

    Returns:
        The same model.
    """
    stock: Any = model
    family = _family_of(stock)
    if stock is stock.base_model and not was_loaded_on_its_own(stock):
        # A decoder has no link to the model that holds it, so that model cannot be upgraded with it.
        raise ValueError(
            f"This {type(stock).__name__} may be the decoder of a model with a head, which would then be saved without "
            "its connections. Pass that whole model, or a decoder that AutoModel.from_pretrained has returned."
        )
    config = _config_for(stock.config, family, fields)
    _check_layers(stock, family)
    check_upgrade(config)

    old_config, decoder = stock.config, stock.base_model
    for module in stock.modules():
        if getattr(module, "config", None) is old_config:
            module.config = config
    if stock is not decoder:
        change_class(stock, next(head for head in family.models.values() if stock_class(head) is type(stock)))
    connect_decoder(decoder, family)
    for layer in decoder.layers:
        weight = layer.post_attention_layernorm.weight
        for connection in (layer.attn_hc, layer.ffn_hc):
            connection.to(weight.device, torch.promote_types(weight.dtype, torch.float32)).train(layer.training)
            if isinstance(connection, StreamConnection):
                connection.load_state_dict(connection.initial_values(exact=True))
    decoder.hc_head.to(decoder.norm.weight.device)
    for each in (stock, decoder):
        each.declare_connections()
        each.forget_source()
    return model


def _family_of(model: Any) -> Family:
    name = type(model).__name__
    if isinstance(getattr(model, "config", None), ConnectionFields):
        raise ValueError(f"This {name} already has hyper-connections.")
    for family in FAMILY_CLASSES.values():
        if type(model) in map(stock_class, family.models.values()):
            return family
    raise ValueError(
        f"add_hyper_connections takes the decoder or any task head of "
        f"{', '.join(FAMILY_CLASSES)}; got {name}. Add any adapter afterwards. "
        "For DeepSeek-V3, use MHCDeepseekV3ForCausalLM.from_pretrained."
    )


def _config_for(stock_config: ModelConfig, family: Family, fields: dict[str, Any]) -> Any:
    """Returns the upgraded config as a copy, since other models may share the stock one."""
    defaults = {field.name: field.default for field in dataclasses.fields(ConnectionFields)}
    for key in fields.keys() - defaults.keys():
        raise ValueError(f"{key} is not one of {', '.join(name for name in defaults if name.startswith('hc_'))}.")
    config = copy.deepcopy(stock_config)
    config.__class__ = family.decoder.config_class
    vars(config).pop("model_type", None)
    config.update(defaults | fields)
    config.validate()
    return config


def _check_layers(model: Any, family: Family) -> None:
    check_class(model, [type(model)])
    check_class(model.base_model, [stock_class(family.decoder)])
    parts = {name for name, _ in model.base_model.layers[0].named_children()}
    for layer in model.base_model.layers:
        check_class(layer, [stock_class(family.layer)], parts)
        if layer.post_attention_layernorm.weight.is_meta:
            raise ValueError("This model's weights are offloaded or not loaded. Use `mhc upgrade` on its checkpoint.")
    plain: dict[str, Any] = {"attn_hc": ResidualConnection(), "ffn_hc": ResidualConnection()}
    plain["kind"] = ResidualConnection
    # These functions do not commute, so applying them in another order changes the result.
    others = sorted(parts - {"self_attn", "mlp"})
    around = dict(zip(others, itertools.cycle((torch.tanh, torch.sigmoid, torch.atan, torch.exp))))
    state = {"gradient_checkpointing": False, "training": False}
    check_same_forward(family.layer, (1, 3, 1, 8), plain | state | around)
    check_same_decoder(family.decoder, model.base_model)
