"""Writes model cards. Every name that a user chose is escaped by `_text`, and no local path is included."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import EvalResult, ModelCard, ModelCardData

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.kinds import OwnKind, kind_of
from mhc_configuration.remote_code.files import SOURCE_FILE
from modeling_mhc.io.sizes import count_parameters, skeleton

from .evidence import Evidence
from .staging import Staged

FIGURE = "stability.png"
Benchmarks = Mapping[str, Any]  # This maps each task to its title, dataset and number of samples.

_TEMPLATE = Path(__file__).with_name("card.md")
_TAGS = ["mhc", "hyper-connections"]


def model_card(repo_id: str, revision: str | None, staged: Staged, evidence: Evidence, benchmarks: Benchmarks) -> str:
    files, model, auto_class, cast_to = staged
    ggufs = [name for name in files if name.endswith(".gguf")]
    config, run = model.config, evidence.run
    settings = run["settings"] if run else {}
    full = {task: entry for task, entry in evidence.results.items() if _is_benchmark(task, entry, benchmarks)}
    upgraded_from = getattr(config, "mhc_upgraded_from", None)
    data = ModelCardData(
        model_name=repo_id.rpartition("/")[2],
        library_name="transformers",
        pipeline_tag="text-generation" if auto_class.endswith("CausalLM") else None,
        tags=_TAGS + ["gguf"] * bool(ggufs),
        base_model=_hub_id(settings.get("model")) or _hub_id(upgraded_from),
        datasets=list(filter(_hub_id, _data_names(settings))) or None,
        eval_results=[_eval_result(task, entry, benchmarks) for task, entry in full.items()] or None,
    )
    return _render(
        data,
        model,
        title=_text(repo_id),
        repo_id=repo_id,
        revision=revision,
        ggufs=ggufs,
        cast_to=cast_to,
        auto_class=auto_class,
        is_own_kind=isinstance(kind_of(config), OwnKind),
        source_file=SOURCE_FILE if SOURCE_FILE in files else None,
        upgraded_from=None if upgraded_from is None else _origin(upgraded_from, "a local checkpoint"),
        training=_training_rows(run, config.hc_kind) if run else None,
        benchmarks=[_score_row(task, entry, benchmarks) for task, entry in full.items()],
        other_scores=[_score_row(*item, benchmarks) for item in evidence.results.items() if item[0] not in full],
        stability=evidence.stability,
        findings=list(map(_text, evidence.stability["findings"])) if evidence.stability else None,
        figure=evidence.figure and FIGURE,
    )


def preset_card(preset: str, recipe: Mapping[str, Any]) -> str:
    model = skeleton(MHCDeepseekV3Config.from_preset(preset))
    data = ModelCardData(library_name="transformers", tags=_TAGS)
    return _render(data, model, title=f"mHC DeepSeek-V3, preset {preset}", preset=preset, training=_recipe_rows(recipe))


def is_generated(readme: str) -> bool:
    """Returns whether the README is a model card that we generated and nobody has edited."""
    return _signed(readme.rpartition("\n<!-- mhc card ")[0]) == readme


def _signed(card: str) -> str:
    return f"{card}\n<!-- mhc card {hashlib.sha256(card.encode()).hexdigest()[:16]}: once edited, it is kept -->\n"


def _render(data: ModelCardData, model: Any, **fields: Any) -> str:
    config, sizes = model.config, count_parameters(model)
    architecture = {
        "Model type": f"`{config.model_type}`",
        "Parameters": f"{sizes.total:,}",
        "Active parameters per token": f"{sizes.active:,}",
        "Parameters in the connections": f"{sizes.connections:,}",
        "Layers": config.num_hidden_layers,
        "Hidden size": config.hidden_size,
        "Vocabulary": f"{config.vocab_size:,}",
        "Context length": f"{config.max_position_embeddings:,}",
    }
    if experts := [len(weight) for name, weight in model.named_parameters() if ".experts." in name]:
        architecture["Routed experts"] = f"{experts[0]}, of which {config.num_experts_per_tok} are active"
    if getattr(model, "mtp", None):
        architecture["Multi-token prediction"] = f"depth {len(model.mtp)}: pass `use_mtp=True` to `generate`"
    fields |= {"kind": config.hc_kind, "streams": config.hc_mult, "architecture": architecture}
    card = ModelCard.from_template(data, template_path=str(_TEMPLATE), **fields)
    return _signed(re.sub(r"\n{3,}", "\n\n", str(card)).rstrip() + "\n")


def _text(value: object) -> str:
    """Escapes a value as one line of Markdown that shows literally."""
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", " ".join(str(value).split()))


def _hub_id(name: str | None) -> str | None:
    """Returns the Hub id in a name, or None. A run stores local paths as absolute ones, which never match."""
    match = re.fullmatch(r"(\w[\w.-]*(/\w[\w.-]*)?)(@.+)?", name or "")
    return match[1] if match else None


def _data_names(settings: Mapping[str, Any]) -> list[str]:
    return [settings["data"]] if isinstance(settings.get("data"), str) else settings.get("data") or []


def _origin(name: str, if_local: str) -> str:
    return _text(name) if _hub_id(name) else if_local


def _recipe_rows(recipe: Mapping[str, Any], mean_length: float | None = None) -> dict[str, str]:
    """Returns the rows that describe a recipe. A run on conversations has a `mean_length` below the sequence length."""
    steps, batch, length = (recipe[key] for key in ("max_steps", "global_batch_size", "sequence_length"))
    scaled = {"embedding_lr_scale": "embedding", "hc_lr_scale": "connections"}
    scales = [f"{recipe[key]:g} times that for the {name}" for key, name in scaled.items() if recipe[key] != 1]
    return {
        "Steps": f"{steps:,}, each of {batch:,} sequences of {'up to ' * bool(mean_length)}{length:,} tokens",
        "Tokens": f"about {steps * batch * mean_length:,.0f}" if mean_length else f"{steps * batch * length:,}",
        "Peak learning rate": ", ".join([f"{recipe['learning_rate']:g}", *scales]),
        "Adam's betas and weight decay": f"{recipe['adam_beta1']}, {recipe['adam_beta2']} and {recipe['weight_decay']}",
    }


def _training_rows(run: Mapping[str, Any], kind: str) -> dict[str, str]:
    settings, data, arguments, outcome = run["settings"], run["data"], run["training_arguments"], run["outcome"]
    source = " and ".join(dict.fromkeys(_origin(name, "local files") for name in _data_names(settings))) or _text(
        data["name"]
    )
    source += "".join(f", {key} {_text(settings[key])}" for key in ("subset", "split") if settings.get(key))
    if not settings.get("data"):
        source += ", from The American Presidency Project"
    if not settings.get("stream"):
        noun = "conversations" if data.get("mean_length") else "documents"
        source += f": {data['documents']:,} {noun}, {data['characters']:,} characters"
    trained = "LoRA, since merged" if settings.get("lora") else "all other weights"
    trained = "only " + trained if settings.get("freeze_connections") else f"the connections, and {trained}"
    if kind == "residual":
        trained = "LoRA, since merged" if settings.get("lora") else "all weights"
    schedule = "warm-up, then step decay to 0.316 of the peak at 80% of the steps and to 0.1 at 90%"
    if share := run["recipe"]["decay_share"]:
        schedule = f"warm-up, then linear decay to 0 over the last {share:.0%} of the steps"
    rows = {
        "Data": source,
        "Started from": _origin(settings["model"], "a local checkpoint") if settings.get("model") else "random weights",
        "Trained": "only the connections" if settings.get("connections_only") else trained,
        **_recipe_rows(run["recipe"] | {"max_steps": outcome["step"]}, data.get("mean_length")),
        "Optimizer": _text(arguments["optim"]),
        "Learning-rate schedule": _text(settings.get("lr_scheduler_type", schedule)),
        "Seed": str(arguments["seed"]),
    }
    return rows | ({"Held-out loss": f"{outcome['eval_loss']:.3f} nats"} if "eval_loss" in outcome else {})


def _is_benchmark(task: str, entry: Mapping[str, Any], benchmarks: Benchmarks) -> bool:
    """Returns whether a score is on a whole benchmark. A local copy counts only if it has the full size."""
    is_whole = not entry["local"] or (task in benchmarks and entry["samples"] == benchmarks[task].samples)
    return task != "text" and is_whole and not entry["limited"]


def _eval_result(task: str, entry: Mapping[str, Any], benchmarks: Benchmarks) -> EvalResult:
    known = benchmarks.get(task)
    return EvalResult(
        task_type="text-generation",
        dataset_type=known.dataset if known else task,
        dataset_name=known.title if known else task,
        dataset_args=None if entry["shots"] is None else {"num_few_shot": entry["shots"]},
        metric_type=entry["metric"],
        metric_value=round(entry["score"], 4),
    )


def _score_row(task: str, entry: Mapping[str, Any], benchmarks: Benchmarks) -> list[str]:
    form = ".1f" if entry["in_percent"] else ".3f"
    score = f"{entry['score']:{form}}" + ("" if entry["stderr"] is None else f" ± {entry['stderr']:{form}}")
    samples = f"{entry['samples']:,}" + (f" ({cut:,} prompts cut)" if (cut := entry.get("truncated_prompts")) else "")
    shots = "varies" if entry["shots"] is None else str(entry["shots"])
    return [
        _text(benchmarks[task].title if task in benchmarks else task),
        _text(entry["metric"]) + " (chat)" * bool(entry.get("chat")),
        shots,
        score,
        samples,
    ]
