"""Makes sure that routers learn in `mhc train`, by the balance loss of Mixtral and Qwen3-MoE and by two checks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.hc_fields import ModelConfig
from modeling_mhc.balancing import switch_loss


def has_switch_loss(config: ModelConfig) -> bool:
    """Returns whether the run trains with the balance loss of Mixtral and Qwen3-MoE."""
    is_on = getattr(config, "output_router_logits", False) and getattr(config, "router_aux_loss_coef", 0)
    return bool(is_on) and not isinstance(config, MHCDeepseekV3Config)


def mean_switch_loss(router_logits: Sequence[Tensor], top_k: int, is_token: Tensor) -> Tensor:
    """Returns the mean of that loss over the layers and the sequences. `is_token` is False for padding.

    Transformers pools the loads of all layers, so two that overload different experts cancel out. It also pools the
    sequences of a micro-batch, so its loss depends on how a batch is split.
    """
    losses = [switch_loss(logits, top_k, is_token) for logits in router_logits]
    return torch.stack(losses).mean() if losses else is_token.new_zeros((), dtype=torch.float32)


def check_router_can_learn(config: ModelConfig) -> None:
    """Refuses to normalise a token's only expert weight, which would leave the router with no gradient."""
    if getattr(config, "num_experts_per_tok", None) == 1 and getattr(config, "norm_topk_prob", True):
        remedy = ", or pass --norm-topk-prob false" if hasattr(config, "norm_topk_prob") else ""
        raise ValueError(
            "With num_experts_per_tok=1, this model normalises the chosen expert's weight to 1, so its routers cannot "
            f"learn. Choose 2 or more{remedy}."
        )


def check_switch_loss_has_gradient(config: ModelConfig, checkpointing_options: dict[str, object] | None) -> None:
    if has_switch_loss(config) and (checkpointing_options or {}).get("use_reentrant"):
        raise ValueError(
            "Reentrant checkpointing would give the routers' balance loss no gradient. Unset use_reentrant."
        )
