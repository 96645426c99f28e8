"""Makes the kernels ready before a model's first pass, for an engine that measures, traces or captures that pass."""

from functools import partial
from typing import Any

import torch

from mhc_kernels.autograd import is_fused
from mhc_kernels.backends import choose_backend
from mhc_kernels.reference import Weights

from ..connections.base import StreamConnection
from ..connections.protocol import KernelConnection
from .fusion import is_fusable_norm, norm_for_kernels


def prepare_inference(layer: Any, dtype: torch.dtype) -> str:
    """Builds, tunes and checks what layers like this one launch with no gradients, and returns the backend's name.

    The streams and each sublayer's output are taken to be of `dtype`. No weight's values are used.
    """
    connection = layer.attn_hc
    pre_norm, _ = layer.pre_norms()
    norm = norm_for_kernels(pre_norm, layer.norm_weight_offset) if is_fusable_norm(pre_norm) else None
    if isinstance(connection, KernelConnection):
        return " and ".join(sorted(connection.prepare_inference(dtype, norm)))
    if not isinstance(connection, StreamConnection):
        return str(connection.backend)
    source = connection.source(connection.fn, connection.base, connection.scale)
    choose = partial(
        choose_backend,
        connection.backend,
        connection.scale.device,
        dtype,
        connection.num_streams,
        connection.hidden_size,
        settings=source.settings if isinstance(source, Weights) else None,
        norm_weight_dtype=None if norm is None else norm.weight.dtype,
        norm_dtype=None if norm is None else norm.dtype,
    )
    first = choose()
    later = choose(output_dtype=dtype) if is_fused(first, source, connection.num_streams) else first
    return str(first) if first == later else f"{first} and {later}"
