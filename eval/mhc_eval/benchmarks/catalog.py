"""Finds lm-eval's tasks by name, and loads their datasets from the Hub or from a folder."""

import difflib
import hashlib
import inspect
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import lm_eval.tasks
from huggingface_hub import DatasetCard, HfApi, constants
from lm_eval.tasks import TaskManager

from modeling_mhc.io.loading import hub_refusal
from modeling_mhc.processes import fetched_on_rank_0, on_rank_0

from .. import TASKS_PATH
from .paper import BENCHMARKS

LoadedTask = dict[str, Any]  # lm-eval's `TaskDict`.


@cache
def _manager(everything: bool) -> Any:
    """Returns lm-eval's task manager. Indexing all tasks takes tens of seconds, so our eight have their own index."""
    if everything:
        return TaskManager(include_path=TASKS_PATH)
    stock = Path(lm_eval.tasks.__file__).parent
    folders = [stock / benchmark.stock_folder for benchmark in BENCHMARKS.values()]
    return TaskManager(include_path=[*folders, TASKS_PATH], include_defaults=False)


def _manager_for(name: str) -> Any:
    return _manager(everything=name not in _manager(everything=False).task_index)


def resolve_names(names: list[str]) -> list[str]:
    """Returns one name for each column of the table. A tag, or a group with no score, becomes its members."""
    resolved: list[str] = []
    for name in names:
        if (plain := name.lower().removeprefix("mhc_")) in BENCHMARKS:
            resolved.append(plain)
            continue
        manager = _manager_for(name)
        if name not in manager.task_index:
            nearest = difflib.get_close_matches(name, [*BENCHMARKS, *manager.all_tasks], n=1, cutoff=0)[0]
            raise ValueError(f"{name} is not a task. The nearest is {nearest}.")
        entry = manager.task_index[name]
        if name in manager.all_tags:
            resolved += resolve_names(sorted(entry.tags))
        elif name in manager.all_groups and not entry.cfg.get("aggregate_metric_list"):
            if not all(isinstance(member, str) for member in entry.cfg["task"]):
                raise ValueError(f"The group {name} has no score of its own. Name its tasks, or run it with lm_eval.")
            resolved += resolve_names(entry.cfg["task"])
        else:
            resolved.append(name)
    return list(dict.fromkeys(resolved))


def lm_eval_name(name: str) -> str:
    return f"mhc_{name}" if name in BENCHMARKS else name


class Catalog:
    def __init__(self, data_dir: Path | None) -> None:
        if data_dir is not None and not data_dir.is_dir():
            raise NotADirectoryError(f"--data-dir {data_dir} is not a folder.")
        self.data_dir = data_dir

    def load(self, name: str) -> LoadedTask:
        spec = lm_eval_name(name)
        manager = _manager_for(spec)
        offline = self.data_dir is not None or self._hub_trouble is not None
        try:
            with _datasets_settings(offline), _reading_from(self.data_dir) if self.data_dir else nullcontext():
                loaded: LoadedTask = fetched_on_rank_0(lambda: manager.load([spec]))
        except Exception as error:  # A task may run any code of its own.
            raise ValueError(self._describe_failure(name, error)) from error
        if any(getattr(task, "UNSAFE_CODE", False) for task in loaded["tasks"].values()):
            raise ValueError(f"{name} runs code that the model writes. Run it with lm_eval, in a sandbox.")
        if not hasattr(signal, "SIGALRM") and any(map(_needs_an_alarm, loaded["tasks"].values())):
            raise ValueError(
                f"{name}'s scorer needs SIGALRM, which this system lacks, and would mark right answers wrong. "
                "Leave it out of --tasks, or run it on Linux, macOS or WSL."
            )
        return loaded

    @cached_property
    def _hub_trouble(self) -> str | None:
        return on_rank_0(_try_the_hub)

    def _describe_failure(self, name: str, error: Exception) -> str:
        cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        if isinstance(error, ImportError):
            return f"{name} needs a package that is not installed: {cause}"
        if self.data_dir is not None:
            return f"{name} could not be loaded from --data-dir {self.data_dir}: {cause}"
        if self._hub_trouble:
            return f"{self._hub_trouble} {name}'s dataset is not in the cache. Pass --data-dir with a copy."
        cause = hub_refusal(error) or cause
        return f"{name} could not be loaded from the Hub: {cause} --data-dir reads a copy from a folder."


def _try_the_hub() -> str | None:
    """Tries the Hub once, since `datasets` would retry for minutes before it turned to its cache."""
    try:
        HfApi().dataset_info(BENCHMARKS["gsm8k"].dataset, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # The errors of the Hub's client and of its HTTP library share no base class.
        return hub_refusal(error) or "The Hub cannot be reached."
    return None


def _needs_an_alarm(task: Any) -> bool:
    """Returns whether the task's scorer needs SIGALRM. Without that it would mark every answer wrong."""
    scorer = task.get_config("process_results")
    return inspect.isfunction(scorer) and b"SIGALRM" in Path(inspect.getfile(scorer)).read_bytes()


def rows_fingerprint(loaded: LoadedTask) -> str:
    """Returns a hash of all the rows from which the subtasks take their questions and few-shot examples."""
    digest = hashlib.sha256()
    for _, task in sorted(loaded["tasks"].items()):
        for _, split in sorted(task.dataset.items()):
            for rows in split.iter(1000) if isinstance(split, datasets.Dataset) else split:
                digest.update(json.dumps(rows, default=str).encode())
    return digest.hexdigest()[:16]


def _reading_from(data_dir: Path) -> AbstractContextManager[object]:
    """Redirects `datasets` to a local folder, since lm-eval has no setting for where a group's datasets are."""
    load_dataset = datasets.load_dataset

    def load_local(path: str, name: str | None = None, **kwargs: object) -> object:
        if not (data_dir / path).is_dir():
            raise FileNotFoundError(f"it lacks the folder {path}.")
        return load_dataset(str(data_dir / path), name, **_files_of(data_dir / path, name) | kwargs)

    return mock.patch.object(datasets, "load_dataset", load_local)


def _files_of(folder: Path, config: str | None) -> dict[str, object]:
    """Finds a config's data files.

    `datasets` would start with the first config in the dataset card, which may be absent.
    """
    listed = DatasetCard.load(card).data.get("configs", []) if (card := folder / "README.md").is_file() else []
    files = next((each.get("data_files") for each in listed if each.get("config_name") == config), None)
    return {"data_files": files} if files else {}


@contextmanager
def _datasets_settings(offline: bool) -> Iterator[None]:
    was_offline, had_bars = datasets.config.HF_HUB_OFFLINE, datasets.is_progress_bar_enabled()
    datasets.config.HF_HUB_OFFLINE = was_offline or offline
    if offline or not sys.stderr.isatty():
        datasets.disable_progress_bars()  # With nothing to download, 96 subtasks would each print several empty bars.
    try:
        yield
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
        if had_bars:
            datasets.enable_progress_bars()
