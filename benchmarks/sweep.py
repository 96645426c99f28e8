"""Each design's CPU kernels beside Transformers' own module, at sizes that they were not tuned to."""

import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

import attention_residuals
import gated_residuals
import sublayers
from timing import Step, print_table, ratios_to_first, rounds_within, summarize, time_interleaved

CPU = torch.device("cpu")


class Point(NamedTuple):
    tokens: int
    width: int
    has_backward: bool
    n: int = 4  # Attention residuals have twice as many sources.
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        dtype = "" if self.dtype == torch.float32 else ", bf16"
        streams = "" if self.n == 4 else f", n = {self.n}"
        return f"{self.tokens} x {self.width}{streams}{dtype}{'' if self.has_backward else ', forward'}"


POINTS = [
    Point(1, 64, has_backward=False),
    Point(1, 7168, has_backward=False),
    Point(1, 2560, has_backward=False, dtype=torch.bfloat16),
    Point(2, 3072, has_backward=False, n=8),
    Point(5, 1000, has_backward=False),
    Point(33, 7168, has_backward=False, dtype=torch.bfloat16),
    Point(100, 333, has_backward=False),
    Point(3, 5120, has_backward=True),
    Point(7, 64, has_backward=True),
    Point(50, 7168, has_backward=True),
    Point(700, 1001, has_backward=True),
    Point(1000, 768, has_backward=True, n=2),
    Point(1000, 768, has_backward=True, n=8),
    Point(600, 7168, has_backward=True),
    Point(8192, 64, has_backward=True),
    Point(8192, 640, has_backward=True, dtype=torch.bfloat16),
]


def mhc_steps(point: Point) -> dict[str, Step]:
    streams = sublayers.random_streams(point.tokens, point.width, point.dtype, CPU, point.n)
    return {
        "ours": sublayers.ours(streams, "cpu", backward=point.has_backward),
        "compiled": sublayers.transformers_module(streams, "inductor", backward=point.has_backward),
        "eager": sublayers.transformers_module(streams, backward=point.has_backward),
    }


def attention_steps(point: Point) -> dict[str, Step]:
    size = attention_residuals.Size(
        point.tokens, point.width, 2 * point.n, point.dtype, has_backward=point.has_backward
    )
    return {
        "ours": attention_residuals.ours(size, "cpu"),
        "compiled": attention_residuals.transformers_module(size, "inductor"),
        "eager": attention_residuals.transformers_module(size),
    }


def gated_steps(point: Point) -> dict[str, Step]:
    """The rank is Qwen's, or an eighth of a narrow width."""
    streams = gated_residuals.random_streams(point.tokens, point.width, point.dtype, CPU, point.n)
    rank = gated_residuals.RANK if point.width >= 2048 else point.width // 8
    return {
        "ours": gated_residuals.ours(streams, "cpu", rank, has_backward=point.has_backward),
        "compiled": gated_residuals.transformers_module(streams, "inductor", rank, has_backward=point.has_backward),
        "eager": gated_residuals.transformers_module(streams, None, rank, has_backward=point.has_backward),
    }


DESIGNS: dict[str, Callable[[Point], dict[str, Step]]] = {
    "mHC": mhc_steps,
    "Attention residuals": attention_steps,
    "The gated residual": gated_steps,
}


def compare_at(design: str, points: Iterable[Point], seconds: float = 1.5) -> None:
    """Prints Transformers' time over ours at each point, and names the worst."""
    rows, against_compiled = [], {}
    for point in points:
        torch.compiler.reset()  # Otherwise Dynamo would hit its recompilation limit.
        steps = DESIGNS[design](point)
        times = time_interleaved(steps, rounds_within(steps, seconds), CPU, warmup=1)
        ratios, milliseconds = ratios_to_first(times), 1e3 * statistics.median(times["ours"])
        rows.append(
            (str(point), f"{milliseconds:.3g}", *(summarize(ratios[name], ".2f") for name in ("compiled", "eager")))
        )
        against_compiled[point] = statistics.median(ratios["compiled"])
    print_table(f"{design}: speed-up over Transformers", ("Tokens x C", "Ours, ms", "Compiled", "Eager"), rows)
    worst = min(against_compiled, key=against_compiled.__getitem__)
    print(f"\nThe worst case is {against_compiled[worst]:.2f}x, at {worst}.")
