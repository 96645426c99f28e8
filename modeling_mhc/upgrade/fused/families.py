"""The model types that `use_fused_kernels` takes, and the adapters of each."""

import importlib
from collections.abc import Mapping
from functools import cache

import torch

from . import attention_residual, gated_residual, mhc
from .adapter import Adapter, Family

# Model type -> (prefix of its class names, {rest of a class name: adapter})
MODEL_TYPES: dict[str, tuple[str, Mapping[str, type[Adapter]]]] = {
    "deepseek_v4": ("DeepseekV4", mhc.DEEPSEEK),
    "glm5_next": ("Glm5NextText", mhc.GLM),
    "hy_v4": ("HYV4", mhc.HY),
    "hy_v4_vl": ("HYV4VL", mhc.HY),
    "qwen4": ("Qwen4Text", gated_residual.QWEN),
    "qwen4_moe": ("Qwen4MoeText", gated_residual.QWEN_MOE),
    "qwen4_exp": ("Qwen4ExpText", gated_residual.QWEN_MOE),
    "inkling2": ("Inkling2", attention_residual.INKLING),
    "inkling2_loop": ("Inkling2Loop", attention_residual.INKLING_LOOP),
}
TYPE_BY_SOURCE = {f"transformers.models.{name}.modeling_{name}": name for name in MODEL_TYPES}


def is_released(model_type: str) -> bool:
    """Returns whether it is one of these types, or the text model of one."""
    return model_type.removesuffix("_text") in MODEL_TYPES


@cache
def family_in(source: str) -> Family:
    """Returns the family whose classes this Python module defines. A model of it exists, so it is already imported."""
    classes, (prefix, adapters) = importlib.import_module(source), MODEL_TYPES[TYPE_BY_SOURCE[source]]
    by_class = {getattr(classes, prefix + name): adapter for name, adapter in adapters.items()}
    norm_class = getattr(classes, prefix + "RMSNorm")
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        normalised = norm_class(1).float()(torch.ones(1, dtype=torch.bfloat16))
    return Family(by_class, norm_class, norm_keeps_dtype=normalised.dtype == torch.bfloat16)
