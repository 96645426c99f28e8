"""Defines `MHCDeepseekV3Config`."""

import dataclasses
import difflib
from typing import Any, Self

from transformers import DeepseekV3Config

from .checks import BALANCING_FIELDS, check_deepseek_fields
from .hc_fields import ConnectionFields, checked
from .mtp import STORED_COUNT, with_mtp_fields_from_weights
from .presets import PRESETS
from .xing import XING, from_xing

# Every Transformers config accepts these keywords in addition to its fields.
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
    """The config of our DeepSeek-V3. It has the fields of `DeepseekV3Config`, and those below.

    In training, each routing bias is given its expert's excess load as a gradient, so an ordinary optimizer step evens
    out the load. For DeepSeek's exact rule, add an `ExpertBalancer`. A checkpoint without `bias_update_rate` and
    `sequence_loss_weight`, such as a stock DeepSeek-V3, loads with balancing off.

    Args:
        norm_topk_prob: Whether a token's expert weights are divided by their sum. By default they are, unless
            `num_experts_per_tok` is 1: a single weight would always be 1, and the router could not learn.
        bias_update_rate: How far `ExpertBalancer` moves each expert's routing bias in one step. At any value above 0
            the biases are parameters, which the optimizer moves if there is no balancer. At 0 only a balancer
            moves them.
        sequence_loss_weight: The weight of the sequence-wise balance loss. It affects the gradients, but is not
            included in the returned `loss`.
        num_mtp_layers: The number of multi-token prediction (MTP) blocks. The first predicts two tokens ahead.
        mtp_loss_weight: The weight of their loss, which `loss` includes in training.
        mtp_form: "streams", DeepSeek-V4's block and the default, or "plain", that of DeepSeek-V3 and Xing4.0.
        mtp_copies: The weights that a plain MTP block keeps apart from the model's, as a list of "embed_tokens" and
            "shared_head.head". By default it shares both.
    """

    model_type = "mhc_deepseek_v3"

    num_key_value_heads: int | None = None  # It defaults to num_attention_heads, as latent attention requires.
    norm_topk_prob: bool | None = None
    bias_update_rate: float | int = 0.001
    sequence_loss_weight: float | int = 1e-4
    num_mtp_layers: int = 0
    mtp_loss_weight: float | int = 0.3
    mtp_form: str | None = None
    mtp_copies: list[str] | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if self.n_group is None:
            self.n_group = self.topk_group = 1
        if self.norm_topk_prob is None:
            self.norm_topk_prob = self.num_experts_per_tok != 1
        if self.num_mtp_layers:  # Otherwise num_nextn_predict_layers, its name in config.json, would override it.
            kwargs.pop(STORED_COUNT, None)
        super().__post_init__(**kwargs)

    def validate_fields(self) -> None:
        super().validate_fields()
        check_deepseek_fields(self)
        self.mtp_form = (self.mtp_form or "streams") if self.num_mtp_layers else None
        self.mtp_copies = self.mtp_copies if self.num_mtp_layers else None

    @classmethod
    def get_config_dict(cls, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
        stored, unused = super().get_config_dict(pretrained_model_name_or_path, **kwargs)
        if stored.get("model_type") == XING:  # Otherwise Transformers would warn that the model types differ.
            stored = from_xing(stored) | {"model_type": cls.model_type}
        return with_mtp_fields_from_weights(stored, pretrained_model_name_or_path, kwargs), unused

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # Without `mtp_form`, the count is just the stock default, and the checkpoint has no MTP block.
        if STORED_COUNT in config_dict and not config_dict.get("mtp_form"):
            config_dict = config_dict | {STORED_COUNT: 0}
        as_stock_reads_it = {"norm_topk_prob": bool(config_dict.get("norm_topk_prob", True))}
        return super().from_dict(dict.fromkeys(BALANCING_FIELDS, 0.0) | config_dict | as_stock_reads_it, **kwargs)

    @classmethod
    def from_preset(cls, name: str, /, **overrides: Any) -> Self:
        """Returns the config of a named size.

        Args:
            name: "tiny", "deep", "small", "3b", "9b", "27b" or "3b-1t".
            overrides: Any config fields to change, such as `num_hidden_layers=2`.
        """
        if name not in PRESETS:
            raise ValueError(f"preset must be one of {', '.join(PRESETS)}; got {name!r}.")
        known = [field.name for field in dataclasses.fields(cls)] + list(_KEYWORDS)
        for key in overrides:
            if key not in known:
                nearest = difflib.get_close_matches(key, known, n=1, cutoff=0)[0]
                raise ValueError(f"{key} is not a field of {cls.__name__}. The nearest is {nearest}.")
        return cls(**PRESETS[name] | overrides)
