"""Transformers' `Trainer`, set up with a recipe and with expert balancing."""

from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import PreTrainedModel, ProgressCallback, Trainer, TrainerCallback, TrainingArguments

from .balancing import ExpertBalancer
from .recipe import Recipe, decayed_parameter_names
from .reporting import MetricsFile, ProgressBar
from .sequences import PackedSequences

METRICS_FILE = "metrics.jsonl"
_LOGGING_STEPS = 10
_EVALUATIONS = 4


def training_arguments(recipe: Recipe, output_dir: Path, seed: int) -> TrainingArguments:
    use_cpu = not torch.accelerator.is_available()
    micro_batch, accumulation_steps = recipe.split_batch(PartialState(cpu=use_cpu).num_processes)
    return TrainingArguments(
        output_dir=str(output_dir),
        seed=seed,
        max_steps=recipe.steps,
        per_device_train_batch_size=micro_batch,
        per_device_eval_batch_size=micro_batch,
        gradient_accumulation_steps=accumulation_steps,
        learning_rate=recipe.learning_rate,
        adam_beta1=recipe.adam_betas[0],
        adam_beta2=recipe.adam_betas[1],
        adam_epsilon=recipe.adam_epsilon,
        weight_decay=recipe.weight_decay,
        max_grad_norm=recipe.max_grad_norm,
        use_cpu=use_cpu,
        bf16=torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False),
        dataloader_drop_last=False,
        dataloader_pin_memory=torch.cuda.is_available(),
        logging_steps=_LOGGING_STEPS,
        logging_first_step=True,
        logging_nan_inf_filter=False,
        eval_strategy="steps",
        eval_steps=max(200, recipe.steps // _EVALUATIONS),
        prediction_loss_only=True,
        save_strategy="no",
        disable_tqdm=False,
        report_to="none",
    )


class _Balancing(TrainerCallback):
    def __init__(self, balancer: ExpertBalancer) -> None:
        self.balancer = balancer

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.balancer.step()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.balancer.remove()


class RecipeTrainer(Trainer):
    def __init__(
        self,
        model: PreTrainedModel,
        args: TrainingArguments,
        recipe: Recipe,
        train: PackedSequences,
        held_out: PackedSequences,
    ) -> None:
        self.recipe = recipe
        balancer = ExpertBalancer(model, recipe.bias_update_rate)
        tokens_per_step = recipe.batch_size * recipe.sequence_length
        self.metrics_file = MetricsFile(Path(str(args.output_dir)) / METRICS_FILE, tokens_per_step, balancer)
        callbacks = [_Balancing(balancer), self.metrics_file]
        super().__init__(model, args, train_dataset=train, eval_dataset=held_out, callbacks=callbacks)
        self.remove_callback(ProgressCallback)
        self.add_callback(ProgressBar())

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        return decayed_parameter_names(model)

    def create_scheduler(self, num_training_steps: int, optimizer: torch.optim.Optimizer | None = None) -> LRScheduler:
        optimizer = optimizer or self.optimizer
        assert optimizer is not None
        self.lr_scheduler = LambdaLR(optimizer, self.recipe.learning_rate_factor)
        return self.lr_scheduler
