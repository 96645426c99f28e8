"""What decides which builds of the kernels a call needs. Each variant is tuned and checked before its first launch."""

from typing import NamedTuple

import torch

from .reference import Settings


class StepVariant(NamedTuple):
    """A step on streams `[..., n, width]` of this device and dtype."""

    device: torch.device
    dtype: torch.dtype
    n: int
    width: int
    settings: Settings | None = None  # None if PyTorch computes the maps.
    output_dtype: torch.dtype | None = None  # Of the last branch's output, if its write is fused into the step.
    norm_weight_dtype: torch.dtype | None = None  # None if no norm is fused into the step.
    norm_dtype: torch.dtype | None = None  # Of that norm's result.
    has_backward: bool = False


class WriteVariant(NamedTuple):
    """A write on its own."""

    device: torch.device
    dtype: torch.dtype
    n: int
    width: int
    output_dtype: torch.dtype
    has_backward: bool = False


Variant = StepVariant | WriteVariant
