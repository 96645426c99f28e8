"""Decides which backend runs."""

import logging
from functools import cache
from typing import Any, cast

import torch
from torch.autograd import forward_ad

from .autograd import has_fused_gate
from .comparison import Variant
from .derivatives import is_under_torch_func
from .launching import launcher
from .reference import Settings
from .self_check import find_disagreement
from .variants import StepVariant, WriteVariant

BACKENDS = ("auto", "reference", "cpu", "triton")
FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_logger = logging.getLogger("mhc_kernels")
_faults: dict[tuple[str, type, Variant], str | None] = {}


class BackendError(RuntimeError, ValueError):
    """A fused backend cannot do what was asked of it, and `reference` may not take its place."""


def check_backend(name: str, source: str = "backend") -> str:
    if name not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}; got {name!r}.")
    return name


@torch.compiler.assume_constant_result
def choose_backend(
    requested: str,
    device: torch.device,
    dtype: torch.dtype,
    n: int,
    width: int,
    settings: tuple[Any, ...] | None = None,
    output_dtype: torch.dtype | None = None,
    norm_weight_dtype: torch.dtype | None = None,
    norm_dtype: torch.dtype | None = None,
    has_backward: bool = False,
) -> str:
    """Returns the backend for the step with these fields of `StepVariant`. Only `auto` falls back: the others raise."""
    return _forced_backend(requested, device) or _choose_for_step(
        requested, device, dtype, n, width, settings, output_dtype, norm_weight_dtype, norm_dtype, has_backward
    )


@torch.compiler.assume_constant_result
def choose_for_variant(requested: str, variant_type: Any, device: torch.device, *fields: Any) -> str:
    """Returns the backend for the kernels of `variant_type(device, *fields)`, which is a `comparison.Variant`."""
    return _forced_backend(requested, device) or _choose_for_variant(requested, variant_type, device, *fields)


def _forced_backend(requested: str, device: torch.device) -> str | None:
    """Returns `reference` where the way in which the model is run rules the kernels out."""
    # An exported program must run without our kernels. The check belongs here, where nothing is traced: in code that
    # torch.compile traces, torch 2.11's `is_exporting()` is always true.
    if requested == "auto" and torch.compiler.is_exporting():
        return "reference"
    if forward_ad._current_level >= 0 or is_under_torch_func():
        return _for_transforms(check_backend(requested), device)
    return None


def usable_backend(requested: str, device: torch.device, dtype: torch.dtype, n: int, width: int) -> str:
    """Returns the backend for such streams before any step is known. It checks only the write, which builds quickly."""
    return _choose(requested, WriteVariant(device, dtype, n, width, output_dtype=dtype))


@torch.compiler.assume_constant_result
def check_write(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    n: int,
    width: int,
    output_dtype: torch.dtype,
    has_backward: bool,
) -> None:
    """Checks the write with these fields of `WriteVariant`. After the read, it is too late to fall back."""
    if fault := _fault_in_write(backend, device, dtype, n, width, output_dtype, has_backward):
        raise BackendError(
            f"The mHC backend {backend!r} cannot run with a branch that returns {output_dtype}: {fault}. "
            "Set MHC_BACKEND=reference."
        )


# These three cached functions take plain fields: building a variant at each launch would cost more than the lookup.
@cache
def _choose_for_variant(requested: str, variant_type: Any, *fields: Any) -> str:
    return _choose(requested, variant_type(*fields))


@cache
def _choose_for_step(requested: str, *fields: Any) -> str:
    step = StepVariant(*fields)
    if step.settings is not None:
        settings = Settings(*step.settings)  # Under torch.compile the settings arrive as a plain tuple.
        step = step._replace(settings=settings if has_fused_gate(settings, step.n) else None)
    return _choose(requested, step, _likely_write(step))


@cache
def _fault_in_write(backend: str, *fields: Any) -> str | None:
    return None if backend == "reference" else _fault(backend, WriteVariant(*fields))


def _likely_write(step: StepVariant) -> WriteVariant:
    """Returns the write that is expected after a step, so that it is checked while `auto` can still fall back."""
    kind = step.device.type
    autocast_dtype = torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None
    output_dtype = step.output_dtype or autocast_dtype or step.norm_dtype or step.dtype
    return WriteVariant(step.device, step.dtype, step.n, step.width, output_dtype, step.has_backward)


def _choose(requested: str, *variants: Variant) -> str:
    streams = variants[0]
    if check_backend(requested) == "reference" or (requested == "auto" and streams.device.type == "meta"):
        return "reference"
    best = _fused_backend(requested, streams.device)
    reason = _obstacle(best, streams)
    for variant in variants:
        reason = reason or _fault(best, variant)
    return best if reason is None else _fall_back(requested, best, reason)


def _for_transforms(requested: str, device: torch.device) -> str:
    if requested == "reference":
        return requested
    reason = "it supports neither torch.func nor forward-mode derivatives"
    return _fall_back(requested, _fused_backend(requested, device), reason)


def _fused_backend(requested: str, device: torch.device) -> str:
    return requested if requested != "auto" else "cpu" if device.type == "cpu" else "triton"


def _fall_back(requested: str, best: str, reason: str) -> str:
    if requested != "auto":
        raise BackendError(f"The mHC backend {requested!r} cannot run: {reason}. Use 'auto' or 'reference'.")
    _warn_once(f"mHC uses the slower 'reference' backend, because {best!r} cannot run: {reason}.")
    return "reference"


def _obstacle(backend: str, variant: Variant) -> str | None:
    if variant.dtype not in FUSED_DTYPES:
        return f"it takes float32, bfloat16 or float16 streams, not {variant.dtype}"
    if reason := variant.obstacle():
        return reason
    try:
        return cast(str | None, launcher(backend).obstacle(variant.device, variant.dtype))
    except Exception as error:  # An outdated Numba or Triton can raise nearly any exception on import.
        return f"a package that it needs failed to import ({error})"


def _fault(backend: str, variant: Any) -> str | None:
    """Checks each variant once. One that has passed with its backward pass has passed without it too."""
    if _faults.get((backend, type(variant), variant._replace(has_backward=True)), "unchecked") is None:
        return None
    if (key := (backend, type(variant), variant)) not in _faults:
        _faults[key] = _find_fault(backend, variant)
    return _faults[key]


def _find_fault(backend: str, variant: Variant) -> str | None:
    """Returns why a variant cannot be used, if so. A GPU's compiler and driver may break code that passed our tests."""
    if backend == "cpu" and not getattr(launcher(backend), "IS_TESTED", True):
        fault = find_disagreement(backend, variant, elements=1)
        return fault and f"this Numba is older than 0.68, and {fault.splitlines()[0]}"
    if not _is_gpu(variant.device):
        return None
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        raise BackendError(
            "mHC's kernels cannot be built and checked while a CUDA graph is captured. Run the same step once before "
            "the capture, with the same dtypes and the same gradient mode."
        )
    _warn_once(
        f"mHC is building, tuning and checking its kernels on {variant.device}. That can take a few minutes the first "
        "time. Later runs reuse Triton's cache."
    )
    return find_disagreement(backend, variant)


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def _warn_once(message: str) -> None:
    _logger.warning(message)
