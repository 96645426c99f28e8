"""Launch settings. They follow the streams' shape and dtype, never the token count, so a new count compiles nothing."""

from typing import Any, NamedTuple

import torch

from . import backward, forward
from .gates import gate_gradient_kernel

# Elements of a token for one program of the forward pass. Their part of `fn` is 96 KB, which bounds decoding's time.
CHUNK = 1024
# The GPUs on which the last write's gradient is fused into the streams'. sm86, sm89 and sm120 lack the shared memory,
# and for sm100 it compiles to three times the code.
FUSING_CAPABILITIES = (80, 90)
_WIDEST_FOR_A_WARP = 2560  # A row that is to be normalised waits in registers.


class Tiling(NamedTuple):
    """Tokens and columns in a tile, Triton's `num_warps`, and the tiles that a loop has in flight."""

    tokens: int
    columns: int
    warps: int
    stages: int


class Form(NamedTuple):
    """A kernel, and what is fused into it where that calls for other settings: "write" or "norm"."""

    kernel: Any
    fuses: str = ""


# A warp takes one token, so these three add up its columns in the same order.
_BY_WARP = [Tiling(4, 256, 4, 1), Tiling(2, 256, 2, 1), Tiling(4, 256, 4, 3)]

# For four 16-bit streams. The first is the default, and the autotuner may take another. Each compiles for sm90 with
# 128-bit accesses to the streams, and only the streams' gradient with a write spills: 20 to 30 registers.
TILINGS = {
    Form(forward.project_kernel): [Tiling(64, 64, 4, 2), Tiling(64, 64, 8, 2), Tiling(64, 64, 4, 1)],
    Form(forward.project_kernel, "write"): [Tiling(64, 64, 8, 2), Tiling(64, 64, 8, 3), Tiling(64, 64, 8, 1)],
    Form(forward.read_kernel): _BY_WARP,
    Form(forward.read_kernel, "norm"): _BY_WARP[:2],
    Form(forward.gather_kernel): _BY_WARP,
    Form(forward.write_kernel): _BY_WARP,
    Form(backward.write_backward_kernel): _BY_WARP,
    Form(backward.pre_gradient_kernel): _BY_WARP,
    Form(backward.gather_backward_kernel): _BY_WARP,
    Form(gate_gradient_kernel): [Tiling(8, 0, 4, 1)],
    Form(backward.stream_gradient_kernel): [Tiling(16, 64, 4, 2), Tiling(16, 64, 4, 3), Tiling(16, 128, 8, 2)],
    # Each block of columns reads the maps and gives a partial sum of their gradient: narrower ones would move 2C more.
    Form(backward.stream_gradient_kernel, "write"): [Tiling(16, 128, 8, 2)],
    Form(backward.sum_partials_kernel): [Tiling(4, 512, 4, 1)],
}


def tilings_for(form: Form, n: int, width: int, dtype: torch.dtype) -> list[Tiling]:
    tilings = TILINGS[form]
    if form.fuses == "norm" and width > _WIDEST_FOR_A_WARP:
        return [Tiling(1, 1024, 4, 1)]
    if dtype == torch.float32 and len(tilings) > 1:
        tilings = [tiling._replace(columns=tiling.columns // 2) for tiling in tilings]
    if n > 4 and form.kernel is forward.project_kernel:  # `fn` has up to four times the rows, in shared memory.
        return [tilings[0]._replace(columns=32, stages=1)]
    if dtype == torch.float32 and form.kernel is backward.stream_gradient_kernel:
        return tilings[-1:] if n <= 4 else tilings[:1]  # The others spill, with three pieces of `fn`.
    return tilings
