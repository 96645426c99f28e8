"""The paper's weight decay and learning-rate schedule."""

from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR


def decays(parameter: nn.Parameter) -> bool:
    return parameter.ndim > 1


def parameter_groups(model: nn.Module, weight_decay: float = 0.1) -> list[dict[str, Any]]:
    """An optimizer's groups. Matrices decay. Vectors do not: the norms, and the connections' `base` and `scale`."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [
        {"params": [parameter for parameter in trained if decays(parameter)], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if not decays(parameter)], "weight_decay": 0.0},
    ]


def step_schedule(optimizer: Optimizer, warmup_steps: int, total_steps: int) -> LambdaLR:
    """A linear warm-up, then 0.316 of the rate from 80% of the steps and 0.1 of it from 90%."""
    if warmup_steps < 0 or total_steps < 1:
        raise ValueError(
            f"warmup_steps must be at least 0 and total_steps at least 1; got {warmup_steps} and {total_steps}."
        )
    return LambdaLR(optimizer, partial(_rate_factor, warmup_steps=warmup_steps, total_steps=total_steps))


def _rate_factor(finished_steps: int, warmup_steps: int, total_steps: int) -> float:
    warmed_up = min(1.0, (finished_steps + 1) / max(1, warmup_steps))
    if 10 * finished_steps >= 9 * total_steps:
        return 0.1 * warmed_up
    if 10 * finished_steps >= 8 * total_steps:
        return 0.316 * warmed_up
    return warmed_up
