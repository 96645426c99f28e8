"""Has Triton's autotuner choose a kernel's settings on the user's card. It keeps its timings on disk."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

Options = dict[str, Any]


def fastest(kernel: Any, grid: Callable[[Options], Any], args: tuple[Any, ...], candidates: list[Options]) -> Options:
    """The fastest of the candidates that give the first one's bits. So no result ever depends on a timing."""
    default = candidates[0]
    kernel[grid(default)](*args, **default)
    expected = [(arg, arg.clone()) for arg in args if isinstance(arg, Tensor)]

    def time_if_identical(launch: Callable[[], None], quantiles: tuple[float, ...]) -> Any:
        launch()
        if not all(torch.equal(*pair) for pair in expected):
            return [math.inf] * len(quantiles)
        return triton.runtime.driver.active.get_benchmarker()(launch, quantiles=quantiles)

    own = ("BLOCK_T", "BLOCK_C", "STAGES")
    configs = [
        triton.Config({key: each[key] for key in own if key in each}, each["num_warps"], each["num_stages"])
        for each in candidates
    ]
    shared = {key: value for key, value in default.items() if key not in configs[0].all_kwargs()}
    tuner = triton.autotune(configs, key=["N", "C"], do_bench=time_if_identical, cache_results=True)(kernel)
    tuner[grid](*args, **shared)
    return candidates[configs.index(tuner.best_config)]
