"""Two reasons to stop early: a signal, and a run that has diverged. All processes stop at the same step."""

import itertools
import math
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import reduce
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

# Job schedulers send SIGUSR1 or SIGUSR2 before a job's time runs out. Windows has neither.
_SIGNALS = [signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]
# A run has diverged if its last loss exceeds this multiple of both ln(vocabulary size) and its first loss.
_DIVERGENCE_FACTOR = 1.5


class StopOnSignal(TrainerCallback):
    """A signal lets the step finish, then saves and stops. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self._received = 0
        self.stopped_by: signal.Signals | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        # Only the main thread may set a signal handler.
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = _SIGNALS if in_main_thread else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _receive(self, number: int, frame: object) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        # `print` is unsafe here, because the signal may have interrupted another `print`.
        os.write(2, b"\nSaving after this step, then stopping.\n")

    @property
    def received(self) -> signal.Signals | None:
        """The last signal that this process got."""
        return signal.Signals(self._received) if self._received else None

    def received_by_any(self, device: torch.device) -> signal.Signals | None:
        """Returns the signal that any rank has received, even one too late to stop this run. All ranks must call it."""
        flags = torch.tensor([self._received == number for number in _SIGNALS], device=device)
        return next(itertools.compress(_SIGNALS[::-1], _on_any_process(flags)[::-1]), None)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if (received := self.received_by_any(args.device)) and state.global_step < state.max_steps:
            self.stopped_by = received
            control.should_save = control.should_training_stop = True
            control.should_evaluate = False  # A scheduler allows little time between its signal and its kill.


class StopOnDivergence(TrainerCallback):
    """Checks every step before the optimizer takes it, and the weights before they are saved."""

    def __init__(self) -> None:
        self.losses: list[Tensor] = []  # The trainer appends each micro-batch's loss.

    def on_pre_optimizer_step(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: Any) -> None:
        # fp16's loss scaling overflows on purpose, and skips those steps itself.
        parameters = () if args.mixed_precision == "fp16" else kwargs["model"].parameters()
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        _check({"the loss": self.losses, "the gradient": gradients}, state.global_step + 1, args.device)
        self.losses.clear()

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: Any) -> None:
        _check({"the held-out loss": [torch.tensor(kwargs["metrics"]["eval_loss"])]}, state.global_step, args.device)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if control.should_save or control.should_training_stop:
            model: nn.Module = kwargs["model"]
            _check({"a weight": model.parameters()}, state.global_step, args.device)


def runaway_loss(rows: Sequence[dict[str, float]], vocab_size: int) -> str | None:
    """Returns why a finished run counts as diverged, if it does. A high loss on the way may be only a spike."""
    losses = [(row["step"], row[key]) for row in rows for key in ("loss", "eval_loss") if key in row]
    if losses and losses[-1][1] > _DIVERGENCE_FACTOR * max(math.log(vocab_size), losses[0][1]):
        (_, first), (step, last) = losses[0], losses[-1]
        return f"Training diverged: the loss went from {first:,.1f} to {last:,.1f} at step {step}."
    return None


@torch.no_grad()
def _check(groups: dict[str, Iterable[Tensor]], step: int, device: torch.device) -> None:
    flags = []
    for tensors in groups.values():
        shards = [tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in tensors]
        flags.append(~torch.nn.utils.get_total_norm(shards).isfinite().to(device))
    for name, failed in zip(groups, _on_any_process(torch.stack(flags)), strict=True):
        if failed:
            raise FloatingPointError(f"Training diverged: {name} is not finite at step {step}.")


def _on_any_process(flags: Tensor) -> list[bool]:
    return [count > 0 for count in reduce(flags.int(), "sum").tolist()]
