"""Resolves the settings into a model's config, a recipe and training arguments. It reads no data and no weights."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.presets import PRESETS
from mhc_configuration.retrofits import CONFIGS
from modeling_mhc.loading import load_config, load_tokenizer
from modeling_mhc.precision import check_float16

from .arguments import RunArguments, apply_recipe, build_arguments, implied_global_batch
from .data.files import is_pattern
from .data.sources import DataOptions, Source, open_source
from .data.tokenizer import MIN_VOCABULARY, tokenizer_digest
from .recipe import RECIPES, Recipe
from .settings import DATA, MODEL, RECIPE, Settings, among, model_settings
from .stream_dtype import choose_stream_dtype
from .tuning import check_tuning

_PATHS = ("data", "model", "tokenizer")
_LENGTHS = {"max_steps", "num_train_epochs"}


@dataclass
class Plan:
    settings: Settings  # As the user gave them.
    preset: str
    config: Any  # Of any of our model types.
    recipe: Recipe
    args: RunArguments
    source: Source
    tokenizer: Any | None  # None if one is to be trained.
    stream_dtype: torch.dtype

    def fit_to_epochs(self, sequences: int) -> None:
        if "num_train_epochs" in self.settings:
            steps = math.ceil(self.args.num_train_epochs * sequences / self.recipe.global_batch_size)
            self.recipe = self.recipe.overridden(**among(self.settings, {"warmup_steps": float}), max_steps=steps)
            apply_recipe(self.args, self.recipe, self.settings)


def make_plan(
    given: Settings, output_dir: Path, earlier: dict[str, Any] | None = None, has_tokenizer: bool = False
) -> Plan:
    """With `earlier`, the record of a run to resume, what that run resolved takes the place of the preset."""
    given = anchored(given)
    if set(given) >= _LENGTHS:
        raise ValueError("Give max_steps or num_train_epochs, not both.")
    inherited = earlier["settings"] if earlier else {}
    settings = {key: inherited[key] for key in inherited if not (key in _LENGTHS and _LENGTHS & set(given))} | given
    if "num_train_epochs" in settings and settings.get("stream"):
        raise ValueError("A stream's length is unknown, so give max_steps in place of num_train_epochs.")

    start = settings.get("model")
    if earlier:
        preset, base = settings.get("preset", earlier["preset"]), earlier["model"]
    elif start:
        base = _config_of(start)
        preset = settings.get("preset") or _nearest_preset(base["hidden_size"])
    else:
        preset = settings.get("preset", "tiny")
        base = PRESETS.get(preset, {})
    if preset not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}; got {preset!r}.")

    source = open_source(DataOptions(**among(settings, DATA)))
    args = build_arguments(settings, output_dir)
    recipe = Recipe(**earlier["recipe"]) if earlier else RECIPES[preset]
    changes = among(given, RECIPE) | implied_global_batch(given, args)
    overrides = among(settings, MODEL)
    context = overrides.get("max_position_embeddings", base["max_position_embeddings"])
    if not earlier and isinstance(context, int) and context > 1:
        changes.setdefault("sequence_length", min(recipe.sequence_length, context))
    recipe = recipe.overridden(**changes)
    apply_recipe(args, recipe, settings)

    tokenizer = _find_tokenizer(settings, inherited, output_dir if has_tokenizer else None)
    if not earlier:
        fitted = {"max_position_embeddings": max(recipe.sequence_length, base["max_position_embeddings"])}
        if tokenizer is not None and not start:
            fitted["vocab_size"] = max(base["vocab_size"], len(tokenizer))
        overrides = fitted | overrides
    config = build_config(base, overrides)
    plan = Plan(settings, preset, config, recipe, args, source, tokenizer, choose_stream_dtype(settings, args, earlier))
    _check_fit(plan)
    return plan


def anchored(settings: Settings) -> Settings:
    """With local paths made absolute, so that the run can be resumed from any folder."""
    paths = {key: Path(settings[key]).expanduser() for key in _PATHS if settings.get(key)}
    return settings | {
        key: str(path.absolute()) for key, path in paths.items() if path.exists() or is_pattern(settings[key])
    }


def _config_of(name: str) -> dict[str, Any]:
    config = load_config(name)
    if config.model_type not in CONFIGS:
        advice = f"`mhc upgrade {name} --output-dir O` gives it connections"
        raise ValueError(f"--model must be of type {', '.join(CONFIGS)}; {name} is {config.model_type}. {advice}.")
    return dict(config.to_dict()) | {"dtype": "float32"}


def _nearest_preset(hidden_size: int) -> str:
    return min(
        (name for name in PRESETS if name != "deep"),
        key=lambda name: abs(math.log(PRESETS[name]["hidden_size"] / hidden_size)),
    )


def _find_tokenizer(settings: Settings, inherited: Settings, resumed_folder: Path | None) -> Any | None:
    name = settings.get("tokenizer") or settings.get("model")
    if resumed_folder is not None:
        own = load_tokenizer(str(resumed_folder))  # The original may be gone.
        is_new = name and settings.get("tokenizer") != inherited.get("tokenizer")
        if is_new and tokenizer_digest(load_tokenizer(str(name))) != tokenizer_digest(own):
            raise ValueError("Cannot resume: the tokenizer is not the run's.")
        return own
    if name is None:
        return None
    tokenizer = load_tokenizer(name)
    if tokenizer.eos_token_id is None:
        raise ValueError(f"The tokenizer of {name} has no eos_token to end a document with.")
    return tokenizer


def build_config(base: dict[str, Any], overrides: Settings) -> Any:
    fields = base | overrides
    config_class = CONFIGS[fields.pop("model_type", MHCDeepseekV3Config.model_type)]
    for key in overrides.keys() - model_settings(config_class).keys():
        raise ValueError(f"{key} is not a field of {config_class.__name__}.")
    if "rope_theta" in fields and fields.get("rope_parameters"):
        fields["rope_parameters"] = fields["rope_parameters"] | {"rope_theta": fields.pop("rope_theta")}
    return config_class(**fields)


def _check_fit(plan: Plan) -> None:
    config, recipe, args, tokenizer = plan.config, plan.recipe, plan.args, plan.tokenizer
    needed = MIN_VOCABULARY if tokenizer is None else len(tokenizer)
    if config.vocab_size < needed:
        raise ValueError(f"vocab_size is {config.vocab_size:,}, but the tokenizer needs {needed:,}.")
    if recipe.sequence_length > config.max_position_embeddings:
        raise ValueError(
            f"sequence_length ({recipe.sequence_length}) is above max_position_embeddings "
            f"({config.max_position_embeddings})."
        )
    check_tuning(plan.settings, config.hc_kind, args.is_sharded)
    has_experts = hasattr(config, "moe_intermediate_size")
    if has_experts and plan.settings.get("experts_implementation", "grouped_mm") == "grouped_mm":
        multiple = 4 if args.mixed_precision == "no" else 8  # The default experts need rows of 16 bytes.
        for field in ("hidden_size", "moe_intermediate_size"):
            if getattr(config, field) % multiple:
                raise ValueError(f"{field} must be a multiple of {multiple}, unless experts_implementation is eager.")
    check_float16(args.autocast_dtype, config.rms_norm_eps)
