"""What a run will take, worked out before any weight is allocated."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from mhc_configuration.hc_fields import ModelConfig
from mhc_kernels.recompute import best_block_size
from modeling_mhc.io.sizes import count_parameters, skeleton

from .peak_memory import optimizer_moments, peak_tensor_bytes
from .plan import Plan

LESS_MEMORY = (
    "Lower per_device_train_batch_size, or set activation_checkpointing or stream_recompute: these keep the results, "
    "and --resume takes them. Or lower sequence_length, or shard the model with FSDP2."
)
_LATER_GROWTH = 2**29  # Typical of what a run adds to the program: the kernels, the data, and holes in the heap.
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Estimates:
    parameters: int
    active_parameters: int  # Those that one token is multiplied by, as Table 5 counts them.
    tokens: int
    flops: float
    state_bytes: int  # On each process: weights, gradients and the optimizer's moments, in float32.
    gradient_bytes: int
    checkpoint_bytes: int
    activation_bytes: int

    @property
    def least_bytes(self) -> int:
        """The gradients can take the place of the activations as those are freed."""
        return max(self.state_bytes, self.state_bytes - self.gradient_bytes + self.activation_bytes)


def estimate(plan: Plan) -> Estimates:
    config, recipe, args = plan.config, plan.recipe, plan.args
    total, active, connections = count_parameters(model := skeleton(config))
    is_frozen = plan.options.lora or plan.options.connections_only
    trained, shards = connections if is_frozen else total, args.world_size if args.is_sharded else 1
    moments = optimizer_moments(plan, model, trained)

    # Causal attention meets half of the sequence. The backward pass costs twice the forward one, or as much if frozen.
    attention = config.num_hidden_layers * config.num_attention_heads * _head_sizes(config) * recipe.sequence_length / 2
    tokens = recipe.max_steps * recipe.global_batch_size * recipe.sequence_length

    per_token = activation_bytes_per_token(
        config,
        element_size=4 if args.mixed_precision == "no" else 2,
        checkpointing=bool(args.activation_checkpointing),
        stream_recompute=plan.options.stream_recompute,
    )
    return Estimates(
        parameters=total,
        active_parameters=active,
        tokens=tokens,
        flops=((4 if is_frozen else 6) * active + 6 * attention) * tokens,
        state_bytes=4 * (total + trained + moments) // shards,
        gradient_bytes=4 * trained // shards,
        checkpoint_bytes=4 * (trained if plan.options.lora else total) + 4 * moments,
        activation_bytes=per_token * args.per_device_train_batch_size * recipe.sequence_length,
    )


def _head_sizes(config: ModelConfig) -> int:
    """A query's and a value's."""
    if hasattr(config, "v_head_dim"):
        return int(config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
    return int(2 * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads))


def activation_bytes_per_token(
    config: ModelConfig, element_size: int, checkpointing: bool, stream_recompute: bool
) -> int:
    """A lower bound: the large tensors that a forward pass keeps."""
    width, layers, top_k = config.hidden_size, config.num_hidden_layers, getattr(config, "num_experts_per_tok", 0)
    streams = 1 if config.hc_kind == "residual" else config.hc_mult
    dense_layers = min(layers, getattr(config, "first_k_dense_replace", 0)) if top_k else layers
    experts = top_k and config.moe_intermediate_size * (top_k + getattr(config, "n_shared_experts", 0))
    kept_streams = streams / best_block_size(2 * layers, streams) if stream_recompute else streams
    connection = 0 if streams == 1 else width * (kept_streams + 1)
    common = 2 * (3 * width + connection) + 2 * config.num_attention_heads * _head_sizes(config)
    dense = common + 4 * config.intermediate_size
    sparse = common + 4 * experts + 2 * top_k * width
    kept = dense_layers * dense + (layers - dense_layers) * sparse
    if checkpointing:
        kept = layers * streams * width + kept // layers
    return int(element_size * kept + 2 * 4 * config.vocab_size)  # The logits and their softmax, in float32.


def _host_memory() -> int:
    """Each process's share. A container or a batch job may have less than the machine."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return int(min(limits)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def memory_shortage(plan: Plan, estimates: Estimates) -> str | None:
    """Why the run cannot fit, if that is certain."""
    device = plan.args.device
    available = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else _host_memory()
    offloads = plan.args.is_sharded and (
        os.environ.get("FSDP_OFFLOAD_PARAMS", "").lower() == "true"
        or (plan.args.fsdp_plugin_args or {}).get("cpu_offload")
    )
    needed = estimates.activation_bytes if offloads else estimates.least_bytes
    size = f"{estimates.parameters / 1e9:.2f}B parameters"
    if needed > available:
        advice = "Choose a smaller model, or shard it over more processes with FSDP2."
        if offloads or estimates.state_bytes < available:
            advice = LESS_MEMORY
        takes = f"Training {size} takes at least {_gib(needed)} on each process"
        return f"{takes}, and {device} has {_gib(available)}. {advice}"
    if 4 * estimates.parameters > _host_memory():
        return (
            f"Each process builds the {size} in {_gib(4 * estimates.parameters)} of main memory before it moves or "
            f"shards them, and has {_gib(_host_memory())}. Start fewer processes on each node."
        )
    return None


def _gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def _describe_memory(plan: Plan, estimates: Estimates) -> tuple[str, str]:
    """The peak, and whether it fits."""
    device, state = plan.args.device, f"{_gib(estimates.state_bytes)} of weights, gradients and optimizer"
    # On a CPU, Python and its libraries share the memory.
    program = psutil.Process().memory_info().rss + _LATER_GROWTH if device.type == "cpu" else 0
    try:
        peak = program + peak_tensor_bytes(plan)
    except RuntimeError as error:  # A user's constraint, or a dynamic RoPE, may read a tensor's values.
        cause = str(error).partition("\n")[0]
        floor = f"at least {_gib(estimates.least_bytes)} on each process, with {state}"
        return floor, f"not known, since this model cannot take a step without data ({cause})"
    available = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else _host_memory()
    verdict = (
        f"yes, on {device}" if peak < available else f"probably not: {device} has {_gib(available)}. {LESS_MEMORY}"
    )
    return f"about {_gib(peak)} at the peak on each process, with {state}", verdict


def describe(plan: Plan, estimates: Estimates) -> str:
    recipe, (memory, verdict) = plan.recipe, _describe_memory(plan, estimates)
    rows = {
        "Recipe": f"{plan.preset}: {recipe.max_steps:,} steps at a learning rate of {recipe.learning_rate:g}",
        "Batch": describe_batch(plan),
        "Parameters": f"{estimates.parameters:,} ({estimates.active_parameters:,} active)",
        "Tokens": f"{estimates.tokens:,}",
        "FLOPs": f"about {estimates.flops:.2e}",
        "Memory": memory,
        "Checkpoint": f"{_gib(estimates.checkpoint_bytes)} on disk",
        "Fits here": f"no. {shortage}" if (shortage := memory_shortage(plan, estimates)) else verdict,
    }
    return "\n".join(f"{name + ':':12}{value}" for name, value in rows.items())


def describe_batch(plan: Plan) -> str:
    args, recipe = plan.args, plan.recipe
    processes = "1 process"
    if args.world_size > 1:
        processes = f"{args.world_size} processes ({'FSDP2' if args.is_sharded else 'DDP'})"
    return (
        f"{recipe.global_batch_size} sequences of {recipe.sequence_length} tokens = {processes} x "
        f"{args.per_device_train_batch_size} at once x {args.gradient_accumulation_steps} accumulated"
    )
