"""What must stay in float32 when the rest of a model is in 16 bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class FullPrecisionModule(nn.Module):
    """A module whose tensors follow `.to()`, `.half()` and the like in everything but a loss of precision."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            if converted.dtype != tensor.dtype and converted.dtype in (torch.float16, torch.bfloat16):
                return tensor.to(converted.device, torch.float32)
            return converted

        return super()._apply(convert, recurse)


def full_precision_parameter(*shape: int) -> nn.Parameter:
    """Uninitialised, and float32 even where the default dtype is narrower, as it is inside `from_config`."""
    return nn.Parameter(torch.empty(shape, dtype=torch.promote_types(torch.get_default_dtype(), torch.float32)))


def check_float16(dtype: torch.dtype, rms_norm_eps: float) -> None:
    """A norm's gradient reaches 1 / sqrt(eps), which must fit in the dtype."""
    if dtype == torch.float16 and rms_norm_eps**-0.5 > torch.finfo(dtype).max:
        raise ValueError(
            f"rms_norm_eps={rms_norm_eps} overflows float16. Use bfloat16, or set rms_norm_eps to 1e-9 or more."
        )
