"""Launch settings. They follow the streams' shape and dtype, never the token count, so a new count compiles nothing."""

from typing import Any, NamedTuple

import torch

from . import backward, forward
from .gates import gate_gradient_kernel

# One program of the forward pass takes this many elements of a token. It then reads 96 KB of `fn`, which bounds the
# latency of decoding.
CHUNK = 1024
# On these GPUs the previous write's backward pass is fused into the streams' gradient. sm86, sm89 and sm120 lack the
# shared memory, and for sm100 it compiles to three times the code.
FUSING_CAPABILITIES = (80, 90)
_MAX_WIDTH_PER_WARP = 2560  # A row is held in registers until its rms is known, which limits its width.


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


# Each warp takes one token, so all three tilings add up a token's columns in the same order.
_BY_WARP = [Tiling(4, 256, 4, 1), Tiling(2, 256, 2, 1), Tiling(4, 256, 4, 3)]

# These tilings suit four 16-bit streams. Each list starts with the default, and the autotuner may pick another. On sm90
# all use 128-bit accesses to the streams, and only `stream_gradient_kernel` with a write spills (20 to 30 registers).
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
    # Each block of columns reads the maps and writes a partial sum of their gradient, so narrower blocks would move 2C
    # more elements per token.
    Form(backward.stream_gradient_kernel, "write"): [Tiling(16, 128, 8, 2)],
    Form(backward.sum_partials_kernel): [Tiling(4, 512, 4, 1)],
}


def tilings_for(form: Form, n: int, width: int, dtype: torch.dtype) -> list[Tiling]:
    tilings = TILINGS[form]
    if form.fuses == "norm" and width > _MAX_WIDTH_PER_WARP:
        return [Tiling(1, 1024, 4, 1)]
    if dtype == torch.float32 and len(tilings) > 1:
        tilings = [tiling._replace(columns=tiling.columns // 2) for tiling in tilings]
    # `fn` then has up to four times as many rows, which must fit in shared memory.
    if n > 4 and form.kernel is forward.project_kernel:
        return [tilings[0]._replace(columns=32, stages=1)]
    if dtype == torch.float32 and form.kernel is backward.stream_gradient_kernel:
        # The other tilings spill registers, since float32 splits `fn` into three bf16 parts.
        return tilings[-1:] if n <= 4 else tilings[:1]
    return tilings
