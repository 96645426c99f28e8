"""Splits a kernel's tokens among the threads, and gives it scratch space."""

import ctypes
import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .memory import HUGE_PAGE, View, empty_on_huge_pages, view
from .simd import LANES, Array
from .threads import run_parts

_MIN_ELEMENTS_PER_THREAD = 1 << 15  # Below this, waking a thread costs more than it saves.
_MIN_TOKENS_PER_THREAD = 4  # Fewer tokens take just as long, since every thread reads all the weights.


class TokenSplit(NamedTuple):
    tokens: int
    n: int
    width: int
    parts: int  # The tokens are split into this many parts, one per thread.


def split_tokens(streams: Tensor) -> TokenSplit:
    return _split_for(streams.shape, torch.get_num_threads())


@lru_cache(maxsize=64)
def _split_for(shape: torch.Size, threads: int) -> TokenSplit:
    *_, n, width = shape
    elements = shape.numel()
    tokens = elements // (n * width)
    parts = max(1, min(elements // _MIN_ELEMENTS_PER_THREAD, tokens // _MIN_TOKENS_PER_THREAD, threads))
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
    """Returns a view, which has length 0 for an absent tensor, so that one build of a kernel serves both cases."""
    return view(stand_in, 0, *sizes) if tensor is None else view(tensor, length, *sizes)


def aligned_empty(*shape: int) -> Array:
    """Returns unset float32 scratch space that is aligned to a cache line, as NumPy's own is not."""
    size = math.prod(shape)
    if 4 * size >= HUGE_PAGE // 2:
        return empty_on_huge_pages(size).reshape(shape)
    buffer = np.empty(size + 16, np.float32)
    # This gets the address faster than `buffer.ctypes` does.
    skipped = -ctypes.addressof(ctypes.c_char.from_buffer(buffer.data)) % 64 // 4
    return buffer[skipped : skipped + size].reshape(shape)


def aligned_zeros(*shape: int) -> Array:
    zeros = aligned_empty(*shape)
    zeros.fill(0)
    return zeros
