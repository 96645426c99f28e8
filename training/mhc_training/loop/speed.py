"""Measures a run's throughput and peak memory."""

import sys
import time

import psutil
import torch
from transformers import TrainerCallback

from ..config.cost.estimates import estimate
from ..config.plan import Plan

# These are NVIDIA's dense 16-bit figures. The first key whose words are all in the GPU's name is used.
_PEAK_TFLOPS = {"H100 NVL": 835, "H100 PCIe": 756, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "L40S": 362}


def peak_flops(gpu: str) -> float | None:
    words = set(gpu.replace("-", " ").split())
    return next(
        (1e12 * peak for name, peak in _PEAK_TFLOPS.items() if {*name.split()} <= words and "MIG" not in words), None
    )


def _peak_memory(device: torch.device) -> int:
    """Returns the peak size of the tensors on a GPU, or else that of the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Speedometer(TrainerCallback):
    """Times whole steps, with the wait for their data, and leaves out logging, evaluation and saving."""

    def __init__(self, plan: Plan) -> None:
        cost, args = estimate(plan), plan.args
        self._device, self._start = args.device, 0.0
        self._durations: list[float] = []
        self._per_step = {
            "tokens_per_second": cost.tokens / plan.recipe.max_steps,
            "flops_per_second": cost.flops / plan.recipe.max_steps,
        }
        if args.device.type == "cuda" and args.autocast_dtype and (peak := peak_flops(torch.cuda.get_device_name())):
            self._per_step["mfu"] = self._per_step["flops_per_second"] / (args.world_size * peak)

    def _restart(self, *_: object, **__: object) -> None:
        self._start = time.perf_counter()

    on_epoch_begin = on_log = on_evaluate = on_save = _restart

    def on_step_end(self, *_: object, **__: object) -> None:
        torch.get_device_module(self._device).synchronize()  # The optimizer's kernels may still be running.
        self._durations.append(time.perf_counter() - self._start)
        self._restart()

    def take_reading(self) -> dict[str, float]:
        """Returns the throughput since the last reading."""
        durations, self._durations = self._durations, []
        reading = {key: amount * len(durations) / sum(durations) for key, amount in self._per_step.items()}
        return reading | {"peak_memory_bytes": _peak_memory(self._device)}
