"""Holds every migration of an earlier format. Each function returns what today's release would have stored.

A model needs none: a field that its config lacks has a default that gives its logits.
"""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from mhc_configuration.kinds import KINDS

from ..loading import place_of, short_name
from ..storage import is_versioned

Content = dict[str, Any]

_LATER_RECIPE_FIELDS = {"embedding_lr_scale": 1.0, "hc_lr_scale": 1.0, "decay_share": 0.0}
_SETTINGS_OF_PRECISION = {"hc_stream_dtype", "bf16", "fp16"}
# Each of these lists has one entry per parameter group.
_SCHEDULE_LISTS = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs")
_LIKELIHOOD_METRICS = ("acc", "acc_norm", "bits_per_byte", "byte_perplexity", "word_perplexity", "perplexity")
_REPORTS = {
    "inspect": ("stability.json", "gains", "heat_maps", "streams", "experts"),
    "compare": ("summary.json", "training", "flops", "sizes", "gains_by_step", "gains"),
}
_MODEL_FILES = (
    *("config.json", "adapter_config.json", "generation_config.json", "model.safetensors"),
    *("adapter_model.safetensors", "model.safetensors.index.json"),
    *("mhc_model.py", "mhc_cpu_kernels.py", "mhc_triton_kernels.py"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja"),
)


def _began_in_format_1(stored: Content) -> bool:
    """Returns whether a run began in format 1. Format 2 marked such a run when it resumed it."""
    return 1 in (stored["format_version"], stored["settings"].get("began_in_format"))


def _settings(stored: Content) -> Content:
    settings = {key: value for key, value in stored["settings"].items() if key != "began_in_format"}
    if stored["format_version"] < 3:
        settings["special_tokens"] = "parse"
    if stored["format_version"] < 4 and settings.get("special_tokens") == "parse":
        # Otherwise documents that spell out a BOS would tokenise differently, and the run would lose its position.
        settings["repeat_special_tokens"] = True
    data = settings.get("data")
    if _began_in_format_1(stored) and isinstance(data, str) and (Path(data).is_absolute() or Path(data).exists()):
        settings["split"] = "all"
    return {re.sub("^gradient_checkpointing", "activation_checkpointing", key): settings[key] for key in settings}


def _notice(stored: Content, path: Path) -> Content:
    if stored["format_version"] >= 3:
        return {}
    balance = " Its balance loss now leaves out the routing bias, as DeepSeek's does." * _began_in_format_1(stored)
    return {"notice": f"{path} is from an earlier release, and goes on with the corrections in CHANGELOG.md.{balance}"}


def run(stored: Content, path: Path) -> Content:
    arguments, data = stored["training_arguments"], {"shares": None, "eval_digest": None} | stored["data"]
    # The streams used to have the embeddings' dtype, which is 16-bit only under FSDP2.
    lowered = "bfloat16" if arguments.get("bf16") else "float16" if arguments.get("fp16") else "float32"
    added: dict[str, Any] = {"hc_stream_dtype": lowered if stored["sharded"] else "float32", "model_commit": None}
    added["device"] = "CPU" if arguments.get("use_cpu") else "GPU"
    if stored["format_version"] < 4 and stored["model"].get("hc_kind") in ("gated", "depth_attention"):
        added["is_plain_pytorch"] = True  # These kinds had no fused kernels then, which affects the step times.
    if _began_in_format_1(stored):
        data["sequences"] = {"opening": [], "order": "listed"}
    changed = {"settings": _settings(stored), "recipe": _LATER_RECIPE_FIELDS | stored["recipe"], "data": data}
    # Those releases never built an MTP block.
    if stored["format_version"] < 3 and "num_nextn_predict_layers" in stored["model"]:
        changed["model"] = stored["model"] | {"num_nextn_predict_layers": 0}
    return added | stored | changed | _notice(stored, path)


def study(stored: Content, path: Path) -> Content:
    """Migrates a study in memory. No file or folder changes, so a kill leaves the study in one format or the other."""
    if stored["format_version"] >= 4:
        return stored
    begun = _begun_runs(path.parent)
    arms = {kind: {"hc_kind": kind} for kind in stored["kinds"]} | stored.get("arms", {})
    settings = _stream_dtype_of_study(begun, arms) | _settings(stored)
    if stored["format_version"] < 3 and not settings.get("model_config"):
        settings = {"hc_sinkhorn_order": "columns_first", "hc_eps": 1e-6} | settings
    recipes = stored.get("recipes")
    if recipes is None:  # Further runs must be comparable with those that have begun.
        recipes = {record["preset"]: record["recipe"] for record in begun.values()}
    names = _names_of_arms(arms)
    changed = {
        "settings": settings,
        "recipes": recipes,
        "kinds": [names[name] for name in stored["kinds"]],
        "arms": {names[name]: arm for name, arm in arms.items()},
        "runs": [row | {"arm": names.get(row["arm"], row["arm"])} for row in _runs_of_study(begun, arms)],
    }
    return stored | changed | _notice(stored, path)


def study_file(folder: Path) -> Path:
    """Returns the path of `study.json`.

    Up to format 3, a kill during a save could leave only a copy marked as edited.
    """
    if (path := folder / "study.json").exists():
        return path
    return max(filter(is_versioned, folder.glob("study.edited-*.json")), key=os.path.getmtime, default=path)


def _names_of_arms(arms: Content) -> dict[str, str]:
    """Returns today's names.

    An arm could be named after another kind than its own, and have a whole path in its name.
    """
    names: dict[str, str] = {}
    for old, arm in arms.items():
        first, *labels = old.split("+")
        if first.lower() in KINDS and first.lower() != arm["hc_kind"].lower():
            first, labels = arm["hc_kind"], [f"named={first}", *labels]
        for index, label in enumerate(labels):
            key, _, typed = label.partition("=")
            # The value was a path that began with /, ~ or "..".
            if typed.startswith(("_", "..")) and isinstance(arm.get(key), str):
                short = short_name(arm[key].removesuffix("/config.json"))
                labels[index] = re.sub(r"[^\w.=-]", "_", f"{key}={short}", flags=re.ASCII)
        name = "+".join([first, *labels])
        is_taken = name != old and name in (*arms, *names.values())
        names[old] = f"{name}-{len(names) + 1}" if is_taken else name
    return names


def _begun_runs(folder: Path) -> dict[str, Content]:
    """Returns a study's records, by the names of their folders. A damaged one is refused later, under its own name."""
    records, runs = {}, folder / "runs"
    for each in sorted(runs.iterdir()) if runs.is_dir() else ():  # `glob` would ignore a read error.
        if each.match("*-*-seed*"):
            with suppress(KeyError, TypeError, AttributeError):
                records[each.name] = run(_read(each / "run.json"), each / "run.json")
    return records


def _stream_dtype_of_study(begun: dict[str, Content], arms: Content) -> Content:
    """Returns the setting that further runs need, if those that have begun have another stream dtype than today's."""
    if not any(_SETTINGS_OF_PRECISION & arm.keys() for arm in arms.values()):
        for record in begun.values():
            if record["hc_stream_dtype"] != ("bfloat16" if record["training_arguments"].get("bf16") else "float32"):
                return {"hc_stream_dtype": record["hc_stream_dtype"]}
    return {}


def _runs_of_study(begun: dict[str, Content], arms: Content) -> list[Content]:
    """Lists the runs by their folders' names, which lack the steps or the learning rate if the grid had only one."""
    rows = []
    for folder in sorted(begun, key=len):  # If a run has two folders, the later row (the longer name) wins.
        record = begun[folder]
        preset, recipe = record["preset"], record["recipe"]
        for arm in sorted({*arms, record["model"]["hc_kind"]}):  # A kind may have been left out of the grid since.
            pattern = rf"{re.escape(f'{preset}-{arm}')}(-steps\d+)?(-lr[\d.e+-]+)?-seed(?P<seed>\d+)"
            if match := re.fullmatch(pattern, folder):
                own = {key: recipe[key] for key in ("max_steps", "learning_rate")}
                rows.append({"preset": preset, "arm": arm, **own, "seed": int(match["seed"]), "folder": folder})
    return rows


def names_in_optimizer_file(stored_groups: list[Content], names: list[str]) -> list[str]:
    """Puts the weights' names, which are in the order of today's optimizer, into that of a checkpoint's.

    Up to format 3, Muon had a last group of its own for the experts' stacked `gate_up_proj`. A run's `run.json` cannot
    tell: it is rewritten before the run has saved a checkpoint in today's format.
    """
    if any(group.get("joined") == 2 for group in stored_groups):
        return sorted(names, key=lambda name: name.endswith(".gate_up_proj"))
    return names


def schedule_state(stored: Content, groups: list[Content]) -> Content:
    """Drops the entries of that last group of Muon's, which are the same as those of the group before it."""
    if not groups[-1].get("use_muon"):
        return stored
    return stored | {key: stored[key][: len(groups)] for key in _SCHEDULE_LISTS if key in stored}


def shards(stored: Content, path: Path) -> Content:
    special_tokens = stored.get("special_tokens", "parse")
    repeats = stored.get("repeat_special_tokens", special_tokens == "parse")
    return stored | {"special_tokens": special_tokens, "repeat_special_tokens": repeats}


def checkpoint_manifest(stored: Content) -> Content:
    return {"sha256": {}} | stored


def results(stored: Content, path: Path) -> Content:
    """Sets aside each score that today's protocol would change. Any release may have added to a file of format 3."""
    stored = _results_in_format_3(stored)
    aside = stored.setdefault("not_comparable", {})
    for model, tasks in stored["results"].items():
        for task in [task for task, entry in tasks.items() if _would_change(task, entry)]:
            earlier = aside.setdefault(model, {})
            names = (task if count == 1 else f"{task} ({count})" for count in range(1, len(earlier) + 2))
            earlier[next(name for name in names if name not in earlier)] = tasks.pop(task)
    return stored | {"results": {model: tasks for model, tasks in stored["results"].items() if tasks}}


def _would_change(task: str, entry: Content) -> bool:
    """Returns whether today's protocol would change a score: MATH's, a chat's, or a text's after two BOS tokens."""
    has_math_verify = any("math_verify,none" in figures for figures in entry.get("lm_eval", {}).values())
    if entry["metric"] == "exact_match" and (task == "math" or has_math_verify):
        return True
    is_rolling = task != "text" and entry["metric"] in ("bits_per_byte", "byte_perplexity", "word_perplexity")
    return "protocol" not in entry and bool(entry.get("chat") or is_rolling)


def _results_in_format_3(stored: Content) -> Content:
    """Migrates results to format 3. Earlier ones had full paths, and the first scorer missed right answers."""
    if stored["format_version"] >= 3:
        return stored
    kept: Content = {"results": {}, "not_comparable": {}}
    names = [short_name(model) for model in stored["results"]]
    for name, (model, tasks) in zip(names, stored["results"].items(), strict=True):
        place = {"place": place_of(model)} if name != model else {}
        label = f"{name} ({place['place']})" if place and names.count(name) > 1 else name
        for task, entry in tasks.items():
            is_sound = entry.pop("scorer", 1) > 1 or entry["metric"] in _LIKELIHOOD_METRICS
            section = kept["results" if is_sound else "not_comparable"].setdefault(label, {})
            section[task] = entry | place | {"adapter": entry["adapter"] and short_name(entry["adapter"])}
    return stored | kept


def unlisted_files(folder: Path, owner: str) -> list[str]:
    """Returns the files that a command may have written before folders had a list. Its JSON file identifies it."""
    if owner == "model":
        return _files_of_a_model(folder)
    if owner == "study" and is_versioned(folder / "study.json"):
        return ["study.json"]
    if owner == "eval" and is_versioned(folder / "results.json"):
        entries = [
            entry for tasks in _read(folder / "results.json").get("results", {}).values() for entry in tasks.values()
        ]
        return ["results.json", "results.md", *(entry["samples_file"] for entry in entries)]
    if owner in _REPORTS and is_versioned(folder / _REPORTS[owner][0]):
        numbers, *figures = _REPORTS[owner]
        return [numbers, "report.html", *(f"{name}.png" for name in figures)]
    return []


def _files_of_a_model(folder: Path) -> list[str]:
    record, config = _read(folder / "run.json"), _read(folder / "config.json")
    if "training_arguments" in record:
        steps = [int(each.name[11:]) for each in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", each.name)]
        sealed = max((step for step in steps if _read(folder / f"checkpoint-{step}/manifest.json")), default=0)
        # Checkpoints after the last one with a manifest were interrupted while saving.
        own = ["run.json", "metrics.jsonl", *(f"checkpoint-{step}" for step in steps if step > sealed)]
    elif "mhc_upgraded_from" in config:
        own = []
    else:
        return []
    weights = _read(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    return [*own, *_MODEL_FILES, f"modeling_{record.get('model', config).get('model_type')}.py", *weights]


def _read(path: Path) -> Content:
    """Returns nothing for a missing or damaged file. Any other failure may pass, and must not decide anything."""
    with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}
