"""Handles a run that fine-tunes one of Transformers' own models with a residual design, such as DeepSeek-V4."""

import copy
from typing import Any

from transformers import CONFIG_MAPPING

from .arguments import MUON
from .settings import IMPLEMENTATIONS, MODEL, Settings

_ONLY_FOR_OUR_MODELS = {
    "it is only for this package's own models": ("stream_recompute", "hc_stream_dtype", "mtp_only"),
    "these models read across packed documents, through linear attention, convolutions or compression": (
        "document_masking",
    ),
    "the run computes this model's loss itself": ("label_smoothing_factor", "use_liger_kernel"),
}


def text_fields(fields: Settings) -> Settings:
    """Returns the fields of the text decoder, which a multimodal config keeps apart."""
    return dict(fields.get("text_config") or fields)


def released_config(fields: Settings, overrides: Settings) -> Any:
    config = CONFIG_MAPPING[fields["model_type"]].from_dict(copy.deepcopy(fields), **overrides)
    if hasattr(text_config := config.get_text_config(), "output_router_logits"):
        text_config.output_router_logits = False  # Fine-tuning adds no balance loss.
    return config


def check_released_settings(settings: Settings, model_type: str) -> None:
    """Refuses the settings that such a model cannot take."""
    for key in sorted(settings.keys() & MODEL.keys() - IMPLEMENTATIONS.keys()):
        raise ValueError(
            f"{key} cannot be set: a {model_type} keeps its own config. "
            "Copy the model, and edit the copy's config.json."
        )
    if settings.get("optim") == MUON:
        raise ValueError(f"--optim muon does not know which weights of a {model_type} are hidden matrices. Use AdamW.")
    for reason, keys in _ONLY_FOR_OUR_MODELS.items():
        for key in filter(settings.get, keys):
            raise ValueError(f"{key} cannot be used with a {model_type}: {reason}.")
