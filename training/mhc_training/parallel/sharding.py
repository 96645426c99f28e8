"""FSDP2 for our models."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from modeling_mhc.precision import FullPrecisionModule


def shard_model(model: nn.Module, param_dtype: torch.dtype | None = None, **options: Any) -> None:
    """Applies `fully_shard` to each layer and to the model. Do it before the optimizer is made.

    FSDP2 gives each group of parameters one dtype, so the connections and routers are groups of their own and stay
    float32 while the rest is gathered in `param_dtype`. `options`, such as `mesh`, go to `fully_shard`.
    """
    unchanged = MixedPrecisionPolicy(cast_forward_inputs=False)
    mixed = MixedPrecisionPolicy(param_dtype=param_dtype, reduce_dtype=torch.float32)
    # They are small, and the root is needed again at once, so neither is gathered twice.
    gathered_once: dict[str, Any] = options | {"reshard_after_forward": False}
    for module in list(model.modules()):
        if isinstance(module, FullPrecisionModule):
            fully_shard(module, mp_policy=unchanged, **gathered_once)
    for module in list(model.modules()):
        if isinstance(module, GradientCheckpointingLayer):
            # The streams keep the dtype that the model gave them.
            fully_shard(module, mp_policy=replace(mixed, cast_forward_inputs=False), **options)
    fully_shard(model, mp_policy=mixed, **gathered_once)
