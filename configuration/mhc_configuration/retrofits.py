"""The configs of stock models that have been given connections."""

from typing import Any

from transformers import LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config, Qwen3MoeConfig

from .config import MHCDeepseekV3Config
from .connections import ConnectionFields, checked


class RetrofitFields(ConnectionFields):
    def validate_fields(self) -> None:
        super().validate_fields()
        if self.hc_collapse != "mean":
            raise ValueError(f"hc_collapse must be mean for {self.model_type}; got {self.hc_collapse!r}.")


@checked
class MHCLlamaConfig(RetrofitFields, LlamaConfig):
    model_type = "mhc_llama"


@checked
class MHCMistralConfig(RetrofitFields, MistralConfig):
    model_type = "mhc_mistral"


@checked
class MHCQwen2Config(RetrofitFields, Qwen2Config):
    model_type = "mhc_qwen2"


@checked
class MHCQwen3Config(RetrofitFields, Qwen3Config):
    model_type = "mhc_qwen3"


@checked
class MHCQwen3MoeConfig(RetrofitFields, Qwen3MoeConfig):
    model_type = "mhc_qwen3_moe"


CONFIGS: dict[str, Any] = {
    config.model_type: config
    for config in (
        MHCDeepseekV3Config,
        MHCLlamaConfig,
        MHCMistralConfig,
        MHCQwen2Config,
        MHCQwen3Config,
        MHCQwen3MoeConfig,
    )
}
