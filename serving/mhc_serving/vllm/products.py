"""Runs a connection's matrix products in the model's dtype, as autocast does elsewhere.

On a GPU vLLM cuts the traced graph at each attention, which can fail if the graph enters autocast. These casts are
plain steps of the graph. Only the kinds that are written in PyTorch need them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PRODUCTS = (
    *(torch.matmul, torch.mm, torch.bmm, torch.addmm, torch.baddbmm, torch.einsum, torch.nn.functional.linear),
    *(Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.addmm, Tensor.baddbmm, Tensor.__matmul__),
)


class _LoweredProducts(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS:
            args = [each.to(self.dtype) if isinstance(each, Tensor) else each for each in args]
        return func(*args, **kwargs or {})


def products_in(dtype: torch.dtype, like: Tensor) -> AbstractContextManager[object]:
    return _LoweredProducts(dtype) if dtype.itemsize == 2 else nullcontext()
