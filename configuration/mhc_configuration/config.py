"""`MHCDeepseekV3Config`."""

import dataclasses
import difflib
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from huggingface_hub.dataclasses import strict
from huggingface_hub.errors import StrictDataclassError
from transformers import DeepseekV3Config

from . import remote_code
from .checks import FORMAT_VERSION, check_connection_fields, check_deepseek_fields, check_format_version
from .presets import PRESETS

_Class = TypeVar("_Class", bound=type)

# What every Transformers config takes beside its fields.
_KEYWORDS = (
    "attn_implementation",
    "experts_implementation",
    "num_labels",
    "output_attentions",
    "rope_scaling",
    "rope_theta",
)


def _raises_value_errors(cls: _Class) -> _Class:
    """`strict` wraps each refusal in an exception of its own, which is no `ValueError`."""

    def unwrapping(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> None:
            try:
                method(*args, **kwargs)
            except StrictDataclassError as error:
                raise ValueError(str(error.__cause__ or error)) from None

        return call

    for name in ("__setattr__", "validate"):
        setattr(cls, name, unwrapping(getattr(cls, name)))
    return cls


@_raises_value_errors
@strict
class MHCDeepseekV3Config(DeepseekV3Config):
    """`DeepseekV3Config`'s fields, and those of the connection around each attention and each MLP or MoE.

    Args:
        hc_kind: "mhc", "hc", "lite", "identity", a registered constraint's name, or "residual" for stock DeepSeek-V3's
            single stream, which ignores the other `hc_` fields.
        hc_mult: The number of streams, from 1 to 8.
        hc_sinkhorn_iters: Sinkhorn rounds, from 1 to 100.
        hc_eps: Added to the read weights, to the softmax and to each of Sinkhorn's divisors.
        hc_scale_init: The first value of each connection's `scale`.
        hc_collapse: How the streams become one before the final norm: "mean", or DeepSeek-V4's "learned" head.
        mhc_format_version: The layout of the checkpoint. One newer than this release's is refused.
    """

    model_type = "mhc_deepseek_v3"

    num_key_value_heads: int | None = None  # Follows num_attention_heads, as latent attention requires.
    hc_kind: str = "mhc"
    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    hc_eps: float = 1e-6
    hc_scale_init: float | int = 0.01
    hc_collapse: str = "mean"
    mhc_format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        if self.n_group is None:
            self.n_group = self.topk_group = 1
        super().__post_init__(**kwargs)

    def validate_fields(self) -> None:
        """`strict` runs this after construction and before saving."""
        check_connection_fields(self)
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

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        # Here, because a model's own `save_pretrained` uploads before an override of it could add a file.
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, remote_code.FILE_NAME).write_text(remote_code.SOURCE, encoding="utf-8")
        self.auto_map = dict(remote_code.AUTO_MAP)
        super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Loading as remote code calls this, and saving would then copy single files out of the package."""

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # First, because a newer format may also hold values that this release would call mistakes.
        check_format_version(config_dict.get("mhc_format_version"))
        result: Any = super().from_dict(config_dict, **kwargs)
        # Transformers sets `from_pretrained`'s overrides after it has validated.
        (result[0] if isinstance(result, tuple) else result).validate()
        return result
