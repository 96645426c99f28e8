"""Multi-token prediction in a run: its weight falls with the learning rate, and its loss is logged on its own."""

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainerState, TrainingArguments

from ..config.plan import Plan

_LATE_WEIGHT_FACTOR = 1 / 3  # DeepSeek-V3 lowers the MTP loss weight from 0.3 to 0.1.


class MtpSchedule(TrainerCallback):
    """Holds `weight`, this step's weight of the MTP loss, and the sum of that loss since it was last logged."""

    def __init__(self, plan: Plan) -> None:
        self._first_weight = self.weight = plan.config.mtp_loss_weight
        self._is_fixed, self._full_share = plan.is_given("mtp_loss_weight"), plan.recipe.full_rate_share
        self._sum: Tensor | float = 0.0
        self._steps = 0

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        is_late = not self._is_fixed and state.global_step >= self._full_share * state.max_steps
        self.weight = self._first_weight * (_LATE_WEIGHT_FACTOR if is_late else 1)
        self._steps += 1

    def take_out(self, loss: Tensor, mtp_loss: Tensor) -> Tensor:
        """Returns the next token's loss alone. Both arguments are one micro-batch's share of this process's step."""
        self._sum = self._sum + mtp_loss.to(loss.device)
        return loss - self.weight * mtp_loss.to(loss.device)  # type: ignore[no-any-return]

    def take_mean(self) -> Tensor:
        """Returns this process's mean MTP loss over the steps since the last call."""
        mean, self._sum, self._steps = torch.as_tensor(self._sum) / max(1, self._steps), 0.0, 0
        return mean
