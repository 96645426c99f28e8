"""The configs of the families that can be upgraded."""

from typing import Any

from transformers import (
    Gemma3TextConfig,
    LlamaConfig,
    MistralConfig,
    MixtralConfig,
    Olmo2Config,
    Phi3Config,
    Qwen2Config,
    Qwen3Config,
    Qwen3MoeConfig,
    SmolLM3Config,
)

from .deepseek_v3 import MHCDeepseekV3Config
from .hc_fields import ConnectionFields, ModelConfig, checked


def expert_width_field(config: ModelConfig) -> str:
    """Returns the name of the field that holds an expert's width, or "" for a dense model."""
    if not hasattr(config, "num_experts_per_tok"):
        return ""
    return "moe_intermediate_size" if hasattr(config, "moe_intermediate_size") else "intermediate_size"


class UpgradedFields(ConnectionFields):
    def validate_fields(self) -> None:
        super().validate_fields()
        if self.hc_collapse != "mean":
            raise ValueError(f"hc_collapse must be mean for {self.model_type}; got {self.hc_collapse!r}.")


@checked
class MHCLlamaConfig(UpgradedFields, LlamaConfig):
    model_type = "mhc_llama"


@checked
class MHCMistralConfig(UpgradedFields, MistralConfig):
    model_type = "mhc_mistral"


@checked
class MHCMixtralConfig(UpgradedFields, MixtralConfig):
    model_type = "mhc_mixtral"


@checked
class MHCQwen2Config(UpgradedFields, Qwen2Config):
    model_type = "mhc_qwen2"


@checked
class MHCQwen3Config(UpgradedFields, Qwen3Config):
    model_type = "mhc_qwen3"


@checked
class MHCQwen3MoeConfig(UpgradedFields, Qwen3MoeConfig):
    model_type = "mhc_qwen3_moe"


@checked
class MHCSmolLM3Config(UpgradedFields, SmolLM3Config):
    model_type = "mhc_smollm3"


@checked
class MHCPhi3Config(UpgradedFields, Phi3Config):
    model_type = "mhc_phi3"


@checked
class MHCGemma3TextConfig(UpgradedFields, Gemma3TextConfig):
    model_type = "mhc_gemma3_text"


@checked
class MHCOlmo2Config(UpgradedFields, Olmo2Config):
    model_type = "mhc_olmo2"


UPGRADED_CONFIGS: list[ModelConfig] = UpgradedFields.__subclasses__()
CONFIGS: dict[str, ModelConfig] = {each.model_type: each for each in (MHCDeepseekV3Config, *UPGRADED_CONFIGS)}


def like_stock(table: dict[str, Any]) -> None:
    """Maps each of our model types to the entry that its stock type has in another library's table."""
    table |= {ours: table[stock] for ours in CONFIGS if (stock := ours.removeprefix("mhc_")) in table}
