"""Xing4.0's connection weights. They are named `hc_fn` and so on, and hold H_res where ours hold its transpose."""

import math
import re
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming

_WEIGHTS = ("fn", "base", "scale")


def xing_key(key: str) -> str:
    return re.sub(r"(?<=_hc\.)(fn|base|scale)$", r"hc_\1", key)


def swap_layout(key: str, weight: Tensor) -> Tensor:
    """Converts from either layout to the other.

    The last n^2 of the n (n + 2) rows are a matrix, which is transposed.
    """
    if not re.search(r"_hc\.(hc_)?(fn|base)$", key):
        return weight
    n = math.isqrt(len(weight) + 1) - 1
    gates, mixing = weight.split([len(weight) - n * n, n * n])
    return torch.cat([gates, mixing.unflatten(0, (n, n)).transpose(0, 1).flatten(0, 1)])


class _SwapLayout(ConversionOps):
    def convert(
        self, input_dict: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **kwargs: Any
    ) -> dict[str, Any]:
        ((weight,),) = input_dict.values()
        return {target_patterns[0]: swap_layout(target_patterns[0], weight)}


class _OnLoadingOnly(WeightConverter):
    def reverse_transform(self) -> Any:
        """Saving undoes each conversion, but our config must lie beside weights in our layout."""
        return WeightRenaming("_hc.unused", "_hc.unused")


def xing_conversions() -> list[WeightConverter]:
    return [_OnLoadingOnly(rf"_hc\.hc_{name}$", f"_hc.{name}", [_SwapLayout()]) for name in _WEIGHTS]
