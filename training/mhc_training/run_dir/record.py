"""`run.json`: all that a run resolved. `--resume` takes its settings from it, and refuses what would break the run."""

import dataclasses
import json
from fractions import Fraction
from importlib.metadata import version
from pathlib import Path
from typing import cast

from modeling_mhc.io.loading import repo_and_revision
from modeling_mhc.io.storage import read_versioned
from modeling_mhc.precision import dtype_name

from ..config.plan import Plan, Record, build_config, recorded_stream_dtype
from ..config.settings import Settings, stored_settings
from ..data.corpus import Corpus
from ..recipe import Recipe

FORMAT_VERSION = 3

_SECTIONS = ("settings", "preset", "model", "recipe", "training_arguments", "data", "sharded")
# They decide the run's place in its data, or the saved optimizer would silently overrule them.
_FIXED = {
    "settings": (
        "model",
        "model_type",
        "stream",
        "document_masking",
        "max_eval_sequences",
        "lora",
        "lora_rank",
        "connections_only",
        "freeze_connections",
    ),
    "recipe": (
        *("sequence_length", "global_batch_size", "embedding_lr_scale", "hc_lr_scale"),
        *("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay"),
    ),
    "training_arguments": ("seed", "data_seed", "optim", "optim_args", "lr_scheduler_type"),
}
_ADVICE = "To start a new run from its weights, pass it as --model with another --output-dir."


def describe_plan(plan: Plan) -> Record:
    record = {
        "format_version": FORMAT_VERSION,
        "settings": plan.settings,
        "preset": plan.preset,
        "recipe": dataclasses.asdict(plan.recipe),
        "model": plan.config.to_dict(),
        "training_arguments": plan.args.to_dict(),
        "processes": plan.layout.processes,
        "sharded": plan.layout.is_split,
        "hc_stream_dtype": dtype_name(plan.stream_dtype),
        "model_commit": repo_and_revision(plan.options.model)[1] if plan.options.model else None,
        "versions": {name: version(name) for name in ("mhc-transformers", "torch", "transformers", "accelerate")},
    }
    return cast(Record, json.loads(json.dumps(record, default=str)))


def describe_data(corpora: list[Corpus], shares: list[Fraction] | None, evaluated: Corpus | None) -> Settings:
    surveys = [corpus.survey for corpus in corpora]
    return {
        "name": ", ".join(corpus.source.short_name for corpus in corpora),
        "documents": sum(survey.documents for survey in surveys),
        "characters": sum(survey.characters for survey in surveys),
        "digest": " ".join(survey.digest for survey in surveys),
        "shares": shares and list(map(str, shares)),
        "eval_digest": evaluated and evaluated.survey.digest,
    }


def read_record(path: Path) -> Record:
    record = read_versioned(path, FORMAT_VERSION, _SECTIONS)
    settings = stored_settings(record, path)
    try:
        recipe = dataclasses.asdict(Recipe(**record["recipe"]))  # With any field that its release lacked.
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} has a damaged recipe: {error}") from None
    return cast(Record, record | {"settings": settings, "recipe": recipe})


def changed_fields(earlier: Record, plan: Plan) -> list[str]:
    """Of the model's config, but for those that the run itself sets from its tokenizer or its kind."""
    before, now = (json.loads(each.to_json_string(False)) for each in (build_config(earlier["model"], {}), plan.config))
    set_later = ("bos_token_id", "eos_token_id", "hc_mult", "use_cache", "dtype", *earlier["recipe"])
    return [key for key, value in now.items() if key not in set_later and before.get(key) != value]


def check_same_plan(earlier: Record, plan: Plan) -> None:
    now: Settings = dict(describe_plan(plan))
    # Through this release's config, so that a field which a later one adds is no difference.
    model = json.loads(json.dumps(build_config(earlier["model"], {}).to_dict(), default=str))
    before: Settings = {**earlier, "hc_stream_dtype": recorded_stream_dtype(earlier, plan.args)}
    pairs = [(key, before[key], now[key]) for key in ("preset", "hc_stream_dtype")]
    had = earlier["settings"].get("special_tokens", "text")
    pairs.append(("special_tokens", had, plan.settings.get("special_tokens", "text")))
    if not plan.args.optimizer_fits_any_layout:
        pairs.append(("sharded", earlier["sharded"], plan.layout.is_split))
    pairs += [(key, before[part].get(key), now[part].get(key)) for part, keys in _FIXED.items() for key in keys]
    pairs += [(key, model.get(key), value) for key, value in now["model"].items() if key not in now["recipe"]]
    if plan.args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
        pairs.append(("learning_rate", earlier["recipe"]["learning_rate"], plan.recipe.learning_rate))
    for key, old, new in pairs:
        if old != new and (old or new):
            raise ValueError(f"Cannot resume: the run has {key} = {old!r}, not {new!r}. {_ADVICE}")


def check_same_data(earlier: Record, now: Settings) -> None:
    data = earlier["data"]
    if data["digest"] != now["digest"]:
        raise ValueError(
            f"Cannot resume: the corpus is not the run's, which had {data['documents']:,} documents and "
            f"{data['characters']:,} characters from {data['name']}. {_ADVICE}"
        )
    for key, setting in (("shares", "data_weights"), ("eval_digest", "eval_data")):
        if data.get(key) != now[key]:
            had = earlier["settings"].get(setting)
            raise ValueError(f"Cannot resume: {setting} is not what the run began with ({had!r}). {_ADVICE}")
