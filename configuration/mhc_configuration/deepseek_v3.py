"""`MHCDeepseekV3Config`."""

import dataclasses
import difflib
from typing import Any, Self

from transformers import DeepseekV3Config

from .checks import BALANCING_FIELDS, check_deepseek_fields
from .hc_fields import ConnectionFields, checked
from .presets import PRESETS

# What every Transformers config takes beside its fields.
_KEYWORDS = (
    "attn_implementation",
    "experts_implementation",
    "num_labels",
    "output_attentions",
    "rope_scaling",
    "rope_theta",
)


@checked
class MHCDeepseekV3Config(ConnectionFields, DeepseekV3Config):
    """`DeepseekV3Config`'s fields, and those of the connection around each attention and each MLP or MoE.

    In training, the model balances its experts by itself. A stored config that lacks these two fields has 0 for both.

    Args:
        bias_update_rate: How far each expert's routing bias moves towards an even load, at each optimizer step.
        sequence_loss_weight: Of the sequence-wise balance loss, which enters the gradient of `loss` but not its value.
    """

    model_type = "mhc_deepseek_v3"

    num_key_value_heads: int | None = None  # Follows num_attention_heads, as latent attention requires.
    bias_update_rate: float | int = 0.001
    sequence_loss_weight: float | int = 1e-4

    def __post_init__(self, **kwargs: Any) -> None:
        if self.n_group is None:
            self.n_group = self.topk_group = 1
        super().__post_init__(**kwargs)

    def validate_fields(self) -> None:
        super().validate_fields()
        check_deepseek_fields(self)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        return super().from_dict(dict.fromkeys(BALANCING_FIELDS, 0.0) | config_dict, **kwargs)

    @classmethod
    def from_preset(cls, name: str, /, **overrides: Any) -> Self:
        """The preset "tiny", "deep", "small", "3b", "9b", "27b" or "3b-1t", with any fields overridden."""
        if name not in PRESETS:
            raise ValueError(f"preset must be one of {', '.join(PRESETS)}; got {name!r}.")
        known = [field.name for field in dataclasses.fields(cls)] + list(_KEYWORDS)
        for key in overrides:
            if key not in known:
                nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
                raise ValueError(f"{key} is not a field of {cls.__name__}. The nearest is {nearest}.")
        return cls(**PRESETS[name] | overrides)
