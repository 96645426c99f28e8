"""Collects what has been measured for one checkpoint. A file counts only if it has the fingerprint of these weights."""

import filecmp
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modeling_mhc.io import storage
from modeling_mhc.io.formats import RESULTS, RUN, STABILITY
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.io.weights import find_shards

_logger = logging.getLogger("mhc_hub")


@dataclass
class Evidence:
    run: dict[str, Any] | None = None
    results: dict[str, dict[str, Any]] = field(default_factory=dict)  # The keys are task names.
    stability: dict[str, Any] | None = None
    figure: Path | None = None


def gather_evidence(folder: Path, fingerprint: str, results: Path | None, stability: Path | None) -> Evidence:
    evidence = Evidence()
    if (path := folder / "run.json").is_file():
        run = RUN.read(path)
        last_step = run["recipe"]["max_steps"]
        if run.get("model_stamp") == fingerprint or _has_same_weights(folder, folder / f"checkpoint-{last_step}"):
            evidence.run = {"outcome": {"step": last_step}} | run
            # The weights match but the config or tokenizer was edited, which may have changed the held-out loss.
            if run.get("model_stamp", fingerprint) != fingerprint:
                evidence.run["outcome"].pop("eval_loss", None)
        else:
            _logger.warning(f"The model card leaves out {path}: that run cannot be matched to these weights.")

    for path in _candidates("results.json", results, folder):
        for tasks in RESULTS.read(path)["results"].values():
            for task, entry in tasks.items():
                if entry["inputs"]["model"] != fingerprint or entry["score"] is None:
                    continue
                if entry.get("chat") and entry["inputs"]["chat_template"] != _template_stamp(folder):
                    _logger.warning(f"The model card leaves out {task}: it was scored with a different chat template.")
                    continue
                evidence.results[task] = max(entry, evidence.results.get(task, entry), key=_completeness)
    for path in _candidates("stability.json", stability, folder):
        if (report := STABILITY.read(path))["model_stamp"] == fingerprint:
            evidence.stability = report
            evidence.figure = figure if (figure := path.with_name("gains.png")).is_file() else None

    wanted = (
        ("--results", "eval", results, evidence.results),
        ("--stability", "inspect", stability, evidence.stability),
    )
    for flag, command, given, found in wanted:
        if given and not found:
            raise ValueError(f"{flag} {given} was not measured on these weights. Run mhc {command} on {folder}.")
        if not found:
            _logger.info(f"The model card has no results from mhc {command}. Run it on this model, and pass {flag}.")
    return evidence


def _completeness(entry: dict[str, Any]) -> tuple[int, int]:
    return entry["samples"], -entry.get("truncated_prompts", 0)


def _template_stamp(folder: Path) -> str:
    """Returns a hash of the chat template, which a model's own fingerprint leaves out."""
    return storage.fingerprint([], ModelSource.find(str(folder), adapter=None).load_tokenizer().chat_template)


def _has_same_weights(folder: Path, checkpoint: Path) -> bool:
    """Compares the weights alone, for a run with no fingerprint, or whose tokenizer or config has been edited."""
    files = list(find_shards(folder)) if (folder / "config.json").is_file() else []
    return bool(files) and all(
        (twin := checkpoint / file.name).is_file() and filecmp.cmp(file, twin, shallow=False) for file in files
    )


def _candidates(name: str, given: Path | None, folder: Path) -> list[Path]:
    if given is None:
        return list(filter(storage.is_versioned, sorted([*folder.glob(name), *folder.glob(f"*/{name}")])))
    if not (path := given / name if given.is_dir() else given).is_file():
        raise FileNotFoundError(f"{given} has no {name}.")
    return [path]
