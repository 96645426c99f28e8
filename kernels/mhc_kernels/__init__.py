"""One mHC connection for any PyTorch model, on a reference, a CPU and a Triton backend."""

from .connect import hyper_connect

__all__ = ["hyper_connect"]
