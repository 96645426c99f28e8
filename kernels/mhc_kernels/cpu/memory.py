"""Hands tensors to the kernels, and allocates their large outputs."""

import ctypes
import mmap
import sys

import torch
from torch import Tensor

from .simd import BFLOAT16_BITS, FLOAT16_BITS, Array

_HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def as_array(tensor: Tensor, *shape: int) -> Array:
    """The memory of a contiguous tensor, in the given shape."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.dtype == torch.float32:
        return tensor.numpy().reshape(shape)
    bits = BFLOAT16_BITS if tensor.dtype == torch.bfloat16 else FLOAT16_BITS
    return tensor.view(torch.int16).numpy().view(bits).reshape(shape)


def prefer_huge_pages(tensor: Tensor) -> None:
    """Faulting in a fresh buffer 4 KiB at a time takes longer than the kernel that fills it."""
    if tensor.nbytes >= 2 * _HUGE_PAGE and _madvise is not None:
        skipped = -tensor.data_ptr() % _HUGE_PAGE
        length = (tensor.nbytes - skipped) // _HUGE_PAGE * _HUGE_PAGE
        # Only a hint: the result is the same if the system declines.
        _madvise(ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
