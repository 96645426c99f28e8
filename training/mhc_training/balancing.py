"""Expert balancing at given rates, in Transformers' `Trainer`."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback, TrainingArguments

from modeling_mhc.balancing import ExpertBalancer as ExpertBalancer


class ExpertBalancingCallback(TrainerCallback):
    """Runs an `ExpertBalancer`, with these arguments, in Transformers' `Trainer`."""

    _make_balancer: Callable[..., ExpertBalancer] = ExpertBalancer

    def __init__(self, rate: float | None = None, sequence_loss_weight: float = 1e-4) -> None:
        self._arguments = rate, sequence_loss_weight
        self.balancer: ExpertBalancer | None = None

    def on_train_begin(self, args: TrainingArguments, *_: object, **kwargs: Any) -> None:
        self.on_train_end()  # An earlier `train` may have ended in an error.
        self.balancer = self._make_balancer(kwargs["model"], *self._arguments)
        if self.balancer._routers:
            check_label_smoothing(args, self.balancer.sequence_loss_weight)

    def on_optimizer_step(self, *_: object, **__: object) -> None:
        assert self.balancer is not None
        self.balancer.step()

    def on_train_end(self, *_: object, **__: object) -> None:
        if self.balancer is not None:
            self.balancer.remove()


def check_label_smoothing(args: TrainingArguments, sequence_loss_weight: float) -> None:
    if args.label_smoothing_factor and sequence_loss_weight:
        raise ValueError(
            "With label_smoothing_factor, Trainer computes the loss itself and would leave out the sequence-wise "
            "balance loss. Set sequence_loss_weight to 0."
        )
