"""Which weights decay and how fast each learns, and the learning-rate schedules."""

import math
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from modeling_mhc.connections.base import is_connection_weight
from modeling_mhc.connections.discovery import is_connection

Group = dict[str, Any]


def parameter_groups(
    model: nn.Module,
    weight_decay: float = 0.1,
    *,
    learning_rate: float | None = None,
    embedding_lr_scale: float = 1.0,
    hc_lr_scale: float = 1.0,
) -> list[Group]:
    """An optimizer's groups. Matrices decay. Vectors do not: the norms, and the connections' `base` and `scale`.

    The scales multiply `learning_rate` for the input embedding, with any head that is tied to it, and for the
    connections. The first two groups are at the plain rate, even if they are empty.
    """
    given = {"learning_rate": learning_rate or 0, "embedding_lr_scale": embedding_lr_scale, "hc_lr_scale": hc_lr_scale}
    for name, value in given.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be at least 0 and finite; got {value}.")
    if learning_rate is None and (embedding_lr_scale, hc_lr_scale) != (1, 1):
        raise ValueError("embedding_lr_scale and hc_lr_scale need the learning_rate that they multiply.")

    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    connections = {weight for module in filter(is_connection, model.modules()) for weight in module.parameters()}
    members: dict[tuple[bool, float], list[nn.Parameter]] = {(True, 1): [], (False, 1): []}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            connects = weight in connections or is_connection_weight(name)
            scale = embedding_lr_scale if weight in embeddings else hc_lr_scale if connects else 1
            members.setdefault((weight.ndim > 1, scale), []).append(weight)
    return [
        {"params": weights, "weight_decay": weight_decay if decays else 0.0}
        | ({"lr": scale * learning_rate, "lr_scale": scale} if learning_rate is not None and scale != 1 else {})
        for (decays, scale), weights in members.items()
    ]


def step_schedule(optimizer: Optimizer, warmup_steps: int, total_steps: int, *, decay_share: float = 0.0) -> LambdaLR:
    """A linear warm-up, then the paper's steps: 0.316 of the rate from 80% of the run and 0.1 of it from 90%.

    With a `decay_share` above 0, the rate instead falls in a line to 0 over that last share of the run.
    """
    if warmup_steps < 0 or total_steps < 1:
        raise ValueError(
            f"warmup_steps must be at least 0 and total_steps at least 1; got {warmup_steps} and {total_steps}."
        )
    if not 0 <= decay_share <= 1:
        raise ValueError(f"decay_share must be from 0 to 1; got {decay_share}.")
    factor = partial(_rate_factor, warmup_steps=warmup_steps, total_steps=total_steps, decay_share=decay_share)
    return LambdaLR(optimizer, factor)


def _rate_factor(finished_steps: int, warmup_steps: int, total_steps: int, decay_share: float) -> float:
    warmed_up = min(1.0, (finished_steps + 1) / max(1, warmup_steps))
    if decay_share:
        return warmed_up * min(1.0, max(0, total_steps - finished_steps) / (decay_share * total_steps))
    if 10 * finished_steps >= 9 * total_steps:
        return 0.1 * warmed_up
    if 10 * finished_steps >= 8 * total_steps:
        return 0.316 * warmed_up
    return warmed_up
