"""Times a step of a plan on this machine, with made-up tokens."""

import statistics
import time

import torch
from transformers import AutoModelForCausalLM

from modeling_mhc.hf_compat import enable_checkpointing

from ..plan import Plan

_TIMED_PASSES = 3


def seconds_per_step(plan: Plan) -> float | None:
    """Of the model alone. None for a layout that splits it, which one process cannot time."""
    if plan.layout.is_split:
        return None
    args, times = plan.args, []
    model = AutoModelForCausalLM.from_config(plan.config, dtype=torch.float32).to(args.device).train()
    model.set_hc_stream_dtype(plan.stream_dtype)
    if plan.options.stream_recompute:
        model.enable_stream_recompute()
    if args.recomputes_layers:
        enable_checkpointing(model)
    ids = torch.randint(plan.config.vocab_size, (args.per_device_train_batch_size, plan.recipe.sequence_length))
    ids = ids.to(args.device)
    for _ in range(1 + _TIMED_PASSES):  # In the first, the kernels compile.
        start = time.perf_counter()
        with torch.autocast(args.device.type, args.autocast_dtype, enabled=args.autocast_dtype is not None):
            loss = model(ids, labels=ids, use_cache=False, **plan.loss_options).loss
        loss.backward()
        next(model.parameters()).grad.sum().item()  # Waits for the device.
        times.append(time.perf_counter() - start)
    return float(statistics.median(times[1:]) * args.gradient_accumulation_steps)
