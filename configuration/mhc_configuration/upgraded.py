"""The table of families that can be upgraded, and their configs: MHCLlamaConfig and its like."""

from transformers import LlamaConfig, MistralConfig, PreTrainedConfig, Qwen2Config, Qwen3Config, Qwen3MoeConfig

from .deepseek_v3 import MHCDeepseekV3Config
from .hc_fields import ConnectionFields, ModelConfig, checked

# A dense decoder of pre-norm layers needs only its row. One with experts needs its parts in `modeling_mhc/moe.py` too.
FAMILIES = [
    LlamaConfig,
    MistralConfig,
    Qwen2Config,
    Qwen3Config,
    Qwen3MoeConfig,
]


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
