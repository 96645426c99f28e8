"""Tunes the kernels of one variant and compares them with float64, on the user's device, before they are trusted."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import cast

import torch

from .comparison import Variant, launch_variant, relative_errors
from .launching import launcher

Errors = dict[str, float]  # Relative errors, by the name of the result.

_TUNING_ELEMENTS = 2**25  # Streams of this size do not fit in a GPU's cache.
_TRAINING_ELEMENTS = 2**23  # At this size, every program that loops over tokens runs several iterations.
_INTERPRETED_ELEMENTS = 2**13
# These allow for any order of summation. A wrong kernel, or TF32 in place of float32, exceeds them.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 5e-3}
_BUILD_RETRY_SECONDS = (0.5, 2, 5)


def find_disagreement(backend: str, variant: Variant, elements: int | None = None) -> str | None:
    """Says what went wrong, if anything. By default the streams have the size that they have in training."""
    is_interpreted = getattr(launcher(backend), "INTERPRETED", False)
    size = _INTERPRETED_ELEMENTS if is_interpreted else elements or _TRAINING_ELEMENTS

    def measure() -> Errors:
        if backend == "triton" and not is_interpreted:
            tune(variant, _TUNING_ELEMENTS)
        return relative_errors(backend, variant, size)

    # A new thread does not inherit the caller's grad mode, autocast, checkpointing hooks or tracing.
    with ThreadPoolExecutor(1) as pool:
        try:
            errors = pool.submit(_retry_on_io_error, measure).result()
        except (torch.OutOfMemoryError, OSError):
            raise  # These errors do not mean that the kernels are wrong.
        except Exception as error:  # The compiler and the driver raise many types, and each makes the kernels unusable.
            return f"its self-check raised {type(error).__name__}: {error}"
    tolerance = max(
        _TOLERANCES.get(field, 0) for field in cast(tuple[object, ...], variant) if isinstance(field, torch.dtype)
    )
    for name, error_size in errors.items():
        if not error_size <= tolerance:
            return f"its self-check found a relative error of {error_size:.1e} in the {name}"
    return None


def tune(variant: Variant, elements: int) -> None:
    """Has each Triton kernel of the variant keep its fastest settings, unless it has been launched before."""
    try:
        with launcher("triton").autotuning():
            launch_variant("triton", variant, elements)
    except torch.OutOfMemoryError:
        message = f"CUDA out of memory on {variant.device} while tuning mHC's kernels. Untuned kernels may be slower."
        logging.getLogger("mhc_kernels").warning(message)


def _retry_on_io_error(measure: Callable[[], Errors]) -> Errors:
    """Retries after an I/O error. A compiler's cache on a network disk can fail when many processes write to it."""
    for pause in _BUILD_RETRY_SECONDS:
        with suppress(OSError):
            return measure()
        time.sleep(pause)
    try:
        return measure()
    except OSError as error:
        raise OSError(
            f"mHC's kernels could not be built ({error}). Set TRITON_CACHE_DIR to a folder on a local disk, "
            "or MHC_BACKEND to reference."
        ) from error
