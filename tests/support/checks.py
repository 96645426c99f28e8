"""Has the kernels check themselves as they do on a GPU."""

from contextlib import contextmanager

import torch

from mhc_kernels import backends
from mhc_kernels.variants import StepVariant, WriteVariant


def variants_of(dtype, n, width, settings, device="cpu", norm_dtype=None):
    """Each form of a step and the write, with their backward passes."""
    streams = torch.device(device), dtype, n, width
    alone = StepVariant(*streams, settings, has_backward=True)
    first = alone._replace(norm_weight_dtype=norm_dtype or dtype, norm_dtype=norm_dtype or dtype)
    return {
        "alone": alone,
        "first": first,
        "later": first._replace(output_dtype=dtype),
        "own maps": first._replace(settings=None),
        "write": WriteVariant(*streams, output_dtype=dtype, has_backward=True),
    }


def _forget():
    backends._faults.clear()
    for cached in (
        backends._choose_for_step,
        backends._choose_for_variant,
        backends._fault_in_write,
        backends._warn_once,
    ):
        cached.cache_clear()


@contextmanager
def with_no_verdicts():
    """Nothing has been checked before it, and nothing that was checked within it counts afterwards."""
    _forget()
    try:
        yield
    finally:
        _forget()
