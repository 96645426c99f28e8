"""Keeps certain weights in float32 when the rest of a model is in 16 bits, and casts where two dtypes meet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

    def check_precision(self) -> None:
        """Raises a `ValueError` if the weights are 16-bit in training, as FSDP's mixed precision would make them."""
        weight = next(self.parameters(), None) if self.training else None
        if weight is not None and weight.dtype in (torch.float16, torch.bfloat16):
            raise ValueError(
                f"{type(self).__name__} must be trained in float32, but its weights are in "
                f"{dtype_name(weight.dtype)}, as under the mixed precision of FSDP or DeepSpeed. Use FSDP2, and "
                "call mhc_training.shard_model(model, torch.bfloat16) before Trainer or Accelerate gets the model."
            )


def full_precision_parameter(*shape: int) -> nn.Parameter:
    """Returns an uninitialised parameter of at least float32, even inside `from_config` with a narrower dtype."""
    return nn.Parameter(torch.empty(shape, dtype=torch.promote_types(torch.get_default_dtype(), torch.float32)))


@contextmanager
def in_float32() -> Iterator[None]:
    """Makes the default dtype at least float32, even within `from_config`."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.promote_types(dtype, torch.float32))
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Returns the dtype to which autocast would cast the tensor, if it is on."""
    device = tensor.device.type
    is_on = device != "meta" and tensor.dtype != torch.float64 and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on else None


def as_input_of(norm: Any, hidden_states: Tensor) -> Tensor:
    """Casts to the norm's dtype, unless autocast is on. The streams' dtype need not be that of the weights."""
    return hidden_states if autocast_dtype(hidden_states) else hidden_states.to(norm.weight.dtype)


def check_float16(dtype: torch.dtype | None, rms_norm_eps: float) -> None:
    """Refuses float16 if a norm's gradient, which reaches 1 / sqrt(eps), would overflow it."""
    if dtype == torch.float16 and rms_norm_eps**-0.5 > torch.finfo(torch.float16).max:
        raise ValueError(
            f"rms_norm_eps={rms_norm_eps} overflows float16. Use bfloat16, or set rms_norm_eps to 1e-9 or more."
        )
