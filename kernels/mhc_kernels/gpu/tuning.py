"""Launch settings. They follow the streams' shape and dtype, never the token count, so a new count compiles nothing."""

from typing import Any, NamedTuple

import torch

from . import backward, forward
from .gates import gate_gradient_kernel

# Columns for one program of the forward pass. Their part of `fn` is 96 KB, which bounds the time to decode a token.
CHUNK = 1024


class Tiling(NamedTuple):
    """Tokens and columns in a tile, Triton's `num_warps`, and the tiles that a loop has in flight."""

    tokens: int
    columns: int
    warps: int
    stages: int


# A warp takes one token, so these three add up its columns in the same order.
_BY_WARP = [Tiling(4, 256, 4, 1), Tiling(2, 256, 2, 1), Tiling(4, 256, 4, 3)]

# For four 16-bit streams. The first is the default, and the autotuner may take another. Each compiles for sm90 with no
# spills and with 128-bit accesses to the streams.
TILINGS = {
    forward.project_kernel: [Tiling(64, 64, 4, 3), Tiling(128, 64, 8, 3), Tiling(64, 64, 4, 5)],
    forward.read_kernel: _BY_WARP,
    forward.gather_kernel: _BY_WARP,
    forward.write_kernel: _BY_WARP,
    backward.write_backward_kernel: _BY_WARP,
    backward.map_gradient_kernel: _BY_WARP,
    backward.gather_backward_kernel: _BY_WARP,
    gate_gradient_kernel: [Tiling(8, 0, 4, 1)],
    backward.stream_gradient_kernel: [Tiling(16, 64, 4, 2), Tiling(16, 64, 4, 3), Tiling(16, 128, 8, 2)],
    backward.add_shares_kernel: [Tiling(4, 512, 4, 1)],
}


def tilings_for(kernel: Any, n: int, dtype: torch.dtype) -> list[Tiling]:
    tilings = TILINGS[kernel]
    if dtype == torch.float32 and len(tilings) > 1:
        tilings = [tiling._replace(columns=tiling.columns // 2) for tiling in tilings]
    if n > 4 and kernel is forward.project_kernel:  # `fn` has up to four times the rows, and must fit in shared memory.
        return [tilings[0]._replace(columns=32, stages=2)]
    if (
        dtype == torch.float32 and kernel is backward.stream_gradient_kernel
    ):  # The others spill, with three pieces of `fn`.
        return tilings[-1:] if n <= 4 else tilings[:1]
    return tilings
