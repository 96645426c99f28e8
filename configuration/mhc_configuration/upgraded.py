"""The table of families that can be upgraded, and their configs: MHCLlamaConfig and its like."""

from typing import Any, NamedTuple

from transformers import (
    Gemma3TextConfig,
    LlamaConfig,
    MistralConfig,
    MixtralConfig,
    Olmo2Config,
    Phi3Config,
    PreTrainedConfig,
    Qwen2Config,
    Qwen3Config,
    Qwen3MoeConfig,
    SmolLM3Config,
)

from .deepseek_v3 import MHCDeepseekV3Config
from .hc_fields import ConnectionFields, ModelConfig, checked


class Branches(NamedTuple):
    """What a layer adds to its residual stream: for each sublayer, the names of the modules that it runs in turn."""

    attention: tuple[str, ...] = ("input_layernorm", "self_attn")
    feed_forward: tuple[str, ...] = ("post_attention_layernorm", "mlp")


# A dense decoder needs only its row. One with experts needs its parts in `modeling_mhc/moe.py` too.
FAMILIES: dict[type[PreTrainedConfig], Branches] = {
    LlamaConfig: Branches(),
    MistralConfig: Branches(),
    MixtralConfig: Branches(),
    Qwen2Config: Branches(),
    Qwen3Config: Branches(),
    Qwen3MoeConfig: Branches(),
    SmolLM3Config: Branches(),
    Phi3Config: Branches(
        ("input_layernorm", "self_attn", "resid_attn_dropout"), ("post_attention_layernorm", "mlp", "resid_mlp_dropout")
    ),
    Gemma3TextConfig: Branches(
        ("input_layernorm", "self_attn", "post_attention_layernorm"),
        ("pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm"),
    ),
    Olmo2Config: Branches(("self_attn", "post_attention_layernorm"), ("mlp", "post_feedforward_layernorm")),
}


def expert_width_field(config: ModelConfig) -> str:
    """Empty for a dense model."""
    if not hasattr(config, "num_experts_per_tok"):
        return ""
    return "moe_intermediate_size" if hasattr(config, "moe_intermediate_size") else "intermediate_size"


class UpgradedFields(ConnectionFields):
    def validate_fields(self) -> None:
        super().validate_fields()
        if self.hc_collapse != "mean":
            raise ValueError(f"hc_collapse must be mean for {self.model_type}; got {self.hc_collapse!r}.")


def _with_connections(stock: type[PreTrainedConfig]) -> type:
    name, members = f"MHC{stock.__name__}", {"model_type": f"mhc_{stock.model_type}", "__module__": __name__}
    globals()[name] = config_class = checked(type(name, (UpgradedFields, stock), members))  # Where pickle looks.
    return config_class


UPGRADED_CONFIGS: list[ModelConfig] = list(map(_with_connections, FAMILIES))
CONFIGS: dict[str, ModelConfig] = {each.model_type: each for each in (MHCDeepseekV3Config, *UPGRADED_CONFIGS)}


def like_stock(table: dict[str, Any]) -> None:
    """Gives each of our model types the entry that its stock one has in another library's table."""
    table |= {ours: table[stock] for ours in CONFIGS if (stock := ours.removeprefix("mhc_")) in table}
