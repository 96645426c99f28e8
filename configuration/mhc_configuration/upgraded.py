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


class Around(NamedTuple):
    """The names of the modules that a layer runs before and after `self_attn` and `mlp`. Those before are RMSNorms."""

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    gain_offset: float = 0.0  # What a norm adds to its weight.

    @property
    def names(self) -> set[str]:
        return {name for name in self[:4] if isinstance(name, str)}


_POST_NORMS: dict[str, Any] = {"after_attention": "post_attention_layernorm", "after_mlp": "post_feedforward_layernorm"}

# A dense decoder needs only its row. One with experts needs its parts in `modeling_mhc/moe.py` too.
FAMILIES: dict[type[PreTrainedConfig], Around] = {
    LlamaConfig: Around(),
    MistralConfig: Around(),
    MixtralConfig: Around(),
    Qwen2Config: Around(),
    Qwen3Config: Around(),
    Qwen3MoeConfig: Around(),
    SmolLM3Config: Around(),
    Phi3Config: Around(after_attention="resid_attn_dropout", after_mlp="resid_mlp_dropout"),
    Gemma3TextConfig: Around(before_mlp="pre_feedforward_layernorm", gain_offset=1.0, **_POST_NORMS),
    Olmo2Config: Around(before_attention=None, before_mlp=None, **_POST_NORMS),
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
