"""Times a step of a plan on this machine, with made-up tokens."""

import statistics
import time

import torch

from modeling_mhc.hf_compat import enable_checkpointing

from ..building import fresh_model
from ..plan import Plan

_TIMED_PASSES = 3


def seconds_per_step(plan: Plan) -> float | None:
    """Times the model alone. Returns None for a layout that splits it, which one process cannot time."""
    if plan.layout.is_split:
        return None
    args, times = plan.args, []
    model = plan.options.apply_tuning(fresh_model(plan)).to(args.device).train()
    if args.recomputes_layers:
        enable_checkpointing(model)
    length = max(2, round(plan.mean_length or plan.recipe.sequence_length))
    ids = torch.randint(plan.config.vocab_size, (args.per_device_train_batch_size, length))
    ids = ids.to(args.device)
    for _ in range(1 + _TIMED_PASSES):  # The first pass compiles the kernels, so it is not counted.
        start = time.perf_counter()
        with torch.autocast(args.device.type, args.autocast_dtype, enabled=args.autocast_dtype is not None):
            loss = model(ids, labels=ids, use_cache=False, **plan.loss_options).loss
        loss.backward()
        torch.get_device_module(args.device).synchronize()
        times.append(time.perf_counter() - start)
    return float(statistics.median(times[1:]) * args.gradient_accumulation_steps)
