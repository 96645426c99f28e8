"""Fused residual connections for any PyTorch model, on a reference, a CPU and a Triton backend."""

from .attention.connect import attention_residual
from .connect import hyper_connect
from .gated.connect import gated_residual

__all__ = ["attention_residual", "gated_residual", "hyper_connect"]
