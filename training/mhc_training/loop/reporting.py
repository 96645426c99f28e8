"""Shows a run's progress bar, and writes `metrics.jsonl`."""

import json
import logging
import math
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from modeling_mhc.io.storage import flush
from modeling_mhc.io.write_errors import naming_failed_writes

from .saving import TakeOverFolder

_COLUMNS = (
    "loss",
    "eval_loss",
    "mtp_loss",
    "eval_mtp_loss",
    "grad_norm",
    "peak_grad_norm",
    "learning_rate",
    "tokens_per_second",
    "flops_per_second",
    "mfu",
    "peak_memory_bytes",
    "expert_max_violation",
    "gain_forward",
    "gain_backward",
)


class MetricsFile(TrainerCallback):
    """Appends one row for each step that is logged, evaluated or saved."""

    def __init__(self, path: Path, take_over: TakeOverFolder) -> None:
        self.path, self._take_over = path, take_over
        self._waiting = ""  # Rows are buffered here until the run has taken over the folder.
        self._row: dict[str, float] = {}

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step == state.max_steps and args.eval_strategy != "no":
            control.should_evaluate = True
        # Log a row at each checkpoint, so that no averaged loss spans a resume.
        control.should_log |= control.should_evaluate or control.should_save or control.should_training_stop

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        self._row |= {key: logs[key] for key in _COLUMNS if key in logs and math.isfinite(logs[key])}
        if "loss" in logs and control.should_evaluate:
            return  # The held-out loss joins this row.
        self._waiting += json.dumps({"step": state.global_step} | self._row) + "\n" if self._row else ""
        if self._waiting and self._take_over.is_done:
            if state.is_world_process_zero:
                with naming_failed_writes(self.path):
                    with self.path.open("a", encoding="utf-8") as file:
                        file.write(self._waiting)
                    if control.should_save:
                        flush(self.path)
            self._waiting = ""
        self._row = {}


class ProgressBar(ProgressCallback):
    """Shows the latest losses beside the bar. Off a terminal, it prints a line after each tenth of the run."""

    training_bar: Any

    def __init__(self) -> None:
        super().__init__()
        self._losses: dict[str, str] = {}
        self._tenths_shown = 0

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self.current_step = state.global_step
        if state.is_world_process_zero:
            self.training_bar = tqdm(total=state.max_steps, initial=state.global_step, dynamic_ncols=True, disable=None)

    def on_prediction_step(self, *_: object, **__: object) -> None:
        """Evaluation gets no bar of its own."""

    def on_log(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: Any) -> None:
        self._losses |= {key: f"{value:.3f}" for key, value in kwargs["logs"].items() if key in ("loss", "eval_loss")}
        if self.training_bar is None:
            return
        self.training_bar.set_postfix(self._losses)
        if self.training_bar.disable and (tenths := 10 * state.global_step // state.max_steps) > self._tenths_shown:
            self._tenths_shown, loss = tenths, self._losses.get("loss", "not logged")
            logging.getLogger("mhc_training").info(f"Step {state.global_step:,} of {state.max_steps:,}: loss {loss}")

    def close(self) -> None:
        """Closes the bar after an error, so that the message gets a line of its own."""
        if self.training_bar is not None:
            self.training_bar.close()
