"""Liger patches norms, MLPs and the loss, and never a layer's own forward pass. So its patches suit our models."""

from typing import Any

from mhc_configuration.upgraded import like_stock


def register(monkey_patch: Any) -> None:
    like_stock(monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN)
