"""How each preset is trained: the paper's optimizer and schedule, and Table 5's sizes."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Self

from torch import nn


@dataclass(frozen=True)
class Recipe:
    sequence_length: int
    batch_size: int  # Sequences in one optimizer step, over all processes.
    micro_batch_size: int  # The most that one process takes at once.
    steps: int
    warmup_steps: int
    learning_rate: float
    adam_betas: tuple[float, float] = (0.9, 0.95)
    adam_epsilon: float = 1e-20
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    bias_update_rate: float = 0.001

    def with_steps(self, steps: int) -> Self:
        """A shorter run warms up for the same share of its steps."""
        if steps < 1:
            raise ValueError(f"The number of steps must be at least 1; got {steps}.")
        warmup_steps = min(self.warmup_steps, math.ceil(self.warmup_steps * steps / self.steps))
        return dataclasses.replace(self, steps=steps, warmup_steps=warmup_steps)

    def learning_rate_factor(self, finished_steps: int) -> float:
        """A linear warm-up, then 0.316 of the rate from 80% of the steps and 0.1 of it from 90%."""
        if 10 * finished_steps >= 9 * self.steps:
            return 0.1
        if 10 * finished_steps >= 8 * self.steps:
            return 0.316
        return min(1.0, (finished_steps + 1) / max(1, self.warmup_steps))

    def split_batch(self, processes: int) -> tuple[int, int]:
        """The per-process batch and the accumulation steps that make up the global batch."""
        if self.batch_size % processes:
            raise ValueError(f"A batch of {self.batch_size} sequences cannot be shared by {processes} processes.")
        share = self.batch_size // processes
        micro_batch = max(size for size in range(1, self.micro_batch_size + 1) if share % size == 0)
        return micro_batch, share // micro_batch


def _table_5(batch_size: int, steps: int, learning_rate: float) -> Recipe:
    return Recipe(4096, batch_size, micro_batch_size=1, steps=steps, warmup_steps=2000, learning_rate=learning_rate)


RECIPES = {
    "tiny": Recipe(256, batch_size=8, micro_batch_size=8, steps=360, warmup_steps=40, learning_rate=3e-3),
    "small": Recipe(1024, batch_size=16, micro_batch_size=4, steps=600, warmup_steps=60, learning_rate=1e-3),
    "3b": _table_5(batch_size=320, steps=30_000, learning_rate=8.6e-4),
    "9b": _table_5(batch_size=512, steps=50_000, learning_rate=5.9e-4),
    "27b": _table_5(batch_size=1280, steps=50_000, learning_rate=4.0e-4),
    "3b-1t": _table_5(batch_size=2560, steps=100_000, learning_rate=9.0e-4),
}


def decayed_parameter_names(model: nn.Module) -> list[str]:
    """Matrices decay. Vectors do not: the norms, and the connections' `base` and `scale`."""
    return [name for name, parameter in model.named_parameters() if parameter.ndim > 1]
