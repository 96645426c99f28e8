"""The constants and the launch settings of the gated residual's kernels, for one shape of the streams."""

from functools import cache

import torch
import triton

from ..gated_arguments import joined_rows
from .gated_decoding import gated_down_kernel, gated_up_kernel
from .gated_parts import (
    gated_activation_gradient_kernel,
    gated_activation_kernel,
    gated_norm_gradient_kernel,
    gated_norm_kernel,
    gated_write_gradient_kernel,
)
from .starter import INTERPRETED, Starter, ceil_div, gpu_of
from .tuning import Form, Tiling

_TILE = 1024  # With this many elements in a tile, each thread of four warps loads 16 bytes of a 16-bit tensor.
_MAX_WARPS = 16
# This many warps fit on one SM at 128 registers per thread, so a loop over tokens runs as one wave.
_RESIDENT_WARPS = 16


class GatedStarter(Starter):
    """Starts the gated residual's kernels. Each has one setting, which follows the width and never the token count."""

    def __init__(self, device: torch.device, n: int, width: int, rank: int) -> None:
        self.n, self.width, self.rows = n, width, joined_rows(rank, n)
        constants = {"N": n, "C": width, "RANK": rank, "ROWS": self.rows, "PAD_N": triton.next_power_of_2(n)}
        super().__init__(constants | {"BLOCK_R": 16, "SPAN_R": 64, "WIDENS": INTERPRETED})

        whole = triton.next_power_of_2(width)
        chunk, warps = min(whole, 256), min(max(4, whole // 512), _MAX_WARPS)
        self._by_stream = Tiling(tokens=max(1, _TILE // whole), columns=whole, warps=warps, stages=1)
        self._by_chunk = Tiling(tokens=_TILE // chunk, columns=chunk, warps=4, stages=1)
        self._max_partials = max(1, gpu_of(device).multiprocessors * _RESIDENT_WARPS // (warps * n))

    def tilings(self, form: Form) -> list[Tiling]:
        # This kernel holds fewer tiles, and with 16 warps ptxas would spill registers to fit two programs on an SM.
        if form.kernel is gated_norm_kernel:
            return [self._by_stream._replace(warps=min(self._by_stream.warps, _MAX_WARPS // 2))]
        if form.kernel in (gated_norm_gradient_kernel, gated_write_gradient_kernel):
            return [self._by_stream]
        if form.kernel in (gated_activation_kernel, gated_activation_gradient_kernel):
            return [Tiling(tokens=8, columns=128, warps=4, stages=1)]
        if form.kernel is gated_down_kernel:
            return [Tiling(tokens=16, columns=128, warps=4, stages=3)]
        if form.kernel is gated_up_kernel:
            return [Tiling(tokens=16, columns=16, warps=4, stages=2)]
        return [self._by_chunk]

    def count_norm_weight_partials(self, tokens: int) -> int:
        return min(self._max_partials, ceil_div(tokens, self._by_stream.tokens))


gated_starter = cache(GatedStarter)
