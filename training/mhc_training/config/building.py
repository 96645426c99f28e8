"""Builds a plan's model, and switches on what the plan asks of it."""

import copy
from typing import Any

import torch

from modeling_mhc.inference import fuse_if_released
from modeling_mhc.io.sizes import language_model_class

from .plan import Plan


def fresh_model(plan: Plan, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    """Returns a model with random weights and a config of its own, for a trial. `options` go to `from_config`."""
    model = language_model_class(plan.config).from_config(copy.deepcopy(plan.config), dtype=dtype, **options)
    set_up_connections(model, plan)
    return model


def set_up_connections(model: Any, plan: Plan) -> None:
    if plan.is_released:
        fuse_if_released(model)
        return
    model.set_hc_stream_dtype(plan.stream_dtype)
    if plan.options.stream_recompute:
        model.enable_stream_recompute()
