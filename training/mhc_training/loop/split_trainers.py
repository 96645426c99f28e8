"""The trainers of runs in which no process holds the whole model. They take it on the meta device, and fill it."""

import re
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from transformers import set_seed

from modeling_mhc.hf_compat import enable_checkpointing
from modeling_mhc.io.loading import fetch
from modeling_mhc.io.sizes import skeleton
from modeling_mhc.io.weights import saved_shapes, write_weights

from ..config.plan import Plan
from ..parallel import weights
from ..parallel.layout import round_size
from ..parallel.pipeline import Batch, Pipeline, Score, cut_into_stages
from ..parallel.sharding import (
    Meshes,
    average_expert_gradients,
    clip_across_meshes,
    even_shards,
    set_timeout,
    shard_model,
    spread_experts,
)
from .trainer import RecipeTrainer


def trainer_class(plan: Plan) -> type[RecipeTrainer]:
    if plan.layout.pipeline_size > 1:
        return PipelineTrainer
    return ShardedTrainer if plan.layout.is_split else RecipeTrainer


class ShardedTrainer(RecipeTrainer):
    """The trainer for FSDP2, expert parallelism, or both."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        state, layout = self.accelerator.state, self.plan.layout
        if not self.is_fsdp_enabled:
            # With FSDP requested, the version comes from the FSDP config or the launcher's environment variables.
            defaults = {} if layout.uses_fsdp else {"fsdp_version": 2}
            # On a CPU, Accelerate would silently fall back to DDP, though FSDP2 works there.
            state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args or defaults)
            PartialState().distributed_type = state.distributed_type = DistributedType.FSDP
            self.is_fsdp_enabled = True
            # Accelerate's FSDP barrier would use the accelerator that torch was built for, not the CPU.
            if self.args.device.type == "cpu":
                PartialState().wait_for_everyone = torch.distributed.barrier
        if state.fsdp_plugin.fsdp_version != 2:
            raise ValueError("FSDP1 cannot keep the connections in float32. Set fsdp_version to 2.")
        if layout.is_model_parallel and self.accelerator.torch_device_mesh is not None:
            raise ValueError("Expert and pipeline parallelism make their own mesh. Remove parallelism_config.")
        if layout.is_model_parallel or (self.args.fsdp and "state_dict_type" not in (self.args.fsdp_config or {})):
            # Trainer's default would gather every checkpoint on one process.
            state.fsdp_plugin.state_dict_config = state.fsdp_plugin.optim_state_dict_config = None
            state.fsdp_plugin.set_state_dict_type("SHARDED_STATE_DICT")

    def place_model(self, resuming: bool) -> None:
        """Shards and fills the model.

        Accelerate then leaves it alone: its own sharding would cast connections to bf16.
        """
        plugin = self.accelerator.state.fsdp_plugin
        if plugin.activation_checkpointing:
            enable_checkpointing(self.model)
        timeout = timedelta(seconds=self.args.ddp_timeout)
        self.meshes = Meshes(self.plan.layout, self.args.device.type, timeout)
        if (launchers := self.accelerator.torch_device_mesh) is not None:
            set_timeout(launchers, timeout)
        offloads = isinstance(plugin.cpu_offload, CPUOffloadPolicy)
        for root in self._split(
            reshard_after_forward=plugin.reshard_after_forward, offload_policy=plugin.cpu_offload or OffloadPolicy()
        ):
            root.to_empty(device="cpu" if offloads else self.args.device)
        for buffer in self.model.buffers():
            buffer.data = buffer.data.to(self.args.device)

        config, options = self.plan.config, self.plan.options
        weights.fill(self.model.get_base_model() if options.lora else self.model, weights.initial_buffers(config))
        if options.model and (options.lora or not resuming):  # A LoRA checkpoint does not hold the base model.
            weights.fill_from_folder(self.model, fetch(options.model, "config.json"))
        set_seed(self.args.seed)
        if options.lora:
            weights.fill(self.model, weights.initial_adapters(config, options.apply_tuning))
        elif not (options.model or resuming):
            weights.fill(self.model, weights.initial_weights(config))
        set_seed(self.args.seed)

    def _split(self, **options: Any) -> list[nn.Module]:
        """Shards the model, and returns FSDP2's roots."""
        self._shard(self.model, **options)
        return [self.model]

    def _shard(self, root: nn.Module, **options: Any) -> None:
        dtype, mesh = self.plan.args.autocast_dtype, self.meshes.dense
        if (launchers := self.accelerator.torch_device_mesh) is not None:
            mesh = launchers[tuple(self.accelerator.parallelism_config.fsdp_dim_names)]
        if self.plan.layout.expert_size > 1:
            spread_experts(root, self.meshes, dtype, **options)
        shard_model(root, dtype, mesh=mesh, shard_placement_fn=partial(even_shards, mesh), **options)

    def finish_gradients(self) -> None:
        super().finish_gradients()
        if self.plan.layout.expert_size > 1:
            average_expert_gradients(self.model, self.plan.layout.expert_size)

    def clip_gradients(self, limit: float) -> Tensor | None:
        if not self.plan.layout.is_model_parallel:
            return None
        return clip_across_meshes(self.model.parameters(), limit, self.args.device)

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        optimizer = super().create_optimizer(model)
        self._optimized = [list(group["params"]) for group in optimizer.param_groups]
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        """Creates the schedule, once the optimizer's weights are put right.

        Accelerate has just matched them by address, and so mixed up those of which this rank has no shard.
        """
        assert self.optimizer is not None
        for group, members in zip(self.optimizer.param_groups, self._optimized, strict=True):
            group["params"] = members
        return super().create_scheduler(num_training_steps, optimizer)

    def save_final_model(self, publish: Callable[[Callable[[Path], None]], None]) -> None:
        model, is_adapter = self.unwrapped_model, self.plan.options.lora
        trained = {
            name: weight for name, weight in model.named_parameters() if re.search(r"\.(lora_|modules_to_save)", name)
        }
        shapes = trained if is_adapter else saved_shapes(skeleton(self.plan.config))
        tensors = weights.gather(model, shapes, self.meshes.pipeline, self.args.device)

        def save(path: Path) -> None:
            if is_adapter:
                model.save_pretrained(path, state_dict={name: each.cpu() for name, each in tensors})
            elif self.plan.is_released:
                # Only Transformers knows these models' on-disk layout. FSDP2's wrapper classes mislead it, so save
                # through an unwrapped skeleton.
                skeleton(model.config).save_pretrained(path, state_dict={name: each.cpu() for name, each in tensors})
            else:
                model.save_pretrained(path, state_dict={})
                write_weights(path, self.plan.config.model_type, shapes, tensors)

        if self.args.should_save:
            publish(save)
        deque(tensors, maxlen=0)  # The other ranks write nothing, but must join every gather.


class PipelineTrainer(ShardedTrainer):
    @property
    def padding_multiple(self) -> int:
        """Pads to the full length, since the pipeline's buffers have one shape."""
        return self.plan.recipe.sequence_length

    def _split(self, **options: Any) -> list[nn.Module]:
        plan, mesh = self.plan, self.meshes.pipeline
        stages = cut_into_stages(
            self.model, plan.layout, mesh.get_local_rank(), plan.args.autocast_dtype or torch.float32
        )
        self.pipeline, self._waiting = Pipeline(stages, mesh, self.args.device), list[Batch]()
        self._micro_batches = mesh.size() * self.args.gradient_accumulation_steps
        for stage in stages.values():
            # The pipeline schedule gathers the weights once per round.
            self._shard(stage, **options | {"reshard_after_forward": False})
        # The model itself is never called. This only tells Accelerate that it is sharded.
        fully_shard(self.model, mesh=self.meshes.dense, ignored_params=set(self.model.parameters()))
        return [*stages.values()]

    def run_micro_batch(self, model: nn.Module, inputs: Batch, *args: Any) -> Tensor:
        """Queues the micro-batch until there are enough to fill a round of the pipeline."""
        self._waiting.append(inputs)
        if len(self._waiting) < round_size(self.args.gradient_accumulation_steps):
            return torch.zeros((), device=self.args.device)
        batches, self._waiting = self._waiting, []
        # Count the whole step's target tokens per pipeline replica, since FSDP2 averages over the replicas.
        targets: float = self._micro_batches * inputs["labels"][:, 1:].numel()
        if self.data.chat_format:  # Trainer has counted the scored tokens of all processes.
            targets = float(args[0]) / self.plan.layout.data_size
        losses = self.pipeline.train(batches, 1 / targets, self.mtp.weight if self.mtp else 0.0)
        # Trainer averages the loss over all ranks, but only the rank with the head has one.
        loss, mtp_loss = (each * self.plan.layout.pipeline_size for each in losses)
        return self.mtp.take_out(loss, mtp_loss) if self.mtp else loss

    def max_violation(self) -> float | None:
        """Averages over the routers of all stages."""
        routers = len(self.balancer.peak_gradients)
        sums = torch.tensor([routers * (super().max_violation() or 0.0), routers], device=self.args.device)
        torch.distributed.all_reduce(sums, group=self.meshes.pipeline.get_group())
        return float(sums[0] / sums[1]) if sums[1] else None

    def score(self, batch: Batch) -> Score:
        return self.pipeline.score(batch)
