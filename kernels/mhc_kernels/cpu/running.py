"""Shares a kernel's tokens out among the threads, and gives it scratch space."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .memory import View, view
from .simd import LANES, Array
from .threads import run_parts

_MIN_ELEMENTS_PER_THREAD = 1 << 16  # Below this, waking a thread costs more than it saves.


class TokenSplit(NamedTuple):
    tokens: int
    n: int
    width: int
    parts: int  # The tokens are split into this many, for the threads.


def split_tokens(streams: Tensor) -> TokenSplit:
    *_, n, width = streams.shape
    elements = streams.numel()
    tokens, parts = elements // (n * width), 1
    if tokens >= 2 * LANES:
        parts = max(1, min(elements // _MIN_ELEMENTS_PER_THREAD, tokens // LANES, torch.get_num_threads()))
    return TokenSplit(tokens, n, width, parts)


def run_kernel(
    kernel: Callable[..., None],
    sizes: TokenSplit,
    tensors: tuple[View, ...],
    by_part: dict[str, Array] | None = None,
    **shared: object,
) -> None:
    """Calls the kernel on each part of the tokens, with all of `shared` and its own row of each array in `by_part`."""
    tokens, n, width, parts = sizes
    edge = width if width % LANES else None
    run_parts(kernel, tokens, parts, by_part, slots=(0,) * n, edge=edge, views=tuple(tensors), **shared)


def optional_view(tensor: Tensor | None, stand_in: Tensor, length: int, *sizes: int) -> View:
    """An absent tensor gets a length of 0, so that one build of a kernel serves both cases."""
    return view(stand_in, 0, *sizes) if tensor is None else view(tensor, length, *sizes)


def aligned_zeros(*shape: int) -> Array:
    """Gives float32 zeros that are aligned to a cache line, as NumPy's own are not."""
    size = math.prod(shape)
    buffer = np.zeros(size + 16, np.float32)
    skipped = -buffer.ctypes.data % 64 // 4
    return buffer[skipped : skipped + size].reshape(shape)
