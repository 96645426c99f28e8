"""Tells when `torch.func` is at work, which our autograd functions leave to plain PyTorch."""

import torch
from torch import Tensor


def is_transformed(*tensors: Tensor) -> bool:
    """Returns whether `grad`, `jvp`, `vmap` or another transform of `torch.func` follows any of the tensors."""
    return not torch.compiler.is_compiling() and any(torch.func.debug_unwrap(each) is not each for each in tensors)
