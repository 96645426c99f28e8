"""Has Triton's autotuner choose a kernel's settings on the user's GPU. It keeps its timings on disk."""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from .tuning import Form

Options = dict[str, Any]


def fastest(
    form: Form, grid: Callable[[Options], Any], arguments: dict[str, Any], candidates: list[Options]
) -> Options:
    """Finds the fastest candidate that matches the first one bit for bit, so that no result depends on a timing."""
    kernel, default = form.kernel, candidates[0]
    kernel[grid(default)](**arguments, **default)
    flat = [each for arg in arguments.values() for each in (arg if isinstance(arg, tuple) else [arg])]
    expected = [(arg, arg.clone()) for arg in dict.fromkeys(flat) if isinstance(arg, Tensor)]

    def time_if_identical(launch: Callable[[], None], quantiles: tuple[float, ...]) -> Any:
        launch()
        if not all(torch.equal(now.view(torch.uint8), before.view(torch.uint8)) for now, before in expected):
            return [math.inf] * len(quantiles)
        return triton.runtime.driver.active.get_benchmarker()(launch, quantiles=quantiles)

    own = ("BLOCK_T", "BLOCK_C", "STAGES")
    configs = [
        triton.Config({key: each[key] for key in own if key in each}, each["num_warps"], each["num_stages"])
        for each in candidates
    ]
    shared = {key: value for key, value in default.items() if key not in configs[0].all_kwargs()}
    # Triton's own cache key has only the given tensors' dtypes. Add the constexpr arguments and those that are None.
    key: list[str] = [name for name in [*shared, *arguments] if name.isupper()]
    key += [name for name, arg in arguments.items() if arg is None]
    tuner = triton.autotune(configs, key=key, do_bench=time_if_identical, cache_results=True)(kernel)
    tuner[grid](**arguments, **shared)
    return candidates[configs.index(tuner.best_config)]
