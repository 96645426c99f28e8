"""What `--dry-run` prints: a run's cost, whether it fits, and which settings would make it fit."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil
import torch

from modeling_mhc.hf_compat import CHECKPOINTING

from ...parallel.layout import Layout
from ..plan import Plan
from ..settings import Settings
from ..trainer_arguments import apply_recipe, find_conflict
from .estimates import describe_batch, estimate, gib, host_memory, memory_shortage
from .holdings import holdings, tuned_skeleton
from .peak_memory import Step, peak_tensor_bytes, step_on_fake_tensors

# A process typically grows this much during a run, from kernels, data and heap fragmentation.
_PROCESS_GROWTH_BYTES = 2**29
_USABLE_SHARE = 0.9  # The rest of a GPU's memory goes to the CUDA context, NCCL and the allocator's cache.
_MEMORY_SAVINGS: Settings = {
    "per_device_train_batch_size": 1,
    "stream_recompute": True,
    "activation_checkpointing": True,
}
_PROCESSES_IN_A_NODE = 8
_H100_FLOPS, _USUAL_MFU = 989e12, 0.3
_MAX_USEFUL_EPOCHS = 10  # More epochs teach next to nothing (arXiv 2305.16264).


@dataclass(frozen=True)
class Cluster:
    """The hardware that the run is meant for. A field that is left out takes this machine's value."""

    processes: int | None = None
    device_bytes: float | None = None
    mfu: float | None = None


def gpu_hours(flops: float, mfu: float | None = None) -> str:
    mfu = mfu or _USUAL_MFU
    hours = flops / (mfu * _H100_FLOPS) / 3600
    return f"about {f'{hours:,.0f}' if hours >= 100 else f'{hours:.2g}'} on H100s in bf16, at an MFU of {100 * mfu:g}%"


def _savings_of(plan: Plan) -> tuple[int, bool, bool]:
    return plan.args.per_device_train_batch_size, plan.options.stream_recompute, plan.args.recomputes_layers


class _Device:
    """Says what a plan, or a variant of it, needs on one of the cluster's devices."""

    def __init__(self, plan: Plan, cluster: Cluster) -> None:
        here = plan.args.device
        self._is_gpu = bool(cluster.device_bytes) or here.type != "cpu"
        # On a CPU, Python and its libraries share the memory.
        self._process_bytes = 0 if self._is_gpu else psutil.Process().memory_info().rss + _PROCESS_GROWTH_BYTES
        self._model, self._steps = tuned_skeleton(plan), dict[object, Step]()
        if cluster.device_bytes:
            self.name, self.room = (
                f"a GPU of {cluster.device_bytes / 2**30:g} GB",
                _USABLE_SHARE * cluster.device_bytes,
            )
        else:
            self.name, self.room = str(here), torch.cuda.mem_get_info(here)[0] if here.type == "cuda" else host_memory()

    def peak(self, plan: Plan) -> int:
        args = plan.args
        key = *_savings_of(plan), plan.layout.is_split or args.gradient_accumulation_steps
        if key not in self._steps:
            self._steps[key] = step_on_fake_tensors(plan, self._is_gpu)
        return self._process_bytes + peak_tensor_bytes(
            plan, self._steps[key], holdings(self._model, plan.layout, args.optim)
        )

    def fits(self, plan: Plan) -> bool:
        tokens = plan.args.per_device_train_batch_size * plan.recipe.sequence_length
        # If not even one hidden state fits, skip the step on fake tensors.
        if 2 * tokens * plan.config.hidden_size > self.room:
            return False
        rows = holdings(self._model, plan.layout, plan.args.optim)
        return all(row.state_bytes < self.room for row in rows) and self.peak(plan) < self.room


def _variants(plan: Plan, layout: Layout) -> Iterator[tuple[str, Plan]]:
    """Lists the plan on that layout with one memory saving after another, each with the flags that turn it on."""
    names = ("num_processes", "fsdp", "expert_parallel_size", "pipeline_parallel_size")
    before, after = (dict(zip(names, vars(each).values(), strict=True)) for each in (plan.layout, layout))
    before |= dict(zip(_MEMORY_SAVINGS, _savings_of(plan), strict=True))
    savings = [(key, value) for key, value in _MEMORY_SAVINGS.items() if value != before[key]]
    for count in range(len(savings) + 1):
        changes, args = dict(savings[:count]), copy.copy(plan.args)
        setattr(args, CHECKPOINTING, args.recomputes_layers or "activation_checkpointing" in changes)
        if args.recomputes_layers:  # A checkpointed layer keeps no streams, so there are none to recompute.
            changes.pop("stream_recompute", None)
        options = replace(plan.options, stream_recompute=plan.options.stream_recompute or "stream_recompute" in changes)
        with suppress(ValueError):  # Skip a variant whose layout does not divide the model or the batch.
            layout.check_model(plan.config)
            apply_recipe(args, plan.recipe, plan.settings | changes, layout)
            flags = [
                f"--{key.replace('_', '-')}" + f" {value}" * (value is not True)
                for key, value in (after | changes).items()
                if value != before[key]
            ]
            yield " ".join(flags), replace(plan, args=args, options=options, layout=layout)


def _layouts(plan: Plan, processes: int) -> Iterator[Layout]:
    """Lists layouts to try: the plan's own, and then from the simplest on. Experts stay within a node."""
    own, experts = plan.layout, getattr(plan.config, "num_local_experts", 1)
    spread = max(size for size in range(1, _PROCESSES_IN_A_NODE + 1) if not (experts % size or processes % size))
    sizes = [(own.expert_size, own.pipeline_size), *((size, stages) for stages in (1, 2, 4, 8) for size in (1, spread))]
    for choice in dict.fromkeys([(own.uses_fsdp, *sizes[0]), *((processes > 1, *each) for each in sizes)]):
        with suppress(ValueError):
            if not find_conflict(layout := Layout(processes, *choice), plan.options, plan.args):
                yield layout


def _ways_to_fit(plan: Plan, device: _Device) -> list[str]:
    """Finds up to three sets of flags with which the run fits, on as few processes as will do."""
    batch, fewest = plan.recipe.global_batch_size, plan.layout.processes
    for processes in (fewest * 2**doublings for doublings in range((batch // fewest).bit_length())):
        firsts = (
            next(
                (f"{flags} ({gib(device.peak(each))})" for flags, each in _variants(plan, layout) if device.fits(each)),
                "",
            )
            for layout in _layouts(plan, processes)
        )
        if ways := list(itertools.islice(filter(None, firsts), 3)):
            return ways
    return ["a smaller model or a shorter sequence_length"]


def _larger_micro_batch(plan: Plan, device: _Device) -> dict[str, str]:
    """Finds the largest micro-batch that fits, which on a GPU is usually the fastest."""
    own, found = plan.args.per_device_train_batch_size, {}
    settings = {key: value for key, value in plan.settings.items() if key != "gradient_accumulation_steps"}
    share = plan.recipe.global_batch_size // plan.layout.processes
    for size in range(own + 1, share // plan.layout.min_accumulation + 1):
        if share % size == 0:
            larger = replace(plan, args=copy.copy(plan.args))
            apply_recipe(larger.args, plan.recipe, settings | {"per_device_train_batch_size": size}, plan.layout)
            if not device.fits(larger):
                break
            found = {"Room for": f"--per-device-train-batch-size {size} ({gib(device.peak(larger))})"}
    return found


def _describe_repeats(plan: Plan, available: list[float]) -> dict[str, str]:
    """Says how often the data would be repeated. With no weights, all sources are read equally often."""
    wanted = estimate(plan).tokens
    passes = [(wanted / sum(available), ", ".join(source.name for source in plan.sources))]
    if plan.shares:
        parts = zip(plan.shares, available, plan.sources, strict=True)
        passes = [(share * wanted / tokens, source.name) for share, tokens, source in parts]
    most, name = max(passes)
    if most <= _MAX_USEFUL_EPOCHS:
        return {}
    return {"Data": f"too little: {name} would be read about {float(f'{most:.2g}'):,.0f} times. Pass more with --data"}


def _describe_memory(plan: Plan, cluster: Cluster) -> dict[str, str]:
    estimates, device = estimate(plan), _Device(plan, cluster)
    state = f"{gib(estimates.state_bytes)} of weights, gradients and optimizer"
    is_here = not (cluster.processes or cluster.device_bytes)
    title, shortage = ("Fits here", memory_shortage(plan, estimates)) if is_here else ("Fits", None)

    def lower_bound(cause: str) -> dict[str, str]:
        verdict = f"not known, since this model cannot take a step without data ({cause})"
        if shortage or estimates.least_bytes > device.room:
            verdict = f"no. {shortage or f'{device.name} has room for {gib(device.room)}'}"
        return {"Memory": f"at least {gib(estimates.least_bytes)} on each process, with {state}", title: verdict}

    if plan.is_released:
        return lower_bound("its attention and routing read their inputs' values")
    try:
        peak = device.peak(plan)
    except RuntimeError as error:  # A user's kind, or a dynamic RoPE, may read a tensor's values.
        return lower_bound(str(error).partition("\n")[0])
    rows = {"Memory": f"about {gib(peak)} at the peak on each process, with {state}"}
    if peak < device.room:
        return rows | (
            {title: f"no. {shortage}"}
            if shortage
            else {title: f"yes, on {device.name}"} | _larger_micro_batch(plan, device)
        )
    verdict = "no" if shortage or estimates.least_bytes > device.room else "probably not"
    ways = f"\n{'or':12}".join(_ways_to_fit(plan, device))
    return rows | {title: f"{verdict}: {device.name} has room for {gib(device.room)}", "Fits with": ways}


def describe(plan: Plan, cluster: Cluster, tokens_by_source: list[float]) -> str:
    recipe, estimates = plan.recipe, estimate(plan)
    rows = _describe_repeats(plan, tokens_by_source) | {
        "Recipe": f"{plan.preset}: {recipe.max_steps:,} steps at a learning rate of {recipe.learning_rate:g}",
        "Batch": describe_batch(plan),
        "Parameters": f"{estimates.parameters:,} ({estimates.active_parameters:,} active)",
        "Tokens": f"{estimates.tokens:,}",
        "FLOPs": f"about {estimates.flops:.2e}",
        "GPU-hours": gpu_hours(estimates.flops, cluster.mfu),
        "Checkpoint": f"{gib(estimates.checkpoint_bytes)} on disk",
        "Disk": f"{gib(estimates.run_bytes)} for the model and the kept checkpoints, and one more while saving",
    }
    if not plan.mean_length:
        size = estimates.tokens * (2 if plan.text_config.vocab_size <= 2**16 else 4)
        rows["Shards"] = f"{gib(size)} would hold these tokens"
    return "\n".join(f"{name + ':':12}{value}" for name, value in (rows | _describe_memory(plan, cluster)).items())
