"""The launch settings of the kernels of attention residuals. They never follow the number of tokens or of sources."""

from functools import cache

import torch
import triton

from .attention_kernels import attend_backward_kernel, attend_kernel, sum_attention_partials_kernel
from .starter import WARPS_PER_SM, Starter, ceil_div, gpu_of
from .tuning import Form, Tiling

ATTEND, ATTEND_BACKWARD = Form(attend_kernel), Form(attend_backward_kernel)
SUM_ATTENTION_PARTIALS = Form(sum_attention_partials_kernel)

# Tiles may take _TILE_REGISTERS of a thread's 255 registers. Up to _FEW_TILE_REGISTERS, a deeper pipeline fits too.
_TILE_REGISTERS, _FEW_TILE_REGISTERS = {ATTEND: 224, ATTEND_BACKWARD: 192}, 112
_MAX_QUERIES_PER_GROUP = 4  # Each query also takes registers for its scalars and their addresses.
_PIPELINE_BYTES = 48 * 1024  # The pipeline may use this much shared memory.


class AttentionStarter(Starter):
    """Starts the kernels for finished sources of one device, dtype and width, and for a number of queries."""

    def __init__(self, device: torch.device, dtype: torch.dtype, width: int, queries: int) -> None:
        super().__init__({"C": width, "Q": queries})
        least = 2048 if queries == 1 else 1024  # A tile has at least this many elements, which four warps process.
        self._columns = triton.next_power_of_2(width)
        self._tile, self._itemsize = max(self._columns, least), dtype.itemsize
        self._warps = 4 if self._tile == least else 8
        self._max_programs = gpu_of(device).multiprocessors * WARPS_PER_SM // self._warps
        self.tile_tokens = self._tile // self._columns
        self.forward_group = self._largest_group(ATTEND, queries)
        self.backward_group = self._largest_group(ATTEND_BACKWARD, queries)

    def _tile_registers(self, form: Form, group: int) -> int:
        """Counts a tile's registers.

        A query has tiles for itself and its mixture, and two more in the backward pass.
        """
        tiles = 2 * group + 1 if form == ATTEND else 4 * group + 2
        return tiles * self._tile // (32 * self._warps)

    def _largest_group(self, form: Form, queries: int) -> int:
        """Returns the most queries that fit in registers and that divide their number, so that one build serves all."""
        sizes = (size for size in range(1, _MAX_QUERIES_PER_GROUP + 1) if queries % size == 0)
        return max((size for size in sizes if self._tile_registers(form, size) <= _TILE_REGISTERS[form]), default=1)

    def tilings(self, form: Form) -> list[Tiling]:
        """The autotuner chooses whether the sources are fetched ahead, into shared memory."""
        if form == SUM_ATTENTION_PARTIALS:
            return [Tiling(tokens=32, columns=32, warps=4, stages=1)]
        group, loads = (self.forward_group, 1) if form == ATTEND else (self.backward_group, 2)
        ahead = 2 if self._tile_registers(form, group) <= _FEW_TILE_REGISTERS else 1
        ahead = min(ahead, _PIPELINE_BYTES // (loads * self._tile * self._itemsize))
        return [Tiling(self.tile_tokens, self._columns, self._warps, each) for each in dict.fromkeys((1 + ahead, 1))]

    def count_programs(self, tokens: int) -> int:
        """Returns the number of the backward kernel's programs, each of which leaves one partial sum."""
        return min(self._max_programs, ceil_div(tokens, self.tile_tokens))


attention_starter = cache(AttentionStarter)
