"""`run.json`: all that a run resolved. `--resume` takes its settings from it, and refuses what would break the run."""

import dataclasses
import json
from fractions import Fraction
from importlib.metadata import version
from pathlib import Path
from typing import cast

import torch

from mhc_configuration.kinds import entries_to_store
from modeling_mhc.io.formats import RUN
from modeling_mhc.io.loading import repo_and_revision
from modeling_mhc.precision import dtype_name

from ..config.plan import Plan, Record, build_config
from ..config.settings import Settings, check_stored_settings
from ..data.corpus import Corpus
from ..recipe import Recipe

# These settings cannot change on --resume, for instance because they decide the run's position in its data, or because
# the saved optimizer state would silently override them.
_FIXED_ON_RESUME = {
    "settings": (
        "model",
        "model_type",
        "stream",
        "document_masking",
        "repeat_special_tokens",
        "max_eval_sequences",
        "eval_sequence_length",
        "lora",
        "lora_rank",
        "connections_only",
        "freeze_connections",
        "mtp_only",
    ),
    "recipe": (
        *("sequence_length", "global_batch_size", "embedding_lr_scale", "hc_lr_scale"),
        *("adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay"),
    ),
    "training_arguments": ("seed", "data_seed", "optim", "optim_args", "lr_scheduler_type"),
}


class NotTheSameRunError(ValueError):
    """The requested settings or data would not continue the stored run."""


def describe_plan(plan: Plan) -> Record:
    device = plan.args.device
    record = {
        "format_version": RUN.version,
        "settings": plan.settings,
        "preset": plan.preset,
        "recipe": dataclasses.asdict(plan.recipe),
        "model": plan.config.to_dict() | ({} if plan.is_released else entries_to_store(plan.config)),
        "training_arguments": plan.args.to_dict(),
        "processes": plan.layout.processes,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type.upper(),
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
    record = RUN.read(path)
    check_stored_settings(record["settings"], path)
    try:
        Recipe(**record["recipe"])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} has a damaged recipe: {error}") from None
    return cast(Record, record)


def changed_fields(earlier: Record, plan: Plan) -> list[str]:
    """Returns the config fields that have changed, except those that the run sets from its tokenizer or its kind."""
    before, now = (json.loads(each.to_json_string(False)) for each in (build_config(earlier["model"], {}), plan.config))
    set_later = ("bos_token_id", "eos_token_id", "hc_mult", "use_cache", "dtype", *earlier["recipe"])
    return [key for key, value in now.items() if key not in set_later and before.get(key) != value]


def check_same_plan(earlier: Record, plan: Plan) -> None:
    now: Settings = dict(describe_plan(plan))
    # Rebuild the stored config with this release's class, so that a newly added field is not seen as a change.
    model = json.loads(json.dumps(build_config(earlier["model"], {}).to_dict(), default=str))
    before: Settings = dict(earlier)
    pairs = [(key, before[key], now[key]) for key in ("preset", "hc_stream_dtype")]
    had = earlier["settings"].get("special_tokens", "text")
    pairs.append(("special_tokens", had, plan.settings.get("special_tokens", "text")))
    if not plan.args.optimizer_fits_any_layout:
        pairs.append(("sharded", earlier["sharded"], plan.layout.is_split))
    pairs += [
        (key, before[part].get(key), now[part].get(key)) for part, keys in _FIXED_ON_RESUME.items() for key in keys
    ]
    # Building the config has already checked a user's connection class.
    checked_elsewhere = (*now["recipe"], "mhc_connection")
    pairs += [(key, model.get(key), value) for key, value in now["model"].items() if key not in checked_elsewhere]
    if plan.args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
        pairs.append(("learning_rate", earlier["recipe"]["learning_rate"], plan.recipe.learning_rate))
    for key, old, new in pairs:
        if old != new and (old or new):
            raise NotTheSameRunError(f"the run has {key} = {old!r}, not {new!r}")


def check_same_data(earlier: Record, now: Settings) -> None:
    data = earlier["data"]
    if data["digest"] != now["digest"]:
        raise NotTheSameRunError(
            f"the corpus differs from the one that the run began with, which had {data['documents']:,} documents and "
            f"{data['characters']:,} characters from {data['name']}"
        )
    for key, setting in (("shares", "data_weights"), ("eval_digest", "eval_data")):
        if data[key] != now[key]:
            raise NotTheSameRunError(f"{setting} is not what the run began with ({earlier['settings'].get(setting)!r})")


def check_same_sequences(earlier: Record, now: Settings) -> None:
    what = {"opening": "tokens at the start of a document", "order": "order of the sequences"}
    for key, had in earlier["data"].get("sequences", {}).items():
        if key == "chat_template" and had != now[key]:
            raise NotTheSameRunError("the tokenizer's chat template is not the one that the run began with")
        if had != now[key]:
            raise NotTheSameRunError(
                f"the run would lose its place in its data, because the {what[key]} changed from {had} to {now[key]}"
            )
