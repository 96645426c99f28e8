"""Tells PEFT and Liger about our models, each when it is imported. Their tables go by `config.model_type`."""

from . import liger, peft
from .on_import import on_import


def install() -> None:
    on_import("peft", peft.register)
    on_import("peft.utils.transformers_weight_conversion", peft.register_experts)
    on_import("liger_kernel.transformers.monkey_patch", liger.register)
