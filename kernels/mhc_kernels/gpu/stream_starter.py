"""The constants and the launch settings of mHC's kernels, for one shape of the streams."""

from functools import cache

import torch
import triton
from torch import Tensor

from ..reference import FREE, SINKHORN, count_rows
from . import backward
from .gates import gate_gradient_kernel
from .starter import INTERPRETED, WARPS_PER_SM, Starter, ceil_div, gpu_of
from .tuning import CHUNK, FUSING_CAPABILITIES, Form, Tiling, tilings_for


def _precision(dtype: torch.dtype) -> str:
    """Chooses the products' precision. Each operand is cut into bf16 pieces: 24 bits in all for float32, else 16."""
    if INTERPRETED:
        return "ieee"  # The interpreter has no bf16x3 or bf16x6 mode.
    return "bf16x6" if dtype == torch.float32 else "bf16x3"


class StreamStarter(Starter):
    """Starts mHC's kernels for streams of one device, dtype, n and C, and for one gate."""

    def __init__(self, device: torch.device, dtype: torch.dtype, n: int, width: int, gate: int = SINKHORN) -> None:
        self.dtype, self.n, self.width, self.rows = dtype, n, width, count_rows(n, gate)
        self.group = n if n <= 4 else 1  # One program's registers hold the part of `fn` for this many streams.
        self.squares = n if gate == FREE else 1
        self.spans = ceil_div(width, span := CHUNK // triton.next_power_of_2(n))
        self.gate_tokens = self._default(Form(gate_gradient_kernel)).tokens
        self.mixing_partials = ceil_div(width, self._default(Form(backward.stream_gradient_kernel, "write")).columns)
        constants = {
            **{"GATE": gate, "N": n, "C": width, "M": self.rows, "SQUARES": self.squares, "GROUP": self.group},
            **{"CHUNK": CHUNK, "SPAN": span, "SPANS": self.spans, "PAD_SPANS": triton.next_power_of_2(self.spans)},
            "PAD_N": triton.next_power_of_2(n),
            "PAD_M": max(16, triton.next_power_of_2(self.rows)),  # tl.dot needs at least 16 rows.
            "PAD_K": triton.next_power_of_2(n * (n + 2)),
            "PAD_ROW": triton.next_power_of_2(max(self.rows, n * (n + 2))),
            **{"MAP_TOKENS": 4, "GATE_TOKENS": self.gate_tokens},
            **{"MIXING_TOKENS": 16, "MIXING_PARTIALS": self.mixing_partials},
            "PRECISION": _precision(dtype),
        }
        super().__init__(constants)
        self._fn_partials: dict[str, tuple[int, int]] = {}
        self._gpu = gpu_of(device)
        # Fusing the write's backward pass needs all the streams, and their part of `fn`, in one program's registers.
        self.fuses_write_backward = n <= 4 and dtype.itemsize == 2 and self._gpu.capability in FUSING_CAPABILITIES

    def tilings(self, form: Form) -> list[Tiling]:
        return tilings_for(form, self.n, self.width, self.dtype)

    def _default(self, form: Form) -> Tiling:
        return self.tilings(form)[0]

    def count_fn_partials(self, form: Form, tokens: int) -> int:
        """Counts the partial sums.

        That decides the order of a sum, so it follows the default settings, not the tuned ones.
        """
        if form.fuses not in self._fn_partials:
            tiling = self._default(form)
            programs_per_partial = ceil_div(self.width, tiling.columns) * self.n // self.group
            at_once = self._gpu.multiprocessors * WARPS_PER_SM // tiling.warps
            self._fn_partials[form.fuses] = max(1, at_once // programs_per_partial), tiling.tokens
        most, tokens_per_tile = self._fn_partials[form.fuses]
        return min(most, ceil_div(tokens, tokens_per_tile))


_starter = cache(StreamStarter)


def starter_for(streams: Tensor, gate: int = SINKHORN) -> tuple[StreamStarter, int]:
    """Returns the starter for such streams, and their number of tokens."""
    shape = streams.shape
    n, width = shape[-2], shape[-1]
    return _starter(streams.device, streams.dtype, n, width, gate), streams.numel() // (n * width)
