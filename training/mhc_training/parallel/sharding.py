"""FSDP2 and expert parallelism for our models."""

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel
from transformers.integrations.fsdp import is_fsdp_enabled
from transformers.modeling_layers import GradientCheckpointingLayer

from modeling_mhc.connections.base import is_connection_weight
from modeling_mhc.hf_compat import was_loaded_on_its_own
from modeling_mhc.moe import AutocastExperts
from modeling_mhc.precision import FullPrecisionModule

from .layout import Layout


def shard_model(model: nn.Module, param_dtype: torch.dtype | None = None, **options: Any) -> None:
    """Shards each layer and then the whole model with FSDP2, in place. Make the optimizer afterwards.

    FSDP2 gives each group of parameters one dtype. So the connections and routers get groups of their own, in float32.

    Args:
        model: Any of our models.
        param_dtype: The dtype in which all other weights are gathered for mixed precision, such as `torch.bfloat16`.
        options: Further arguments of `fully_shard`, such as `mesh`.
    """
    if is_fsdp_enabled() and any(map(_was_loaded_with_weights, model.modules())):
        raise ValueError(
            "With fsdp_cpu_ram_efficient_loading, only rank 0 has loaded the model whole, and Accelerate does not copy "
            "a sharded model's weights to the others. Set it to false."
        )
    unchanged = MixedPrecisionPolicy(cast_forward_inputs=False)
    mixed = MixedPrecisionPolicy(param_dtype=param_dtype, reduce_dtype=torch.float32)
    # The float32 modules are small and the root is needed again at once, so neither is resharded after the forward
    # pass.
    gathered_once: dict[str, Any] = options | {"reshard_after_forward": False}
    within: set[nn.Module] = set()
    for name, module in list(model.named_modules()):
        if _stays_in_float32(name, module) and module not in within:
            within.update(module.modules())
            fully_shard(module, mp_policy=unchanged, **gathered_once)
    for module in list(model.modules()):
        if isinstance(module, GradientCheckpointingLayer):
            # Do not cast a layer's inputs: the streams and the maps of a deferred write must keep their dtypes.
            vars(module)["is_sharded_plainly"] = True
            fully_shard(module, mp_policy=replace(mixed, cast_forward_inputs=False), **options)
    fully_shard(model, mp_policy=mixed, **gathered_once)
    # FSDP2 warns about outputs that are views. A connection's carry, also in a deferred write, holds views of the
    # state, but nothing changes them in place.
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if names := {type(each).__name__ for each in (*layers, *within)}:
        warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \(({'|'.join(sorted(names))})\) returned a view")


def _stays_in_float32(name: str, module: nn.Module) -> bool:
    """Returns whether a module stays in float32. Within PEFT's wrapper, each copy is a group of its own."""
    is_stock = any(base.__module__.startswith("transformers.models.") for base in type(module).__mro__)
    has_weights = next(module.parameters(), None) is not None
    return isinstance(module, FullPrecisionModule) or (is_stock and has_weights and is_connection_weight(name))


def _was_loaded_with_weights(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and was_loaded_on_its_own(module) and module.device.type != "meta"


def set_timeout(mesh: DeviceMesh, timeout: timedelta) -> None:
    """Sets the timeout of a mesh's groups, which otherwise get torch's default."""
    for group in mesh.get_all_groups():
        group.set_timeout(timeout)


class Meshes:
    """A layout's device meshes. Neighbouring ranks split the experts, whose traffic is the heaviest."""

    def __init__(self, layout: Layout, device_type: str, timeout: timedelta) -> None:
        def mesh(copies: int, **inner: int) -> tuple[DeviceMesh, DeviceMesh]:
            """Returns the whole mesh, and the part for FSDP2, which keeps replicas in sync if each has one shard."""
            among = {"shard": copies} if layout.uses_fsdp else {"copy": copies, "shard": 1}
            sizes = {"pipeline": layout.pipeline_size} | among | inner
            whole = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
            set_timeout(whole, timeout)
            return whole, whole[tuple(among)]

        whole, self.dense = mesh(layout.data_size)
        self.pipeline = whole["pipeline"]
        if layout.expert_size > 1:
            self.sparse, self.same_experts = mesh(
                layout.data_size // layout.expert_size, experts=layout.expert_size, tensor=1
            )


def even_shards(mesh: DeviceMesh, weight: Tensor) -> Shard:
    """Chooses how to shard evenly.

    FSDP2 pads the first dimension, which for 72 experts on 32 ranks costs a third more.
    """
    count = mesh.size(-1)
    shape = (weight.to_local() if isinstance(weight, DTensor) else weight).shape
    return Shard(1 if len(shape) == 3 and shape[0] % count and not shape[1] % count else 0)


def spread_experts(model: nn.Module, meshes: Meshes, param_dtype: torch.dtype | None, **options: Any) -> None:
    """Sets up expert parallelism, in which Transformers sends the tokens to each rank's experts.

    Call it before sharding.
    """
    from transformers.distributed.expert_parallel import apply_expert_parallelism  # Older versions lack it.

    experts = {name: module for name, module in model.named_modules() if isinstance(module, AutocastExperts)}
    plan = {weight: "grouped_gemm" for name, module in experts.items() for weight, _ in module.named_parameters(name)}
    plan |= dict.fromkeys(experts, "ep_dispatch_experts")
    apply_expert_parallelism(model, meshes.sparse["experts"], meshes.sparse["tensor"], plan, "all_to_all")
    policy = MixedPrecisionPolicy(param_dtype=param_dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    mesh = meshes.same_experts
    for module in experts.values():
        fully_shard(module, mesh=mesh, mp_policy=policy, shard_placement_fn=partial(even_shards, mesh), **options)


@torch.no_grad()
def average_expert_gradients(model: nn.Module, expert_size: int) -> None:
    """Rescales the experts' gradients.

    FSDP2 has averaged over replicas, each of which summed over the ranks it served.
    """
    for module in model.modules():
        for weight in module.parameters() if isinstance(module, AutocastExperts) else ():
            if weight.grad is not None:
                weight.grad.div_(expert_size)


@torch.no_grad()
def clip_across_meshes(weights: Iterable[Any], limit: float, device: torch.device) -> Tensor:
    """Clips as `clip_grad_norm_` does, but across several meshes and pipeline stages."""
    by_copies = defaultdict(list)
    for grad in (weight.grad for weight in weights if weight.grad is not None):
        sizes = zip(grad.device_mesh.shape, grad.placements, strict=True)
        by_copies[math.prod(size for size, placement in sizes if placement.is_replicate())].append(grad.to_local())
    squared = torch.zeros((), device=device)
    for copies, shards in by_copies.items():
        squared += nn.utils.get_total_norm(shards).square().to(device) / copies
    torch.distributed.all_reduce(squared)
    if limit < math.inf:
        factor = (limit / (squared.sqrt() + 1e-6)).clamp(max=1)
        for shard in itertools.chain(*by_copies.values()):
            shard.mul_(factor.to(shard.device))
    return squared.sqrt()
