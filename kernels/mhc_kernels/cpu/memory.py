"""Hands tensors to the kernels by address. While decoding, `Tensor.numpy` would cost more than the kernels do."""

import ctypes
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature
from torch import Tensor

from .simd import Array, primitive

# The kernels receive a tensor as (address, a value of its element type, *sizes).
View = tuple[Any, ...]
# A field of a kernel's named tuple of tensors: a `View` in the launcher, and an array within the kernel.
Operand = Any

# Numba has no 16-bit floats, so their bits travel as two different integer types, which `simd.load` tells apart.
_ELEMENTS = {
    torch.float32: np.float32(0),
    torch.bfloat16: np.uint16(0),
    torch.float16: np.int16(0),
    torch.int64: np.int64(0),
}
HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None


def view(tensor: Tensor, *sizes: int) -> View:
    """Passes a tensor by address. It must be contiguous, have that many elements, and outlive the kernel's call."""
    if not (address := tensor.data_ptr()):
        raise TypeError(f"The 'cpu' backend needs tensors with memory of their own; got a {type(tensor).__name__}.")
    return address, _ELEMENTS[tensor.dtype], *sizes


@primitive
def arrays(_: object, views: Any) -> Any:
    """Inside a kernel, turns a tuple of views into a tuple of arrays."""
    kinds = [types.Array(each[1], len(each) - 2, "C") for each in views]

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        results = []
        for kind, packed in zip(kinds, cgutils.unpack_tuple(builder, args[0]), strict=True):
            address, _, *sizes = cgutils.unpack_tuple(builder, packed)
            strides = [context.get_constant(types.intp, kind.dtype.bitwidth // 8)]
            for size in reversed(sizes[1:]):
                strides.insert(0, builder.mul(strides[0], size))
            array = context.make_array(kind)(context, builder)
            data = builder.inttoptr(address, array.data.type)
            context.populate_array(array, data=data, shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None)
            results.append(array._getvalue())
        return context.make_tuple(builder, signature.return_type, results)

    return types.Tuple(kinds)(views), emit


def prefer_huge_pages(*tensors: Tensor) -> None:
    """Asks for huge pages, since faulting in a buffer 4 KiB at a time takes longer than the kernel that fills it."""
    for tensor in tensors:
        if tensor.nbytes >= 2 * HUGE_PAGE:
            _advise_huge_pages(tensor.data_ptr(), tensor.nbytes)


def empty_on_huge_pages(size: int) -> Array:
    """Returns unset float32 scratch space, with room around it for whole huge pages."""
    buffer = np.empty(4 * size + 2 * HUGE_PAGE, np.uint8)
    _advise_huge_pages(buffer.ctypes.data, len(buffer))
    skipped = -buffer.ctypes.data % HUGE_PAGE
    return buffer[skipped : skipped + 4 * size].view(np.float32)


def _advise_huge_pages(address: int, size: int) -> None:
    """Sends the hint to the system. The result is the same if that declines."""
    if _madvise is not None:
        skipped = -address % HUGE_PAGE
        length = (size - skipped) // HUGE_PAGE * HUGE_PAGE
        _madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
