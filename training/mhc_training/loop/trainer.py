"""Transformers' `Trainer`, set up with a plan's recipe, expert balancing, whole checkpoints and guards."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, OffloadPolicy
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import (
    PreTrainedModel,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
    default_data_collator,
)
from transformers.trainer_utils import EvalLoopOutput

from modeling_mhc.connections.gains import amax_gains
from modeling_mhc.io.adapters import AdapterBase

from ..arguments import MUON
from ..balancing import ExpertBalancingCallback, Format1Balancing
from ..config.plan import Plan
from ..data.sampling.mixture import Mixture
from ..data.sampling.order import Shuffled
from ..data.sequences import collate_documents
from ..muon import Muon, with_muon_groups
from ..optimization import parameter_groups, step_schedule
from ..parallel.sharding import shard_model
from ..run_dir.folder import RunFolder
from .guards import StopOnDivergence, StopOnSignal
from .reporting import MetricsFile, ProgressBar
from .saving import TakeOverFolder, WholeCheckpoints
from .speed import Speedometer


class _ApplyChangedSettings(TrainerCallback):
    """On resuming, Trainer would keep the checkpoint's learning rate and its intervals."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: Any) -> None:
        state.compute_steps(args, state.max_steps)
        schedule = kwargs["lr_scheduler"]
        if state.global_step and isinstance(schedule, LambdaLR):
            groups = schedule.optimizer.param_groups
            for group, factor in zip(groups, schedule.lr_lambdas, strict=True):
                group["initial_lr"] = group.get("lr_scale", 1) * args.learning_rate
                group["lr"] = group["initial_lr"] * factor(schedule.last_epoch)
            schedule.base_lrs = [group["initial_lr"] for group in groups]
            schedule.get_last_lr()[:] = [group["lr"] for group in groups]


class RecipeTrainer(Trainer):
    model: Any

    def __init__(
        self, model: PreTrainedModel, plan: Plan, data: Mixture, folder: RunFolder, take_over: TakeOverFolder
    ) -> None:
        self.plan, recipe, args = plan, plan.recipe, copy.copy(plan.args)
        balancing = Format1Balancing if plan.options.began_in_format == 1 else ExpertBalancingCallback
        self.balancing = balancing(recipe.bias_update_rate, recipe.sequence_loss_weight)
        self.speedometer, self.signals, self.divergence = Speedometer(plan), StopOnSignal(), StopOnDivergence()
        self.checkpoints, self.progress_bar = WholeCheckpoints(folder, args.save_total_limit), ProgressBar()
        args.save_total_limit, metrics = None, MetricsFile(folder.metrics, take_over)
        data_seed = args.seed if args.data_seed is None else args.data_seed
        self.data, self.held_out = data, data.held_out(plan.options.max_eval_sequences)
        masking = partial(collate_documents, end=data.tokenizer.eos_token_id, opening=data.parts[0].opening)
        count, is_format_1 = recipe.max_steps * recipe.global_batch_size, plan.options.began_in_format == 1
        super().__init__(
            model,
            args,
            data_collator=masking if plan.options.document_masking else default_data_collator,
            train_dataset=data.for_training(count, data_seed, always_lists=is_format_1),
            eval_dataset=self.held_out,
            # In this order: a signal asks for a save, which those after it must see.
            callbacks=[self.speedometer, self.signals, self.divergence, take_over, metrics, self.checkpoints],
        )
        self.base = AdapterBase.of(str(plan.options.model)) if plan.options.lora and args.should_save else None
        for callback in (self.balancing, _ApplyChangedSettings()):
            self.add_callback(callback)
        if self.pop_callback(ProgressCallback):
            self.add_callback(self.progress_bar)
        if plan.args.is_sharded:
            self._shard(model)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        layout = self.accelerator.parallelism_config
        if layout is not None and layout.non_data_parallel_size > 1:
            raise ValueError("mhc train runs on DDP or FSDP2, with no tensor, context or sequence parallelism.")
        if self.plan.args.is_sharded and not self.is_fsdp_enabled:
            # On a CPU, Accelerate would run plain DDP without a word, though FSDP2 works there.
            self.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**self.args.fsdp_plugin_args or {})
            PartialState().distributed_type = self.accelerator.state.distributed_type = DistributedType.FSDP
            self.is_fsdp_enabled = True

    def _shard(self, model: PreTrainedModel) -> None:
        """Accelerate leaves a sharded model as it is. Its own sharding would gather the connections in bf16."""
        plugin, mesh = self.accelerator.state.fsdp_plugin, self.accelerator.torch_device_mesh
        if plugin.fsdp_version != 2:
            raise ValueError("FSDP1 cannot keep the connections in float32. Set fsdp_version to 2.")
        if plugin.activation_checkpointing:
            model.activation_checkpointing_enable()
        shard_model(
            model,
            self.plan.args.autocast_dtype,
            mesh=None if mesh is None else mesh[tuple(self.accelerator.parallelism_config.fsdp_dim_names)],
            reshard_after_forward=plugin.reshard_after_forward,
            offload_policy=plugin.cpu_offload or OffloadPolicy(),
        )

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        model, recipe = self.model if model is None else model, self.plan.recipe
        rates = {key: getattr(recipe, key) for key in ("learning_rate", "embedding_lr_scale", "hc_lr_scale")}
        groups = parameter_groups(model, recipe.weight_decay, **rates)
        if self.args.optim == MUON:
            adam = {"betas": (recipe.adam_beta1, recipe.adam_beta2), "eps": recipe.adam_epsilon}
            kind, options = Muon, {"params": with_muon_groups(groups, model), "lr": recipe.learning_rate, **adam}
        else:
            kind, options = self.get_optimizer_cls_and_kwargs(self.args, model)
        self.optimizer_cls_and_kwargs = kind, {"params": groups} | options
        return super().create_optimizer(model)

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        if self.plan.is_given("lr_scheduler_type"):
            return super().create_scheduler(num_training_steps, optimizer)
        optimizer = optimizer or self.optimizer
        assert optimizer is not None
        warmup_steps, decay_share = self.args.get_warmup_steps(num_training_steps), self.plan.recipe.decay_share
        self.lr_scheduler = step_schedule(optimizer, warmup_steps, num_training_steps, decay_share=decay_share)
        return self.lr_scheduler

    def get_resumed_dataloader(self, dataloader: DataLoader[Any], num_batches: int) -> DataLoader[Any]:
        """Trainer's own would count its way past every sequence so far, which takes minutes late in a large run."""
        if not isinstance(self.train_dataset, Shuffled):
            return super().get_resumed_dataloader(dataloader, num_batches)
        self.train_dataset.first = num_batches * self.args.per_device_train_batch_size * self.args.world_size
        return dataloader

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss: Tensor = super().training_step(*args, **kwargs)
        self.divergence.losses.append(loss)
        return loss

    @torch.no_grad()
    def evaluation_loop(self, dataloader: DataLoader[Any], *_: object, **__: object) -> EvalLoopOutput:
        """Trainer's own takes each batch's mean, with the copies that fill the last one on several processes."""
        # Summed as it goes: small tensors kept between the large ones fragment the heap.
        total, count, gain_sums = 0.0, 0, torch.zeros((), dtype=torch.float64)
        # Iterating draws a random number, and training must not depend on when it was evaluated.
        with torch.random.fork_rng(devices=[]):
            for batch in dataloader:
                ids = batch["input_ids"]
                output = self.model.eval()(ids, position_ids=batch.get("position_ids"), output_hc_maps=True)
                logits = output.logits[:, :-1].float()
                by_token = cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
                gains = amax_gains([maps.res for maps in output.hc_maps]).mean(1).float().to(ids.device)
                losses, gains = self.accelerator.gather_for_metrics((by_token.view(len(ids), -1).mean(1), gains))
                total, count = total + float(losses.sum()), count + len(losses)
                gain_sums = gain_sums + gains.cpu().double().sum(0)
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # No backward pass follows to do it.
        forward, backward = (gain_sums / count).amax(-1)[-2:].tolist()
        metrics = {"eval_loss": total / count, "gain_forward": forward, "gain_backward": backward}
        return EvalLoopOutput(np.empty(0), None, metrics, count)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Here, and not in a callback, so that the trackers get these as well."""
        if "loss" in logs:
            logs |= self.speedometer.take_reading()
            balancer = self.balancing.balancer
            if balancer is not None and balancer.max_violation is not None:
                logs["expert_max_violation"] = balancer.max_violation
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Trainer calls it first for each checkpoint."""
        assert output_dir is not None
        self.checkpoints.begin(Path(output_dir), self.args)
        with self.as_for_inference():
            super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save:
            self.data.tokenizer.save_pretrained(output_dir)
            if self.base:
                self.base.save_beside(Path(output_dir))

    @contextmanager
    def as_for_inference(self) -> Iterator[None]:
        """Trainer turns the cache off, and a saved model would generate without one."""
        config = self.accelerator.unwrap_model(self.model).config
        before, config.use_cache = config.use_cache, True
        try:
            yield
        finally:
            config.use_cache = before
