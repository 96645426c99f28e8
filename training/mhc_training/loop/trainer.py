"""Transformers' `Trainer`, set up with a plan's recipe, expert balancing, verified checkpoints and guards."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader
from transformers import (
    PreTrainedModel,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
)
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.trainer_utils import EvalLoopOutput

from modeling_mhc.balancing import ROUTING_BIAS, scaled_with
from modeling_mhc.connections.gains import amax_gains
from modeling_mhc.hf_compat import TrainerHooks
from modeling_mhc.io.adapters import AdapterBase
from modeling_mhc.loss import IGNORED

from ..balancing import ExpertBalancer
from ..config.arguments import MUON
from ..config.plan import Plan
from ..data.sampling.mixture import Mixture
from ..data.sampling.order import Shuffled
from ..muon import Muon, hidden_matrices, with_muon_groups
from ..optimization import Group, parameter_groups, scaled_by_connections, step_schedule
from ..parallel.pipeline import Score
from ..routing import has_switch_loss, mean_switch_loss
from ..run_dir.folder import RunFolder
from ..run_dir.pickles import check_pickles
from ..run_dir.resharding import is_from_split_run, read_optimizer, read_schedule, read_weights
from .guards import StopOnDivergence, StopOnSignal
from .mtp import MtpSchedule
from .reporting import MetricsFile, ProgressBar
from .saving import CompleteCheckpoints, TakeOverFolder
from .speed import Speedometer

# Attention and compiled kernels are set up again for each new length, so lengths are rounded up to this many tokens.
_PADDING_ON_A_GPU = 64


class _ApplyChangedSettings(TrainerCallback):
    """Applies changed settings on resuming. Trainer would keep the checkpoint's learning rate and intervals."""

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


def _without_routing_biases(groups: list[Group], model: nn.Module) -> list[Group]:
    """Removes the routing biases from the groups. The balancer moves those, so the optimizer must not."""
    biases = {weight for name, weight in model.named_parameters() if name.endswith(ROUTING_BIAS)}
    return [group | {"params": [weight for weight in group["params"] if weight not in biases]} for group in groups]


def _is_token(batch: dict[str, Tensor]) -> Tensor:
    """Returns a mask that is False for padding, which only a batch of conversations has."""
    return batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()


def _next_token_loss(output: Any, labels: Tensor, num_items_in_batch: Tensor | int | None = None) -> Tensor:
    """Computes the loss per token. Some multimodal heads average each micro-batch, which overweights short ones."""
    loss: Tensor = ForCausalLMLoss(output.logits, labels, output.logits.shape[-1], num_items_in_batch)  # type: ignore[arg-type]
    return loss


class RecipeTrainer(TrainerHooks, Trainer):
    """The trainer for one process, or for DDP."""

    model: Any
    balancer: ExpertBalancer

    def __init__(
        self,
        model: PreTrainedModel,
        plan: Plan,
        data: Mixture,
        folder: RunFolder,
        take_over: TakeOverFolder,
        signals: StopOnSignal,
    ) -> None:
        self.plan, recipe, args = plan, plan.recipe, copy.copy(plan.args)
        self._has_maps = not plan.is_released and model.get_decoder().kind.has_maps
        self._has_switch_loss = has_switch_loss(plan.config)
        self._gradient_norms: list[Tensor] = []  # One norm per step since the last logged row.
        self.speedometer, self.signals, self.divergence = Speedometer(plan), signals, StopOnDivergence()
        self.checkpoints, self.progress_bar = CompleteCheckpoints(folder, args.save_total_limit), ProgressBar()
        args.save_total_limit, metrics = None, MetricsFile(folder.metrics, take_over)
        data_seed = args.seed if args.data_seed is None else args.data_seed
        self.data, self.held_out = data, data.held_out(plan.options.max_eval_sequences)
        super().__init__(
            model,
            args,
            data_collator=data.collator(plan.options.document_masking, self.padding_multiple),
            train_dataset=data.for_training(recipe.max_steps * recipe.global_batch_size, data_seed),
            eval_dataset=self.held_out,
            compute_loss_func=_next_token_loss if plan.is_released else None,
            # The order matters: a signal requests a save, and the later callbacks must see that request.
            callbacks=[self.signals, self.divergence, take_over, metrics, self.checkpoints, self.speedometer],
        )
        self.base = AdapterBase.of(str(plan.options.model)) if plan.options.lora and args.should_save else None
        self.add_callback(_ApplyChangedSettings())
        self.mtp = MtpSchedule(plan) if plan.trains_mtp else None
        if self.mtp:
            self.add_callback(self.mtp)
        if self.pop_callback(ProgressCallback):
            self.add_callback(self.progress_bar)
        # Build the groups before the model is split, so that every layout has the same ones.
        self._groups = self._named_groups(model)

    @property
    def padding_multiple(self) -> int:
        """A batch of conversations is padded to a multiple of this many tokens."""
        return 1 if self.plan.args.device.type == "cpu" else _PADDING_ON_A_GPU

    @property
    def unwrapped_model(self) -> Any:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)

    def place_model(self, resuming: bool) -> None:
        """Does nothing here, since Trainer has put the whole model on its device."""

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        layout = self.accelerator.parallelism_config
        if layout is not None and layout.non_data_parallel_size > 1:
            raise ValueError("mhc train has no tensor, context or sequence parallelism.")

    def _named_groups(self, model: nn.Module) -> list[Group]:
        recipe, names = self.plan.recipe, {weight: name for name, weight in model.named_parameters()}
        if self.plan.args.optimizer_groups_itself and (scaled := scaled_by_connections(model)):
            raise ValueError(
                f"This optim makes its own parameter groups, so {scaled[0]} would not get its learning-rate scale. "
                "Choose another --optim."
            )
        rates = {key: getattr(recipe, key) for key in ("learning_rate", "embedding_lr_scale", "hc_lr_scale")}
        groups = _without_routing_biases(parameter_groups(model, recipe.weight_decay, **rates), model)
        if self.args.optim == MUON:
            groups = with_muon_groups(groups, model)
        return [group | {"params": [names[weight] for weight in group["params"]]} for group in groups]

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        recipe, held = self.plan.recipe, dict(self.unwrapped_model.named_parameters())
        groups = [
            group | {"params": [held[name] for name in group["params"] if name in held]} for group in self._groups
        ]
        if self.args.optim == MUON:
            adam = {"betas": (recipe.adam_beta1, recipe.adam_beta2), "eps": recipe.adam_epsilon}
            kind, options = Muon, {"lr": recipe.learning_rate, "parts": hidden_matrices(self.unwrapped_model), **adam}
        else:
            kind, options = self.get_optimizer_cls_and_kwargs(self.args, self.model)
            if "params" in options:  # GaLore and others make their own groups.
                options["params"] = _without_routing_biases(options["params"], self.model)
        self.balancer = ExpertBalancer(self.model, recipe.bias_update_rate, recipe.sequence_loss_weight)
        self.optimizer_cls_and_kwargs = kind, {"params": groups} | options
        return super().create_optimizer(model)

    def _needs_resharding(self, checkpoint: str) -> bool:
        is_split = self.plan.layout.is_split or is_from_split_run(Path(checkpoint))
        return is_split and self.plan.args.optimizer_fits_any_layout

    def load_weights(self, checkpoint: str) -> bool:
        # The weights are the first thing that Trainer loads, so this check comes before any unpickling.
        check_pickles(Path(checkpoint))
        # Trainer would silently skip each weight that a released family stores under another name.
        has_other_names = self.plan.is_released and not self.plan.options.lora
        if is_ours_to_read := has_other_names or self._needs_resharding(checkpoint):
            read_weights(Path(checkpoint), self.unwrapped_model)
        return is_ours_to_read

    def load_optimizer(self, checkpoint: str) -> bool:
        if by_name := self.args.optim == MUON or self._needs_resharding(checkpoint):
            optimizer, schedule = cast(Any, (self.optimizer, self.lr_scheduler))
            names, held = (
                [name for each in self._groups for name in each["params"]],
                dict(self.unwrapped_model.named_parameters()),
            )
            read_optimizer(Path(checkpoint), optimizer, {name: held[name] for name in names if name in held}, names)
            read_schedule(Path(checkpoint), optimizer, schedule)
        return by_name

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> Any:
        if self.plan.is_given("lr_scheduler_type"):
            return super().create_scheduler(num_training_steps, optimizer)
        optimizer = optimizer or self.optimizer
        assert optimizer is not None
        warmup_steps, decay_share = self.args.get_warmup_steps(num_training_steps), self.plan.recipe.decay_share
        self.lr_scheduler = step_schedule(optimizer, warmup_steps, num_training_steps, decay_share=decay_share)
        return self.lr_scheduler

    def get_resumed_dataloader(self, dataloader: DataLoader[Any], num_batches: int) -> DataLoader[Any]:
        """Jumps to the run's place in its data.

        Trainer would iterate up to there, which takes minutes in a large run.
        """
        if not isinstance(self.train_dataset, Shuffled):
            return super().get_resumed_dataloader(dataloader, num_batches)
        self.train_dataset.first = num_batches * self.args.per_device_train_batch_size * self.args.world_size
        return dataloader

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self.divergence.losses.append(loss := self.run_micro_batch(*args, **kwargs))
        if self.accelerator.sync_gradients:  # The step's last backward pass is over, and clipping comes next.
            self.finish_gradients()
        return loss

    def finish_gradients(self) -> None:
        """Runs once in each step, between the last backward pass and gradient clipping."""
        self.balancer.step()
        self._balanced_at_scale = self._loss_scale

    @property
    def _loss_scale(self) -> float:
        """The factor by which fp16 training multiplies the loss."""
        return 1.0 if self.accelerator.scaler is None else float(self.accelerator.scaler.get_scale())

    def run_micro_batch(self, model: nn.Module, inputs: dict[str, Any], *args: Any) -> Tensor:
        """Adds one micro-batch's gradients, and returns its share of the next token's loss."""
        options = dict(self.plan.loss_options)
        if self._has_switch_loss:
            options["router_aux_loss_coef"] = 0.0  # `compute_loss` adds ours in its place.
        # With label smoothing Trainer computes the loss, so the model has to be told how it is scaled.
        if self.label_smoother:
            options["balance_scale"] = self._loss_scale / self.args.gradient_accumulation_steps
        if not self.mtp:
            return super().training_step(model, inputs | options, *args)
        loss = super().training_step(model, inputs | options | {"mtp_loss_weight": self.mtp.weight}, *args)
        return self.mtp.take_out(loss, self._mtp_loss)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Adds the balance loss of Mixtral and Qwen3-MoE, and keeps the micro-batch's share of the MTP loss."""
        if self.plan.is_released:
            inputs = inputs | {"use_cache": False}
        loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
        if self._has_switch_loss:
            # With num_items_in_batch, Trainer does not divide the loss by the accumulation steps, so divide here.
            share = 1 if num_items_in_batch is None else 1 / self.args.gradient_accumulation_steps
            term = mean_switch_loss(output.router_logits, self.plan.config.num_experts_per_tok, _is_token(inputs))
            loss = scaled_with(loss, term, share * self.plan.config.router_aux_loss_coef)
        if self.mtp:
            # Scale the MTP loss as Trainer scales the total loss, of which it is a part.
            processes = self.args.world_size if self.args.average_tokens_across_devices else 1
            scale = 1 / self.args.gradient_accumulation_steps if num_items_in_batch is None else processes
            self._mtp_loss: Tensor = output.mtp_loss.detach() * scale
        return (loss, output) if return_outputs else loss

    def on_gradient_norm(self, norm: Tensor | float) -> None:
        self._gradient_norms.append(torch.as_tensor(norm))

    def max_violation(self) -> float | None:
        """Returns the last step's `expert_max_violation`. Every process calls it."""
        violation = self.balancer.max_violation
        return None if violation is None else violation / self._balanced_at_scale

    def score(self, batch: dict[str, Tensor]) -> Score:
        if self.plan.is_released:
            output = self.model.eval()(**{key: batch[key] for key in batch.keys() - {"labels"}}, use_cache=False)
            return Score(float(_next_token_loss(output, batch["labels"], num_items_in_batch=1)), 0.0, [])
        options = self.plan.loss_options | {"num_items_in_batch": 1, "output_router_logits": False}
        output = self.model.eval()(**batch, **options, output_mtp_loss=bool(self.mtp), output_hc_maps=self._has_maps)
        mtp_loss = float(output.mtp_loss) if self.mtp else 0.0
        return Score(float(output.loss), mtp_loss, [maps.res for maps in output.hc_maps or ()])

    @torch.no_grad()
    def evaluation_loop(self, dataloader: DataLoader[Any], *_: object, **__: object) -> EvalLoopOutput:
        """Computes the exact held-out loss. Trainer's own loop would also count the copies that fill the last batch."""
        count, (rank, processes) = len(self.held_out), (self.args.process_index, self.args.world_size)
        # Keep running sums, because small tensors kept between large ones would fragment the heap.
        sums, seen = torch.zeros(3 + 2 * 2 * self.plan.text_config.num_hidden_layers, dtype=torch.float64), 0
        # Iterating a DataLoader draws a random number, and evaluating must not change the training that follows.
        with torch.random.fork_rng(devices=[]):
            for batch in dataloader:
                labels = batch["labels"].clone()
                # Any further rows are duplicates that fill the last batch.
                own = max(0, count - seen - rank * len(labels))
                labels[own:], seen = IGNORED, seen + processes * len(labels)
                *losses, res = self.score(batch | {"labels": labels})
                sums[:3] += sums.new_tensor([*losses, int(labels[:, 1:].ne(IGNORED).sum())])
                if res:  # Average each sequence's gains over its tokens.
                    is_token = _is_token(batch)[:own, :, None, None].cpu()
                    gains = amax_gains(res)[:own, :, -2:].where(is_token, 0).sum(1) / is_token.sum(1)
                    sums[3:] += gains.sum(0).flatten()
        sums = self.accelerator.reduce(sums.float().to(self.args.device), "sum")
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # FSDP2 reshards in the backward pass, and evaluation has none.
        loss, mtp_loss = (sums[:2] / sums[2]).tolist()
        metrics = {"eval_loss": loss} | ({"eval_mtp_loss": mtp_loss} if self.mtp else {})
        if self._has_maps:
            metrics["gain_forward"], metrics["gain_backward"] = (sums[3:].view(2, -1).amax(-1) / count).tolist()
        return EvalLoopOutput(np.empty(0), None, metrics, count)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Adds our metrics to the logs. That is done here, not in a callback, so that the trackers get them too."""
        if "loss" in logs:
            logs |= self.speedometer.take_reading()
            # Trainer logs only the last step's gradient norm, which misses most spikes. Non-finite norms are skipped,
            # because fp16's loss scaling overflows on purpose.
            if norms := list(filter(math.isfinite, map(torch.Tensor.item, self._gradient_norms))):
                logs["peak_grad_norm"] = max(norms)
            self._gradient_norms.clear()
            if self.mtp:
                total = self.accelerator.reduce(self.mtp.take_mean().to(self.args.device), "sum")
                logs["mtp_loss"] = float(total) / self.args.world_size
            if (violation := self.max_violation()) is not None:
                logs["expert_max_violation"] = violation
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        """Saves the model and its tokenizer. Trainer calls this first for each checkpoint."""
        assert output_dir is not None
        self.checkpoints.begin(Path(output_dir), self.args)
        with self.as_for_inference():
            super().save_model(output_dir, *args, **kwargs)
        if self.args.should_save:
            self.data.tokenizer.save_pretrained(output_dir)
            # A sharded checkpoint would otherwise lack the generation config.
            self.unwrapped_model.generation_config.save_pretrained(output_dir)
            if self.base:
                self.base.save_beside(Path(output_dir))

    def save_final_model(self, publish: Callable[[Callable[[Path], None]], None]) -> None:
        """Saves the final model.

        All ranks call it. `publish` takes the function that writes the model into a folder.
        """
        if self.args.should_save:
            publish(self.unwrapped_model.save_pretrained)

    @contextmanager
    def as_for_inference(self) -> Iterator[None]:
        """Restores the config's inference settings.

        Without that, a saved model would have no cache, and fail on padding.
        """
        config = self.unwrapped_model.config.get_text_config()
        saved = {"use_cache": True, "output_router_logits": False}
        before = {key: getattr(config, key) for key in saved if hasattr(config, key)}
        config.update({key: saved[key] for key in before})
        try:
            yield
        finally:
            config.update(before)
