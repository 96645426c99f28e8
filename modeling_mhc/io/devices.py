"""Chooses the device on which a command runs a model, and its dtype."""

from contextlib import AbstractContextManager
from typing import Literal

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Placement = torch.device | Literal["auto"]  # With "auto", Accelerate spreads a model over the GPUs and then the CPU.


def choose_placement(name: str | None) -> Placement:
    return "auto" if name == "auto" else choose_device(name)


def choose_device(name: str | None = None) -> torch.device:
    """Returns the device that is named, or else the best there is."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or accelerator or "cpu")
    except RuntimeError:
        raise ValueError(f"--device must be auto or one of torch's, such as cpu or cuda:0; got {name!r}.") from None
    is_present = accelerator is not None and accelerator.type == device.type
    if device.type != "cpu" and not (is_present and (device.index or 0) < torch.accelerator.device_count()):
        raise ValueError(f"--device {name} is not on this machine.")
    return device


def default_dtype(placement: Placement) -> str:
    """Returns the default dtype, where "auto" is the checkpoint's.

    On a CPU 16 bits are slow, and vary with the batch.
    """
    device = choose_device() if placement == "auto" else placement
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return "bfloat16"
    return "float32" if device.type == "cpu" else "auto"


def attention_for_any_length() -> AbstractContextManager[object]:
    """Turns off cuDNN's attention, which builds a plan for each new length, and so for each step of generation."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]
    )
