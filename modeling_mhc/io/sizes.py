"""A model's parameter counts, from its config alone."""

import copy
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM

from mhc_configuration.hc_fields import ModelConfig

from ..connections.base import is_connection_weight


class Sizes(NamedTuple):
    total: int
    active: int  # Those that one token is multiplied by, as the paper's Table 5 counts them.
    connections: int


def skeleton(config: ModelConfig, auto_class: Any = AutoModelForCausalLM) -> Any:
    """The model, with no memory behind its weights."""
    with torch.device("meta"):
        return auto_class.from_config(copy.deepcopy(config))


def count_parameters(model: Any) -> Sizes:
    config, sizes = model.config, {name: parameter.numel() for name, parameter in model.named_parameters()}
    idle = sum(
        parameter.numel() - parameter.numel() * config.num_experts_per_tok // len(parameter)
        for name, parameter in model.named_parameters()
        if ".experts." in name
    )
    looked_up = 0 if config.tie_word_embeddings else config.vocab_size * config.hidden_size
    total = sum(sizes.values())
    return Sizes(total, total - looked_up - idle, sum(sizes[name] for name in filter(is_connection_weight, sizes)))
