"""A model's parameter counts, from its config alone."""

import copy
from typing import Any, NamedTuple

import torch
import transformers
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.mtp import is_mtp_weight

from ..balancing import ROUTING_BIAS
from ..connections.base import is_connection_weight

_HEADS = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


class Sizes(NamedTuple):
    total: int
    active: int  # Parameters used per token, counted as in the paper's Table 5.
    connections: int
    # Extra parameters per token that multi-token prediction uses in training, including its passes through the head.
    active_in_mtp: int


def language_model_class(config: ModelConfig, keeps_towers: bool = True) -> Any:
    """Returns the Auto class that builds this config with a language-model head, or None if there is none.

    Without `keeps_towers`, a multimodal model loses its vision tower if Transformers has a class without one.
    """
    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and (keeps_towers or not is_causal):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM if is_causal else None


def skeleton(config: ModelConfig, auto_class: Any = None) -> Any:
    """Returns the model on the meta device. By default it has a language-model head."""
    with torch.device("meta"):
        return (auto_class or language_model_class(config)).from_config(copy.deepcopy(config))


def tower_names(model: Any) -> list[str]:
    """Returns the names of the modules beside a multimodal model's text decoder, such as its vision tower."""
    base, decoder = model.base_model, model.get_decoder()
    return [name for name, child in base.named_children() if child is not decoder] if base is not decoder else []


def saved_auto_class(config: ModelConfig) -> Any:
    """Returns the Auto class of the task head that a checkpoint was saved with."""
    saved_class = (getattr(config, "architectures", None) or [_HEADS[0]])[0]
    unknown = _HEADS[0] if "For" in saved_class else ""  # Every class name has "For" in it, except a bare decoder's.
    return getattr(transformers, "AutoModel" + next(filter(saved_class.endswith, _HEADS), unknown))


def count_parameters(model: Any) -> Sizes:
    # A routing bias multiplies nothing, so it counts only in the total.
    weights = {name: weight for name, weight in model.named_parameters() if not name.endswith(ROUTING_BIAS)}
    # Text does not go through a vision or audio tower.
    towers = tuple(f"{model.base_model_prefix}.{name}." for name in tower_names(model))
    weights = {name: weight for name, weight in weights.items() if not name.startswith(towers)}
    config, sizes = model.config.get_text_config(), {name: weight.numel() for name, weight in weights.items()}
    used = sizes | {
        name: parameter.numel() * config.num_experts_per_tok // len(parameter)
        for name, parameter in weights.items()
        if ".experts." in name
    }
    table, in_mtp = config.vocab_size * config.hidden_size, sum(used[name] for name in filter(is_mtp_weight, used))
    heads = len(getattr(model, "mtp", None) or ()) * (1 - len(getattr(config, "mtp_copies", None) or ()))
    return Sizes(
        total=sum(weight.numel() for weight in model.parameters()),
        active=sum(used.values()) - in_mtp - (0 if model.all_tied_weights_keys else table),
        connections=sum(sizes[name] for name in filter(is_connection_weight, sizes)),
        active_in_mtp=in_mtp + heads * table,
    )
