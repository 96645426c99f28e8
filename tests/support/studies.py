"""Studies of a very small model, and a plugin that makes one of their runs meet a fault."""

import json

from support.runs import rows, train_command

_FAULT = """
import os
import signal
from pathlib import Path

from transformers import Trainer

step = Trainer.training_step


def faulty_step(trainer, *args, **kwargs):
    mark = Path(__file__).with_suffix(".done")
    if trainer.args.output_dir.endswith({run!r}) and trainer.state.global_step == 3 and not mark.exists():
        mark.touch()
        {action}
    return step(trainer, *args, **kwargs)


Trainer.training_step = faulty_step
"""


def compare_command(folder, *flags, name="study", **settings):
    command = train_command(folder, name, **{"max_steps": 4, "num_hidden_layers": 2} | settings)
    return ["compare", *command[1:], *map(str, flags)]


def summary_of(folder, name="study"):
    return json.loads((folder / name / "summary.json").read_text())


def rows_by_run(study):
    return {run.name: rows(run) for run in (study / "runs").iterdir()}


def fault(folder, run, action):
    """Returns the flags with which the run whose name ends so executes `action` once, in its fourth step."""
    (path := folder / f"fault_{len(list(folder.glob('fault_*.py')))}.py").write_text(
        _FAULT.format(run=run, action=action)
    )
    return ["--plugin", str(path)]
