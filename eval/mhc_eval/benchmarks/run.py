"""Runs one evaluation. Bad input is refused before the first model is loaded."""

import gc
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from accelerate import PartialState

from modeling_mhc.inference import load_for_inference
from modeling_mhc.io.devices import Placement, attention_for_any_length, choose_device, default_dtype
from modeling_mhc.io.loading import place_of, short_name
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.io.storage import fingerprint
from modeling_mhc.precision import dtype_name
from modeling_mhc.processes import join_processes, on_rank_0

from .catalog import Catalog, LoadedTask, resolve_names, rows_fingerprint
from .engines.harness import Harness
from .engines.vllm_harness import VllmHarness, check_vllm_model, prepare_vllm
from .paper import BENCHMARKS
from .results import Results
from .scoring import PROTOCOL, score_task
from .table import describe
from .text import TEXT, Text, score_text, starts_as_in_lm_eval

_logger = logging.getLogger("mhc_eval")


@dataclass(frozen=True)
class Request:
    models: list[str]
    tasks: list[str]
    output_dir: Path
    read_text: Callable[[], Text] = Text  # It returns the text on which perplexity is measured.
    is_chat: bool = False
    adapter: str | None = None
    data_dir: Path | None = None
    limit: int | None = None
    batch_size: int | str = 1
    max_length: int | None = None
    device: str | None = None
    dtype: str | None = None
    overwrite: bool = False
    vllm_args: dict[str, Any] | None = None  # Any dict, even an empty one, selects vLLM as the engine.


def run_evaluation(request: Request) -> str | None:
    """Scores the models, and returns the table on rank 0."""
    processes, placement = _join_processes(request.device)
    if not processes.is_main_process:
        _logger.setLevel(logging.ERROR)
    if request.vllm_args is not None:
        prepare_vllm(request.vllm_args, processes.num_processes)
    dtype = request.dtype or default_dtype(placement)
    # Only rank 0 asks the Hub, and only it needs to see the output folder.
    catalog, results = Catalog(request.data_dir), Results(request.output_dir)
    text, results.entries = on_rank_0(lambda: (request.read_text(), results.entries))
    names = resolve_names(request.tasks) + [TEXT] * bool(text.documents)
    given = _by_label(request.models, results)
    sources = on_rank_0(lambda: {model: _find(name, request) for model, name in given.items()})
    on_rank_0(lambda: _check_stored_text_scores(text, sources, results, request.overwrite))

    load = cache(catalog.load)
    data = {name: _data_fingerprint(name, request, text, load) for name in names}
    pending = on_rank_0(lambda: _pending(request, sources, data, dtype, results))
    loaded = {name: load(name) for name in names if name != TEXT and any(name in tasks for tasks in pending.values())}

    with results.folder.locked() if processes.is_main_process else nullcontext():
        if processes.is_main_process:  # Another job may have added results while the tasks were loading.
            results.read_again(pending)
        results.put_first(list(given))
        for model, tasks in pending.items():
            harness = _harness(sources[model], request, placement, dtype, processes)
            for name, inputs in tasks.items():
                _logger.info(f"{model}, {name}: running")
                with attention_for_any_length():
                    entry, samples = _score(harness, name, loaded.get(name), text, request)
                adapter = short_name(request.adapter) if request.adapter else sources[model].adapter and model
                entry |= {"adapter": adapter, "inputs": inputs}
                entry |= {"place": place_of(given[model])} if given[model] != model else {}
                if processes.is_main_process:
                    results.add(model, name, entry, samples)
                _logger.info(f"{model}, {name}: {describe(entry)}")
            del harness
            gc.collect()  # This frees the model before the next one is loaded.
        return results.save() if processes.is_main_process else None


def _by_label(models: list[str], results: Results) -> dict[str, str]:
    labelled = {model: model for model in models if short_name(model) == model}
    for model in models:
        labelled[results.label(model, taken=labelled)] = model
    return dict(sorted(labelled.items(), key=lambda item: models.index(item[1])))


def _find(name: str, request: Request) -> ModelSource:
    source = ModelSource.find(name, request.adapter)
    if request.is_chat and not source.load_tokenizer().chat_template:
        raise ValueError(f"The tokenizer of {name} has no chat template. Leave out --apply-chat-template.")
    if request.vllm_args is not None:
        check_vllm_model(source, request.max_length)
    return source


def _check_stored_text_scores(text: Text, sources: dict[str, ModelSource], results: Results, overwrite: bool) -> None:
    """Checks that stored text scores from before `protocol` equal today's, as they do for most tokenizers."""
    kept = [tasks for model, tasks in results.entries.items() if not (overwrite and model in sources)]
    if not text.documents or all("protocol" in tasks[TEXT] for tasks in kept if TEXT in tasks):
        return
    for model, source in sources.items():
        if not starts_as_in_lm_eval(text, source.load_tokenizer()):
            raise FileExistsError(
                f"{results.path} has scores of text from an earlier release, which started a document with other "
                f"tokens than {model} is trained with. New ones would not be comparable, so pass another --output-dir."
            )


def _harness(
    source: ModelSource, request: Request, placement: Placement, dtype: str, processes: PartialState
) -> Harness:
    if request.vllm_args is not None:
        return VllmHarness(source, dtype, request.max_length, request.vllm_args)
    return Harness(*load_for_inference(source, placement, dtype), request.batch_size, request.max_length, processes)


def _pending(
    request: Request, sources: dict[str, ModelSource], data: dict[str, str], dtype: str, results: Results
) -> dict[str, dict[str, dict[str, Any]]]:
    """Returns the inputs of each result that is still missing, keyed by model and task."""
    shared = {"limit": request.limit, "dtype": dtype, "max_length": request.max_length, "lm_eval": version("lm-eval")}
    pending: dict[str, dict[str, dict[str, Any]]] = {}
    for model, source in sources.items():
        weights = source.fingerprint()
        template = fingerprint([], source.load_tokenizer().chat_template) if request.is_chat else None
        for name in data:
            inputs = {
                "model": weights,
                "data": data[name],
                "chat_template": None if name == TEXT else template,
            } | shared
            if results.is_done(model, name, inputs, request.overwrite):
                _logger.info(f"{model}, {name}: {describe(results.entries[model][name])}, kept from before")
            else:
                pending.setdefault(model, {})[name] = inputs
    results.check_room(pending)
    return pending


def _join_processes(name: str | None) -> tuple[PartialState, Placement]:
    device = choose_device(None if name == "auto" else name)
    # One process may be done with its share of a task hours before another.
    processes = join_processes(device.type == "cpu", timedelta(days=7), "--device cpu")
    if name == "auto":
        if processes.num_processes > 1:
            raise ValueError("--device auto spreads one model over all GPUs, so run it as one process.")
        return processes, "auto"
    if processes.num_processes > 1 and device.type != "cpu":
        if device.index is not None:
            raise ValueError(f"Each process takes a device of its own, so pass --device {device.type}.")
        device = processes.device
    return processes, device


def _data_fingerprint(name: str, request: Request, text: Text, load: Callable[[str], LoadedTask]) -> str:
    if name == TEXT:
        return fingerprint([], text.documents, *["parse"] * text.parses_special_tokens)
    if request.data_dir is None:
        return rows_fingerprint(load(name))
    folder = request.data_dir / (BENCHMARKS[name].dataset if name in BENCHMARKS else "")
    files = (path for path in folder.rglob("*") if path.is_file())
    return fingerprint(
        path for path in files if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def _score(harness: Harness, name: str, loaded: LoadedTask | None, text: Text, request: Request) -> tuple[Any, Any]:
    if loaded is None:
        entry, samples = score_text(harness, text.documents[: request.limit], text.parses_special_tokens)
        entry["available_samples"] = len(text.documents)
    else:
        entry, samples = score_task(harness, name, loaded, request.limit, request.is_chat)
    entry["limited"] = request.limit is not None and entry["samples"] < entry["available_samples"]
    entry["local"] = loaded is not None and request.data_dir is not None
    entry["context"] = harness.max_length
    entry["dtype"] = dtype_name(harness.model.dtype)
    entry["protocol"] = PROTOCOL
    return entry, samples
