"""The sizes at which `gpu.py` checks and times."""

import os
from typing import Any, NamedTuple

import torch

from mhc_kernels.reference import EXCHANGES, FREE, IDENTITY, PERMUTATIONS, SINKHORN

GATES = {
    "hc": FREE,
    "lite": PERMUTATIONS,
    "identity": IDENTITY,
    "kronecker": EXCHANGES,
    "single_pass": SINKHORN,
}


class Plan(NamedTuple):
    device: torch.device
    checks: list[tuple[int, int, int, torch.dtype]]  # (tokens, n, C, dtype)
    kinds: list[str]  # The fused steps of these kinds are checked, besides mHC's.
    huge: tuple[int, int]  # (tokens, C), large enough that the streams exceed 2^31 elements.
    sublayer: tuple[int, int]
    depth: int  # The number of sublayers in a stack.
    decoding_width: int
    attention: tuple[int, int]  # (tokens, C)
    gated: tuple[int, int, int]  # (tokens, C, rank)
    families: list[str]  # Released model types.
    preset: str
    overrides: dict[str, Any]
    batch: tuple[int, int]
    compiler: str | None  # None leaves the compiled peers out.
    rounds: int
    repeats: int  # This many calls run between GPU synchronisations, so that Python runs ahead as it does in a model.
    sweep_seconds: float
    workers: int  # This many processes compile and check in parallel.

    def for_building(self) -> "Plan":
        """Gives a small plan that needs the same builds of every Triton kernel."""
        few = 64
        return self._replace(
            sublayer=(min(few, self.sublayer[0]), self.sublayer[1]),
            attention=(min(few, self.attention[0]), self.attention[1]),
            gated=(min(few, self.gated[0]), *self.gated[1:]),
            overrides={"num_hidden_layers": 2} | self.overrides,
            batch=(1, min(few, self.batch[1])),
            compiler=None,
            rounds=2,
            repeats=1,
        )


FULL = Plan(
    device=torch.device("cuda"),
    checks=[
        (1001, 4, 2560, torch.bfloat16),
        (1001, 4, 1280, torch.float32),
        (127, 4, 100, torch.float16),
        (127, 2, 100, torch.float32),
        (127, 8, 256, torch.bfloat16),
    ],
    kinds=list(GATES),
    huge=(75_000, 7168),
    sublayer=(16384, 2560),
    depth=4,
    decoding_width=7168,
    attention=(2048, 7168),
    gated=(8192, 2048, 320),
    families=["deepseek_v4", "hy_v4", "qwen4", "inkling2"],
    preset="3b",
    overrides={},
    batch=(1, 4096),
    compiler="inductor",
    rounds=11,
    repeats=5,
    sweep_seconds=120,
    workers=min(12, os.cpu_count() or 1),
)
TINY = Plan(
    device=torch.device("cpu"),
    checks=[(5, 2, 20, torch.float32)],
    kinds=["kronecker"],
    huge=(9, 16),
    sublayer=(4, 16),
    depth=2,
    decoding_width=16,
    attention=(2, 16),
    gated=(2, 16, 4),
    families=[],
    preset="tiny",
    overrides={"num_hidden_layers": 1, "first_k_dense_replace": 0, "hidden_size": 16, "hc_sinkhorn_iters": 1},
    batch=(1, 4),
    compiler="eager",
    rounds=2,
    repeats=1,
    sweep_seconds=0,
    workers=1,
)
