"""Defines how each preset is trained. Fields that `TrainingArguments` also has bear its names."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, Self

PAPERS_FULL_RATE_SHARE = 0.8


@dataclass(frozen=True)
class Recipe:
    """The settings of training that come with a preset.

    Args:
        sequence_length: Tokens in one sequence.
        global_batch_size: Sequences in one optimizer step, over all processes.
        max_micro_batch_size: The most sequences that one process takes at once.
        max_steps: Optimizer steps in the run.
        warmup_steps: Steps of linear warm-up. A value below 1 is a fraction of the run.
        save_steps: Steps between checkpoints.
        learning_rate: The peak learning rate.
        embedding_lr_scale: Multiplies the learning rate of the input embedding, and of a head that is tied to it.
        hc_lr_scale: Multiplies the learning rate of the connections.
        decay_share: The last fraction of the steps, over which the learning rate decays linearly to 0. If it is 0,
            the learning rate instead drops to 0.316 of its peak at 80% of the steps, and to 0.1 at 90%.
        adam_beta1, adam_beta2, adam_epsilon, weight_decay: AdamW's settings.
        max_grad_norm: Gradients are clipped to this norm.
        bias_update_rate: How far each expert's routing bias moves after a step.
        sequence_loss_weight: The weight of DeepSeek-V3's sequence-wise balance loss.
    """

    sequence_length: int
    global_batch_size: int
    max_micro_batch_size: int
    max_steps: int
    warmup_steps: float
    save_steps: float
    learning_rate: float
    # The defaults are the paper's.
    embedding_lr_scale: float = 1.0
    hc_lr_scale: float = 1.0
    decay_share: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.95
    adam_epsilon: float = 1e-20
    weight_decay: float = 0.1
    max_grad_norm: float = 1.0
    bias_update_rate: float = 0.001
    sequence_loss_weight: float = 1e-4

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            low, high = _RANGES.get(name, (0, math.inf))
            if not low <= value < high:
                limit = "finite" if high == math.inf else f"below {high}"
                raise ValueError(f"{name} must be at least {low} and {limit}; got {value}.")
        if self.decay_share > 1:
            raise ValueError(f"decay_share must be from 0 to 1; got {self.decay_share}.")

    @property
    def full_rate_share(self) -> float:
        """The fraction of the steps before the learning rate begins to decay."""
        return 1 - self.decay_share if self.decay_share else PAPERS_FULL_RATE_SHARE

    def overridden(self, **changes: Any) -> Self:
        """Returns a copy with changes. A shorter run warms up for the same fraction of its steps, by default."""
        changed = dataclasses.replace(self, **changes)
        if "warmup_steps" in changes or self.warmup_steps < 1 or changed.max_steps >= self.max_steps:
            return changed
        return dataclasses.replace(
            changed, warmup_steps=math.ceil(self.warmup_steps * changed.max_steps / self.max_steps)
        )

    def split_batch(
        self, processes: int, micro_batch: int | None, accumulation: int | None, min_accumulation: int = 1
    ) -> tuple[int, int]:
        """Returns the per-process batch and the accumulation steps that make up the global batch.

        Either may be fixed.
        """
        share = self.global_batch_size // processes
        if micro_batch is None and accumulation is None:
            sizes = range(1, min(self.max_micro_batch_size, share // min_accumulation) + 1)
            micro_batch = max((size for size in sizes if share % size == 0), default=1)
        micro_batch = micro_batch or max(1, share // (accumulation or 1))
        accumulation = accumulation or max(1, share // micro_batch)
        if processes * micro_batch * accumulation != self.global_batch_size:
            raise ValueError(
                f"global_batch_size ({self.global_batch_size}) must be the product of the processes ({processes}), "
                f"per_device_train_batch_size ({micro_batch}) and gradient_accumulation_steps ({accumulation})."
            )
        if accumulation < min_accumulation:
            raise ValueError(
                f"A pipeline needs gradient_accumulation_steps of at least {min_accumulation}. Raise "
                f"global_batch_size ({self.global_batch_size}), or lower per_device_train_batch_size ({micro_batch})."
            )
        return micro_batch, accumulation


_RANGES: dict[str, tuple[float, float]] = {
    "sequence_length": (2, 10**7),
    "global_batch_size": (1, 10**7),
    "max_micro_batch_size": (1, math.inf),
    "max_steps": (1, math.inf),
    "adam_beta1": (0, 1),
    "adam_beta2": (0, 1),
}


def _table_5(global_batch_size: int, max_steps: int, learning_rate: float) -> Recipe:
    return Recipe(4096, global_batch_size, 1, max_steps, warmup_steps=2000, save_steps=250, learning_rate=learning_rate)


# This recipe was tuned on `tiny`. In so short a run each token's embedding gets few updates, so the embedding needs a
# far higher learning rate.
_TINY = Recipe(
    sequence_length=256,
    global_batch_size=8,
    max_micro_batch_size=8,
    max_steps=360,
    warmup_steps=72,
    save_steps=100,
    learning_rate=4e-3,
    embedding_lr_scale=20.0,
    decay_share=0.3,
    adam_beta1=0.8,
    adam_beta2=0.99,
    weight_decay=0.02,
)

RECIPES = {
    "tiny": _TINY,
    "deep": dataclasses.replace(_TINY, sequence_length=128, learning_rate=3e-3),
    "small": Recipe(
        sequence_length=1024,
        global_batch_size=16,
        max_micro_batch_size=4,
        max_steps=600,
        warmup_steps=120,
        save_steps=50,
        learning_rate=1e-3,
        embedding_lr_scale=40.0,
        decay_share=0.3,
    ),
    "3b": _table_5(global_batch_size=320, max_steps=30_000, learning_rate=8.6e-4),
    "9b": _table_5(global_batch_size=512, max_steps=50_000, learning_rate=5.9e-4),
    "27b": _table_5(global_batch_size=1280, max_steps=50_000, learning_rate=4.0e-4),
    "3b-1t": _table_5(global_batch_size=2560, max_steps=100_000, learning_rate=9.0e-4),
}

FINE_TUNING = "fine-tuning"
PARTIAL_TUNING_FACTOR = 10  # This multiplies the learning rate if only part of the model is trained.


def fine_tuning_recipe(hidden_size: int, trains_all: bool, batch_multiple: int) -> Recipe:
    """Returns the recipe for a trained model. Its number of steps is for a stream: any other data is read once."""
    # Adam's best learning rate falls with the width. At 4096 this gives the usual 2e-5, and 2e-4 for LoRA.
    rate = min(1e-4, 0.08 / hidden_size) * (1 if trains_all else PARTIAL_TUNING_FACTOR)
    return Recipe(
        sequence_length=1024,
        global_batch_size=math.ceil(8 / batch_multiple) * batch_multiple,
        max_micro_batch_size=1,
        max_steps=1000,
        warmup_steps=0.05,
        save_steps=100,
        learning_rate=float(f"{rate:.1e}"),
        decay_share=0.5,
        adam_beta2=0.999,
        adam_epsilon=1e-8,
        weight_decay=0.0,
    )
