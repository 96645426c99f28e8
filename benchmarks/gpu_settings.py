"""Searches for faster launch settings of mHC's Triton kernels."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

import sublayers
from gpu_checks import variants_of
from gpu_parts import median_seconds
from gpu_plans import Plan
from mhc_kernels.gpu import backward, starter, stream_starter
from mhc_kernels.gpu.stream_starter import StreamStarter
from mhc_kernels.gpu.tuning import TILINGS, Form, Tiling
from mhc_kernels.self_check import tune
from timing import print_table


def _neighbours(tiling: Tiling, least: int) -> Iterator[Tiling]:
    """One setting halved or doubled at a time. A tile has at least `least` rows and columns."""
    for field, low, high in (("tokens", least, 128), ("columns", 32, 2048), ("warps", 2, 16)):
        for value in (getattr(tiling, field) // 2, getattr(tiling, field) * 2):
            if low <= value <= high:
                yield tiling._replace(**{field: value})
    yield from (tiling._replace(stages=stages) for stages in (tiling.stages - 1, tiling.stages + 1) if stages)


def _climb(form: Form, launch_with: Callable[[Tiling], object], plan: Plan) -> tuple[Tiling, float]:
    """Moves to the fastest neighbour, until none is faster or time is up."""
    best = default = TILINGS[form][0]
    speed_ups, deadline = {default: 1.0}, time.monotonic() + plan.sweep_seconds / len(TILINGS)
    least = 16 if "PRECISION" in form.kernel.arg_names else 1  # tl.dot needs at least 16 rows.
    # This kernel's tile width sets the size of one of its outputs, so the search must not change it.
    keeps_columns = form == Form(backward.stream_gradient_kernel, "write")
    while untried := [
        tiling
        for tiling in _neighbours(best, least)
        if tiling not in speed_ups and (tiling.columns == default.columns or not keeps_columns)
    ]:
        tiling, speed_ups[untried[0]] = untried[0], 0.0
        with suppress(OutOfResources):
            seconds = median_seconds({"old": partial(launch_with, default), "new": partial(launch_with, tiling)}, plan)
            speed_ups[tiling] = seconds["old"] / seconds["new"]
        best = max(speed_ups, key=speed_ups.__getitem__)
        if time.monotonic() > deadline:
            break
    return best, speed_ups[best]


def sweep(plan: Plan) -> None:
    """Looks for settings that the autotuner should have among its few. The tests must then pass with them."""
    (tokens, width), rows = plan.sublayer, []
    streams = plan.device, torch.bfloat16, sublayers.STREAMS, width

    def search(form: Form, grid: Any, arguments: dict[str, Any], candidates: list[Any]) -> Any:
        kernel = form.kernel
        options_for = cache(partial(StreamStarter(*streams).options_for, kernel))

        def launch_with(tiling: Tiling) -> None:
            kernel[grid(options_for(tiling))](**arguments, **options_for(tiling))

        best, speed_up = _climb(form, launch_with, plan)
        name = kernel.__name__ + (f", with the {form.fuses}" if form.fuses else "")
        rows.append((name, str(TILINGS[form][0]), str(best), f"{speed_up:.2f}"))
        return candidates[0]

    # A kernel is tuned only at its first launch, so the search needs fresh starters.
    fresh = mock.patch.object(stream_starter, "_starter", cache(StreamStarter))
    with mock.patch.object(starter, "fastest", search), fresh:
        for variant in variants_of(*streams):
            tune(variant, elements=tokens * sublayers.STREAMS * width)
    header = "Kernel", "Default", "Best", "Speed-up"
    print_table("Launch settings, for kernels/mhc_kernels/gpu/tuning.py", header, rows)
