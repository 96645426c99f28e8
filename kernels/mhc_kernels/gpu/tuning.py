"""Launch settings. They follow the streams' shape and dtype, never the token count, so a new count compiles nothing."""

from typing import NamedTuple

import torch


class Tiling(NamedTuple):
    """Tokens and columns in a tile, and Triton's `num_warps` and `num_stages`."""

    tokens: int
    columns: int
    warps: int
    stages: int


# For four 16-bit streams. Each compiles for sm90 with no spills and with 128-bit accesses to the streams.
TILINGS = {
    "read": Tiling(64, 64, 8, 3),
    "write": Tiling(4, 256, 4, 1),
    "write_backward": Tiling(4, 256, 4, 1),
    "read_backward": Tiling(32, 64, 8, 1),
    "fn_gradient": Tiling(32, 128, 4, 3),
}
MAX_FN_SHARES = 16


def tiling_for(launch: str, n: int, dtype: torch.dtype) -> Tiling:
    tiling = TILINGS[launch]
    # With more streams fn has up to four times the rows, which must still fit in shared memory.
    large_fn = n > 4 and launch not in ("write", "write_backward")
    if large_fn or dtype == torch.float32:
        tiling = tiling._replace(columns=tiling.columns // 2)
    return tiling._replace(stages=1) if large_fn else tiling
