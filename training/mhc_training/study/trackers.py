"""Makes each run of a study a run of its own in W&B and TensorBoard. Transformers' callbacks do the logging."""

import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from modeling_mhc.io.storage import write_whole

from ..config.settings import Settings

LOGS = "logs"


@contextmanager
def tracked(study: Path, run: Path, arm: str, settings: Settings) -> Iterator[Settings]:
    """Yields the settings with the run's name. A `run_name` among them names the group, in place of the study."""
    wanted = settings.get("report_to") or []
    trackers = {wanted} if isinstance(wanted, str) else set(wanted)
    if not trackers - {"none"}:
        yield settings
        return
    group = settings.get("run_name") or study.name
    with ExitStack() as stack:
        if not dist.is_initialized() or dist.get_rank() == 0:
            # Transformers takes TensorBoard's folder only from the environment.
            root = os.environ.get("TENSORBOARD_LOGGING_DIR")
            folder = Path(root, group, run.name) if root else study / "tensorboard" / run.name
            stack.enter_context(mock.patch.dict(os.environ, TENSORBOARD_LOGGING_DIR=str(folder)))
            if "wandb" in trackers:
                stack.enter_context(_wandb_run(study, run, arm, group))
        yield settings | {"run_name": run.name}


@contextmanager
def _wandb_run(study: Path, run: Path, arm: str, group: str) -> Iterator[None]:
    """Transformers' callback logs to the W&B run that is open, and never finishes it."""
    import wandb

    id_file = study / LOGS / f"{run.name}.wandb-id"  # With the same id, a resumed run continues its curves.
    if not (id_file.exists() and (run / "run.json").exists()):
        id_file.parent.mkdir(exist_ok=True)
        write_whole(id_file, uuid.uuid4().hex.encode())
    with wandb.init(
        project=os.environ.get("WANDB_PROJECT", "huggingface"),  # Transformers' default.
        group=os.environ.get("WANDB_RUN_GROUP", group),
        name=run.name,
        config={"arm": arm},
        id=id_file.read_text(encoding="utf-8"),
        resume="allow",
    ):
        yield
