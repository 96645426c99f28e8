"""`MHCDeepseekV3Config`."""

import dataclasses
import difflib
from typing import Any, Self

from transformers import DeepseekV3Config

from .checks import check_deepseek_fields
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
    """`DeepseekV3Config`'s fields, and those of the connection around each attention and each MLP or MoE."""

    model_type = "mhc_deepseek_v3"

    num_key_value_heads: int | None = None  # Follows num_attention_heads, as latent attention requires.

    def __post_init__(self, **kwargs: Any) -> None:
        if self.n_group is None:
            self.n_group = self.topk_group = 1
        super().__post_init__(**kwargs)

    def validate_fields(self) -> None:
        super().validate_fields()
        check_deepseek_fields(self)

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
