"""Builds the optimizer's parameter groups and the learning-rate schedules."""

import math
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from modeling_mhc.connections.base import is_connection_weight
from modeling_mhc.connections.discovery import is_connection
from modeling_mhc.connections.optimizer_hints import declared_lr_scales, exempt_from_decay

Group = dict[str, Any]


def parameter_groups(
    model: nn.Module,
    weight_decay: float = 0.1,
    *,
    learning_rate: float | None = None,
    embedding_lr_scale: float = 1.0,
    hc_lr_scale: float = 1.0,
) -> list[Group]:
    """Returns the parameter groups for an optimizer, as a list of dicts.

    Matrices get weight decay, except those in a connection's `no_weight_decay`. Vectors, such as the norms' weights,
    get none. The first two groups have the plain learning rate, with and without decay, even if they are empty.

    Args:
        model: Any module. Its frozen parameters are left out.
        weight_decay: The weight decay of the matrices.
        learning_rate: The optimizer's learning rate. It is needed if any parameter has a scale other than 1.
        embedding_lr_scale: Multiplies the learning rate of the input embedding, and of a head that is tied to it.
        hc_lr_scale: Multiplies the learning rate of the connections, on top of their own `lr_scales`.
    """
    given = {"learning_rate": learning_rate or 0, "embedding_lr_scale": embedding_lr_scale, "hc_lr_scale": hc_lr_scale}
    for name, value in given.items():
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be at least 0 and finite; got {value}.")
    if learning_rate is None and (embedding_lr_scale, hc_lr_scale) != (1, 1):
        raise ValueError("embedding_lr_scale and hc_lr_scale need the learning_rate that they multiply.")
    if learning_rate is None and (scaled := scaled_by_connections(model)):
        raise ValueError(f"{scaled[0]} has a learning-rate scale of its own, so pass the learning_rate to multiply.")

    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    parts = _connection_parts(model)
    connections = {weight for part in parts for weight in part.parameters(recurse=False)}
    own_scales, exempt = declared_lr_scales(parts), exempt_from_decay(parts)
    members: dict[tuple[bool, float], list[nn.Parameter]] = {(True, 1): [], (False, 1): []}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            connects = weight in connections or is_connection_weight(name)
            scale = embedding_lr_scale if weight in embeddings else hc_lr_scale if connects else 1
            decays = weight.ndim > 1 and weight not in exempt
            members.setdefault((decays, scale * own_scales.get(weight, 1)), []).append(weight)
    return [
        {"params": weights, "weight_decay": weight_decay if decays else 0.0}
        | ({"lr": scale * learning_rate, "lr_scale": scale} if learning_rate is not None and scale != 1 else {})
        for (decays, scale), weights in members.items()
    ]


def scaled_by_connections(model: nn.Module) -> list[str]:
    """Returns the names of the trained parameters to which a connection gives a learning-rate scale other than 1."""
    scales = declared_lr_scales(_connection_parts(model))
    return [name for name, weight in model.named_parameters() if weight.requires_grad and scales.get(weight, 1) != 1]


def _connection_parts(model: nn.Module) -> list[nn.Module]:
    """Lists the connections, the head that collapses their state, and the modules within those."""
    roots = [module for name, module in model.named_modules() if is_connection(module) or name.endswith("hc_head")]
    return [part for root in roots for part in root.modules()]


def step_schedule(optimizer: Optimizer, warmup_steps: int, total_steps: int, *, decay_share: float = 0.0) -> LambdaLR:
    """Returns the paper's learning-rate schedule, as a `LambdaLR`.

    After a linear warm-up the learning rate is constant. It drops to 0.316 of that at 80% of the steps, and to 0.1 at
    90%.

    Args:
        optimizer: The optimizer to schedule.
        warmup_steps: The number of steps of warm-up.
        total_steps: The number of steps in the run.
        decay_share: If it is above 0, a linear decay to 0 over this last fraction of the run replaces the two drops.
    """
    if warmup_steps < 0 or total_steps < 1:
        raise ValueError(
            f"warmup_steps must be at least 0 and total_steps at least 1; got {warmup_steps} and {total_steps}."
        )
    if not 0 <= decay_share <= 1:
        raise ValueError(f"decay_share must be from 0 to 1; got {decay_share}.")
    factor = partial(_lr_factor, warmup_steps=warmup_steps, total_steps=total_steps, decay_share=decay_share)
    return LambdaLR(optimizer, factor)


def _lr_factor(finished_steps: int, warmup_steps: int, total_steps: int, decay_share: float) -> float:
    warmed_up = min(1.0, (finished_steps + 1) / max(1, warmup_steps))
    if decay_share:
        return warmed_up * min(1.0, max(0, total_steps - finished_steps) / (decay_share * total_steps))
    if 10 * finished_steps >= 9 * total_steps:
        return 0.1 * warmed_up
    if 10 * finished_steps >= 8 * total_steps:
        return 0.316 * warmed_up
    return warmed_up
