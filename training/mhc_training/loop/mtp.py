"""Multi-token prediction in a run: its weight follows the rate down, and its loss is logged apart from the model's."""

from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainerState, TrainingArguments

from ..config.plan import Plan

_LATE_SHARE = 1 / 3  # DeepSeek-V3 goes from 0.3 to 0.1.


class MtpAccount(TrainerCallback):
    def __init__(self, plan: Plan, config: Any) -> None:
        self._config, self.weight, self._is_fixed = config, config.mtp_loss_weight, plan.is_given("mtp_loss_weight")
        self._full_share = plan.recipe.full_rate_share
        self._sum: Tensor | float = 0.0
        self._steps = 0

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        is_late = not self._is_fixed and state.global_step >= self._full_share * state.max_steps
        self._config.mtp_loss_weight = self.weight * (_LATE_SHARE if is_late else 1)
        self._steps += 1

    def on_step_end(self, *_: object, **__: object) -> None:
        self._config.mtp_loss_weight = self.weight  # It is saved with the model.

    def take_out(self, loss: Tensor, mtp_loss: Tensor) -> Tensor:
        """The next token's loss alone. Both are one micro-batch's share of this process's step."""
        self._sum = self._sum + mtp_loss.to(loss.device)
        return loss - self._config.mtp_loss_weight * mtp_loss.to(loss.device)  # type: ignore[no-any-return]

    def take_mean(self) -> Tensor:
        """This process's, over the steps since the last call."""
        mean, self._sum, self._steps = torch.as_tensor(self._sum) / max(1, self._steps), 0.0, 0
        return mean
