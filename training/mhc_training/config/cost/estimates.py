"""Estimates a run's cost before any weight is allocated."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.kinds import kind_of
from mhc_configuration.upgraded import expert_width_field
from mhc_kernels.recompute import best_block_size
from modeling_mhc.io.sizes import count_parameters, skeleton
from modeling_mhc.upgrade.fused.families import is_released

from ...parallel.layout import Layout
from ..plan import Plan
from .holdings import holdings, tuned_skeleton

LESS_MEMORY = (
    "Lower per_device_train_batch_size, or set activation_checkpointing or stream_recompute: these do not change the "
    "results, and can be set on --resume. Or lower sequence_length, or shard the model with FSDP2."
)
_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@dataclass(frozen=True)
class Estimates:
    parameters: int
    trainable_parameters: int
    active_parameters: int  # Counts the parameters used for one token, as the paper's Table 5 does.
    tokens: int
    flops: float
    state_bytes: int  # On each process: weights, gradients and the optimizer's moments, in float32.
    gradient_bytes: int
    checkpoint_bytes: int
    run_bytes: int  # The checkpoints that are kept, and the final model.
    activation_bytes: int

    @property
    def least_bytes(self) -> int:
        """A lower bound on the memory. The gradients can take the place of the activations as those are freed."""
        return max(self.state_bytes, self.state_bytes - self.gradient_bytes + self.activation_bytes)


def estimate(plan: Plan) -> Estimates:
    config, recipe, args = plan.text_config, plan.recipe, plan.args
    length = plan.mean_length or recipe.sequence_length
    total, active, _, in_mtp = count_parameters(skeleton(plan.config))
    is_frozen, model = plan.options.lora or plan.options.connections_only, tuned_skeleton(plan)
    held = max(holdings(model, plan.layout, args.optim), key=lambda row: row.state_bytes)
    (whole,) = holdings(model, Layout(processes=1), args.optim)

    # Causal attention reads half of the sequence on average. The backward pass costs twice the forward pass, or the
    # same as it if the weights are frozen.
    attention = config.num_attention_heads * _head_sizes(config) * length / 2
    own = (4 if is_frozen else 6) * active + 6 * config.num_hidden_layers * attention
    if plan.options.mtp_only:  # The main model runs only its forward pass.
        own /= 3
    ahead = (4 if is_frozen else 6) * in_mtp + 6 * config.num_mtp_layers * attention if plan.trains_mtp else 0
    tokens = round(recipe.max_steps * recipe.global_batch_size * length)

    per_token = activation_bytes_per_token(
        config,
        element_size=4 if args.mixed_precision == "no" else 2,
        checkpointing=args.recomputes_layers,
        stream_recompute=plan.options.stream_recompute,
        keeps_logits=not plan.loss_options and plan.layout.pipeline_size == 1,
    )
    model_bytes = int(4 * (whole.gradients if plan.options.lora else whole.weights))
    checkpoint_bytes, every = model_bytes + int(4 * whole.moments), recipe.save_steps
    saves = 0 if args.save_strategy == "no" else math.ceil(recipe.max_steps / every if every >= 1 else 1 / (every or 1))
    return Estimates(
        parameters=total,
        trainable_parameters=model.num_parameters(only_trainable=True),
        active_parameters=active,
        tokens=tokens,
        flops=(own + ahead) * tokens,
        state_bytes=held.state_bytes,
        gradient_bytes=int(4 * held.gradients),
        checkpoint_bytes=checkpoint_bytes,
        run_bytes=model_bytes + checkpoint_bytes * min(saves, args.save_total_limit or saves),
        activation_bytes=per_token
        * (not plan.options.mtp_only)
        * args.per_device_train_batch_size
        * recipe.sequence_length,
    )


def _head_sizes(config: ModelConfig) -> int:
    """Returns the head sizes of a query and of a value."""
    if hasattr(config, "v_head_dim"):
        return int(config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
    return int(2 * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads))


def activation_bytes_per_token(
    config: ModelConfig, element_size: int, checkpointing: bool, stream_recompute: bool, keeps_logits: bool = True
) -> int:
    """Returns a lower bound, from the large tensors that a forward pass keeps."""
    width, layers, top_k = config.hidden_size, config.num_hidden_layers, getattr(config, "num_experts_per_tok", 0)
    # For an unfused kind, or one of Transformers' own models, only one hidden state is sure to be kept.
    kind = None if is_released(config.model_type) else kind_of(config)
    streams = config.hc_mult if kind and kind.has_streams and kind.is_fused else 1
    dense_layers = min(layers, getattr(config, "first_k_dense_replace", 0)) if top_k else layers
    experts = top_k and getattr(config, expert_width_field(config)) * (top_k + getattr(config, "n_shared_experts", 0))
    kept_streams = streams / best_block_size(2 * layers, streams) if stream_recompute else streams
    connection = 0 if streams == 1 else width * (kept_streams + 1)
    common = 2 * (3 * width + connection) + 2 * config.num_attention_heads * _head_sizes(config)
    dense = common + 4 * getattr(config, "intermediate_size", 0)
    sparse = common + 4 * experts + 2 * top_k * width
    kept = dense_layers * dense + (layers - dense_layers) * sparse
    if checkpointing:
        kept = layers * streams * width + kept // layers
    # The logits and their softmax are both kept, in float32.
    return int(element_size * kept + keeps_logits * 2 * 4 * config.vocab_size)


def host_memory() -> int:
    """Returns each process's share of main memory. A container or a batch job may have less than the machine."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return int(min(limits)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def memory_shortage(plan: Plan, estimates: Estimates) -> str | None:
    """Returns why the run cannot fit, if that is certain."""
    device = plan.args.device
    available = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else host_memory()
    offloads = plan.layout.is_split and (
        os.environ.get("FSDP_OFFLOAD_PARAMS", "").lower() == "true"
        or (plan.args.fsdp_plugin_args or {}).get("cpu_offload")
    )
    needed = estimates.activation_bytes if offloads else estimates.least_bytes
    size = f"{estimates.parameters / 1e9:.2f}B parameters"
    if needed > available:
        advice = "Choose a smaller model, or shard it over more processes with FSDP2."
        if offloads or estimates.state_bytes < available:
            advice = LESS_MEMORY
        takes = f"Training {size} takes at least {gib(needed)} on each process"
        return f"{takes}, and {device} has {gib(available)}. {advice}"
    if not plan.layout.is_split and 4 * estimates.parameters > host_memory():
        return (
            f"Each process builds the {size} in {gib(4 * estimates.parameters)} of main memory before moving them to "
            f"its device, but has only {gib(host_memory())}. Shard the model with FSDP2, or start fewer processes on "
            "each node."
        )
    return None


def gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def describe_batch(plan: Plan) -> str:
    args, recipe = plan.args, plan.recipe
    return (
        f"{recipe.global_batch_size} sequences of {'up to ' * bool(plan.mean_length)}{recipe.sequence_length} tokens = "
        f"{plan.layout} x {args.per_device_train_batch_size} per device "
        f"x {args.gradient_accumulation_steps} accumulated"
    )
