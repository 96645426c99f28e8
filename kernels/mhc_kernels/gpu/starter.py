"""Starts a kernel. All that does not depend on the token count is worked out once: a small step waits for Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
import triton
from torch import Tensor

from . import backward, forward
from .autotune import Options, fastest
from .gates import gate_gradient_kernel
from .tuning import CHUNK, Tiling, tilings_for

INTERPRETED = not isinstance(forward.read_kernel, triton.JITFunction)
Programs = tuple[int, int, int]
Grid = Callable[[int, Options], Programs]  # From the token count and the kernel's options.

_REUSES_BUILDS = not INTERPRETED and torch.version.hip is None
_is_tuning: ContextVar[bool] = ContextVar("is_tuning", default=False)


@contextmanager
def autotuning() -> Iterator[None]:
    """Within it, a kernel first tries its settings on the tensors that it is given, and keeps the best."""
    token = _is_tuning.set(True)
    try:
        yield
    finally:
        _is_tuning.reset(token)


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


def _precision(dtype: torch.dtype) -> str:
    """Products run on tensor cores with each operand cut into bf16 pieces: 24 bits in all for float32, else 16."""
    if INTERPRETED:
        return "ieee"  # The interpreter has no such modes.
    return "bf16x6" if dtype == torch.float32 else "bf16x3"


class Starter:
    """For streams of one device, dtype, n and C."""

    def __init__(self, device: torch.device, dtype: torch.dtype, n: int, width: int) -> None:
        self.dtype, self.n, self.width, self.rows = dtype, n, width, n * (n + 2)
        self.group = n if n <= 4 else 1  # The streams whose part of `fn` fits in one program's registers.
        self.chunks = ceil_div(n * width, CHUNK)
        self.gate_tokens = tilings_for(gate_gradient_kernel, n, dtype)[0].tokens
        self._constants = {
            "N": n,
            "C": width,
            "CHUNK": CHUNK,
            "CHUNKS": self.chunks,
            "PAD_CHUNKS": triton.next_power_of_2(self.chunks),
            "PAD_N": triton.next_power_of_2(n),
            # Room for `scale` after `base`, and the least that tl.dot takes.
            "PAD_M": max(16, triton.next_power_of_2(self.rows + 3)),
            "GROUP": self.group,
            "GATE_TOKENS": self.gate_tokens,
            "PRECISION": _precision(dtype),
        }
        self._options: dict[object, Options] = {}
        self._builds: dict[object, tuple[Any, Options, list[object]]] = {}

        # Two programs for each multiprocessor, which all run at once. With no card, those of an H100.
        processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132
        tiling = tilings_for(backward.stream_gradient_kernel, n, dtype)[0]
        programs_per_share = ceil_div(width, tiling.columns) * n // self.group
        self._most_shares, self._share_tokens = max(1, 2 * processors // programs_per_share), tiling.tokens

    def count_fn_shares(self, tokens: int) -> int:
        """It decides the order of a sum, so it follows the default settings and never the tuned ones."""
        return min(self._most_shares, ceil_div(tokens, self._share_tokens))

    def candidates(self, kernel: Any) -> list[Options]:
        return [self.options_for(kernel, tiling) for tiling in tilings_for(kernel, self.n, self.dtype)]

    def options_for(self, kernel: Any, tiling: Tiling) -> Options:
        constants = self._constants | {"BLOCK_T": tiling.tokens, "BLOCK_C": tiling.columns, "STAGES": tiling.stages}
        named = {name: value for name, value in constants.items() if name in kernel.arg_names}
        # Triton 3.10 turns fusion off by default.
        return named | {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": True}

    def start(self, kernel: Any, grid: Grid, tokens: int, tensors: tuple[Tensor, ...], *scalars: float | None) -> None:
        """The kernel's arguments are the tensors, the scalars and `tokens`, and then constants."""
        # What was tuned or built holds for these dtypes alone, and a branch's output may have another.
        signature, args = (kernel.__name__, *[tensor.dtype for tensor in tensors]), (*tensors, *scalars, tokens)
        if _is_tuning.get() and len(candidates := self.candidates(kernel)) > 1:
            self._options[signature] = fastest(kernel, partial(grid, tokens), args, candidates)
            self._builds.clear()

        # Triton takes longer to find the build that suits the arguments than to start it. For NVIDIA it tells them
        # apart by dtype, by alignment and by the width of an integer, so one build serves all usual calls.
        is_usual = _REUSES_BUILDS and tokens < 2**31 and not any(tensor.data_ptr() % 16 for tensor in tensors)
        if is_usual and (found := self._builds.get((signature, scalars))):
            build, options, constants = found
            build[grid(tokens, options)](*args, *constants)
            return
        if signature not in self._options:
            self._options[signature] = self.candidates(kernel)[0]
        options = self._options[signature]
        build = kernel[grid(tokens, options)](*args, **options)
        if is_usual and build is not None:
            self._builds[signature, scalars] = build, options, [options[name] for name in kernel.arg_names[len(args) :]]


_starter = cache(Starter)


def starter_for(streams: Tensor) -> tuple[Starter, int]:
    """And their number of tokens."""
    shape = streams.shape
    n, width = shape[-2], shape[-1]
    return _starter(streams.device, streams.dtype, n, width), streams.numel() // (n * width)
