"""What a run shows and records: a progress bar and `metrics.jsonl`."""

import json
import math
import time
from pathlib import Path
from typing import Any

from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .balancing import ExpertBalancer

_FROM_TRAINER = ("loss", "eval_loss", "grad_norm", "learning_rate")


class MetricsFile(TrainerCallback):
    """Appends one row for each logged step."""

    def __init__(self, path: Path, tokens_per_step: int, balancer: ExpertBalancer) -> None:
        self.path, self.tokens_per_step, self.balancer = path, tokens_per_step, balancer
        self.last_row: dict[str, float] = {}
        self._row: dict[str, float] = {}
        self._step_start = 0.0
        self._step_times: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._step_start = time.perf_counter()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._step_times.append(time.perf_counter() - self._step_start)
        if state.global_step == state.max_steps:
            control.should_evaluate = True
        control.should_log |= control.should_evaluate

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        measured = {key: kwargs["logs"][key] for key in _FROM_TRAINER if key in kwargs["logs"]}
        for key, value in measured.items():
            if not math.isfinite(value):
                raise FloatingPointError(f"Training diverged: {key} is {value} at step {state.global_step}.")
        self._row |= measured
        if "loss" in measured:
            self._row["tokens_per_second"] = self.tokens_per_step * len(self._step_times) / sum(self._step_times)
            self._step_times.clear()
            if self.balancer.max_violation is not None:
                self._row["expert_max_violation"] = self.balancer.max_violation
            if control.should_evaluate:
                return  # The held-out loss joins this row.
        if self._row:
            self.last_row, self._row = {"step": state.global_step} | self._row, {}
            if state.is_world_process_zero:
                with self.path.open("a", encoding="utf-8") as file:
                    file.write(json.dumps(self.last_row) + "\n")


class ProgressBar(ProgressCallback):
    """Shows the latest losses beside the bar, where the stock one prints every log as a line."""

    def __init__(self) -> None:
        super().__init__()
        self._losses: dict[str, str] = {}

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        """Evaluation gets no bar of its own."""

    def on_log(self, *_: Any, **kwargs: Any) -> None:
        self._losses |= {key: f"{value:.3f}" for key, value in kwargs["logs"].items() if key in ("loss", "eval_loss")}
        if self.training_bar is not None:
            self.training_bar.set_postfix(self._losses)
