"""Makes each run of a study a run of its own in W&B and TensorBoard. Transformers' callbacks do the logging."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch.distributed as dist
from accelerate.utils import patch_environment

from modeling_mhc.io.storage import write_atomically

from ..config.settings import Settings

LOGS = "logs"


@contextmanager
def tracked(trackers: list[str], study: Path, run: Path, arm: str, settings: Settings) -> Iterator[Settings]:
    """Yields the settings with the run's name. A `run_name` among them names the group, in place of the study."""
    if not trackers:
        yield settings
        return
    group = settings.get("run_name") or study.name
    root = os.environ.get("TENSORBOARD_LOGGING_DIR")  # Transformers takes that folder only from the environment.
    folder = Path(root, group, run.name) if root else study / "tensorboard" / run.name
    opens_wandb = "wandb" in trackers and (not dist.is_initialized() or dist.get_rank() == 0)
    with (
        patch_environment(TENSORBOARD_LOGGING_DIR=folder),
        _wandb_run(study, run, arm, group) if opens_wandb else nullcontext(),
    ):
        yield settings | {"run_name": run.name}


@contextmanager
def _wandb_run(study: Path, run: Path, arm: str, group: str) -> Iterator[None]:
    """Transformers' callback logs to the W&B run that is open, and never finishes it."""
    import wandb

    id_file = study / LOGS / f"{run.name}.wandb-id"  # With the same id, a resumed run continues its curves.
    if not (id_file.exists() and (run / "run.json").exists()):
        id_file.parent.mkdir(exist_ok=True)
        write_atomically(id_file, uuid.uuid4().hex.encode())
    with wandb.init(
        project=os.environ.get("WANDB_PROJECT", "huggingface"),  # Transformers' default.
        group=os.environ.get("WANDB_RUN_GROUP", group),
        name=run.name,
        config={"arm": arm},
        id=id_file.read_text(encoding="utf-8"),
        resume="allow",
    ):
        yield
