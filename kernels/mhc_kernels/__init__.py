"""One mHC connection for any PyTorch model, on a reference, a CPU and a Triton backend."""

from .connect import hyper_connect
from .gated.connect import gated_residual

__all__ = ["gated_residual", "hyper_connect"]
