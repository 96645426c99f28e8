"""One whole evaluation. All that can be refused is, before the first model is loaded."""

import gc
import logging
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from modeling_mhc.io.devices import attention_for_any_length, choose_device, default_dtype
from modeling_mhc.io.fingerprints import fingerprint
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.precision import dtype_name

from .catalog import Catalog, LoadedTask, resolve_names
from .harness import Harness
from .paper import BENCHMARKS
from .results import Results
from .scoring import score_task
from .table import describe
from .text import TEXT, score_text

_logger = logging.getLogger("mhc_eval")


@dataclass(frozen=True)
class Request:
    models: list[str]
    tasks: list[str]
    output_dir: Path
    documents: list[str] = field(default_factory=list)  # For perplexity.
    adapter: str | None = None
    data_dir: Path | None = None
    limit: int | None = None
    batch_size: int | str = 1
    max_length: int | None = None
    device: str | None = None
    dtype: str | None = None
    overwrite: bool = False


def run_evaluation(request: Request) -> str | None:
    """Returns the table, on the first process."""
    processes, device = _join_processes(request.device)
    if not processes.is_main_process:
        _logger.setLevel(logging.ERROR)
    dtype = request.dtype or default_dtype(device)
    catalog, results = Catalog(request.data_dir), Results(request.output_dir)
    names = resolve_names(request.tasks) + [TEXT] * bool(request.documents)
    sources = {model: ModelSource.find(model, request.adapter) for model in request.models}

    shared = {"limit": request.limit, "dtype": dtype, "max_length": request.max_length, "lm_eval": version("lm-eval")}
    data = {name: _data_fingerprint(name, request) for name in names}
    pending: dict[str, dict[str, dict[str, Any]]] = {}  # By model and task: what its result depends on.
    for model, source in sources.items():
        weights = source.fingerprint()
        for name in names:
            inputs = {"model": weights, "data": data[name]} | shared
            if results.is_done(model, name, inputs, request.overwrite):
                _logger.info(f"{model}, {name}: {describe(results.entries[model][name])}, kept from before")
            else:
                pending.setdefault(model, {})[name] = inputs
    results.check_room(pending)
    needed = [name for name in names if name != TEXT and any(name in tasks for tasks in pending.values())]
    loaded = {name: catalog.load(name) for name in needed}

    processes.wait_for_everyone()  # All have read the earlier results before one writes new ones.
    with results.folder.locked() if processes.is_main_process else nullcontext():
        if processes.is_main_process:  # Another job may have added some while the tasks were loaded.
            results.entries = Results(request.output_dir).entries
        results.put_first(request.models)
        for model, tasks in pending.items():
            harness = Harness(*sources[model].load(device, dtype), request.batch_size, request.max_length, processes)
            for name, inputs in tasks.items():
                _logger.info(f"{model}, {name}: running")
                with attention_for_any_length():
                    entry, samples = _score(harness, name, loaded.get(name), request)
                entry |= {"adapter": sources[model].adapter, "inputs": inputs}
                if processes.is_main_process:
                    results.add(model, name, entry, samples)
                _logger.info(f"{model}, {name}: {describe(entry)}")
            del harness
            gc.collect()  # Before the next model is loaded.
        return results.save() if processes.is_main_process else None


def _join_processes(name: str | None) -> tuple[PartialState, torch.device]:
    device = choose_device(name)
    # One process may be done with its share of a task hours before another.
    processes = PartialState(cpu=device.type == "cpu", timeout=timedelta(days=7))
    if processes.num_processes > 1 and device.type != "cpu":
        if device.index is not None:
            raise ValueError(f"Each process takes a device of its own, so pass --device {device.type}.")
        device = processes.device
    return processes, device


def _data_fingerprint(name: str, request: Request) -> str:
    if name == TEXT:
        return fingerprint([], request.documents)
    if request.data_dir is None:
        return "hub"
    folder = request.data_dir / (BENCHMARKS[name].dataset if name in BENCHMARKS else "")
    files = (path for path in folder.rglob("*") if path.is_file())
    return fingerprint(
        path for path in files if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def _score(harness: Harness, name: str, loaded: LoadedTask | None, request: Request) -> tuple[Any, Any]:
    if loaded is None:
        entry, samples = score_text(harness, request.documents[: request.limit])
        entry["available_samples"] = len(request.documents)
    else:
        entry, samples = score_task(harness, name, loaded, request.limit)
    entry["limited"] = request.limit is not None and entry["samples"] < entry["available_samples"]
    entry["local"] = loaded is not None and request.data_dir is not None
    entry["context"] = harness.max_length
    entry["dtype"] = dtype_name(harness.model.dtype)
    return entry, samples
