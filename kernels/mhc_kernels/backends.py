"""Decides which backend runs."""

import logging
from functools import cache

import torch

from . import ops
from .reference import Settings
from .self_check import find_disagreement

BACKENDS = ("auto", "reference", "cpu", "triton")
FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MAX_FUSED_STREAMS = 8

_logger = logging.getLogger("mhc_kernels")


class BackendError(RuntimeError, ValueError):
    """A backend was asked for by name, and either the machine or the arguments rule it out."""


def check_backend(name: str, source: str = "backend") -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}; got {name!r}.")
    return name


@torch.compiler.assume_constant_result
def choose_backend(
    requested: str, device: torch.device, dtype: torch.dtype, n: int, width: int, settings: Settings | None = None
) -> str:
    """The backend for such streams. One asked for by name runs or raises; only `auto` falls back."""
    return _choose(check_backend(requested), device, dtype, n, width, settings and Settings(*settings))


@torch.compiler.assume_constant_result
def check_branch_dtype(
    backend: str, device: torch.device, dtype: torch.dtype, n: int, width: int, branch_dtype: torch.dtype
) -> None:
    """A dtype other than the streams' has its own build of the write-back. By now it is too late to fall back."""
    if backend == "reference" or device.type == "cpu":
        return
    if fault := _fault_with_branch(backend, device, dtype, n, width, branch_dtype):
        raise BackendError(
            f"The mHC backend {backend!r} cannot run with a branch that returns {branch_dtype}: {fault}. "
            "Set MHC_BACKEND=reference."
        )


@cache
def _fault_with_branch(
    backend: str, device: torch.device, dtype: torch.dtype, n: int, width: int, branch_dtype: torch.dtype
) -> str | None:
    return find_disagreement(backend, device, dtype, n, width, branch_dtype=branch_dtype)


@cache
def _choose(
    requested: str, device: torch.device, dtype: torch.dtype, n: int, width: int, settings: Settings | None
) -> str:
    if requested == "reference" or (requested == "auto" and device.type == "meta"):
        return "reference"
    best = requested if requested != "auto" else "cpu" if device.type == "cpu" else "triton"
    reason = _obstacle(best, device, dtype, n)
    # A CPU runs the code that the tests ran. A GPU runs what its compiler and its driver make of it.
    if reason is None and device.type != "cpu":
        reason = find_disagreement(best, device, dtype, n, width, settings)
    elif reason is None and not getattr(ops.launcher(best), "IS_TESTED", True):
        fault = find_disagreement(best, device, dtype, n, width, settings, elements=1)
        reason = fault and f"this Numba is older than 0.68, and {fault.splitlines()[0]}"
    if reason is None:
        return best
    if requested != "auto":
        raise BackendError(f"The mHC backend {requested!r} cannot run: {reason}. Use 'auto' or 'reference'.")
    _warn_once(f"mHC uses the slower 'reference' backend, because {best!r} cannot run: {reason}.")
    return "reference"


def _obstacle(backend: str, device: torch.device, dtype: torch.dtype, n: int) -> str | None:
    if dtype not in FUSED_DTYPES:
        return f"it takes float32, bfloat16 or float16 streams, not {dtype}"
    if n > MAX_FUSED_STREAMS:
        return f"it takes at most {MAX_FUSED_STREAMS} streams, not {n}"
    try:
        return ops.launcher(backend).obstacle(device, dtype)
    except Exception as error:  # An old version fails in many ways.
        return f"a package that it needs failed to import ({error})"


@cache
def _warn_once(message: str) -> None:
    _logger.warning(message)
