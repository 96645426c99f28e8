"""Resolves the settings into a model's config, a recipe and training arguments. It reads no data and no weights."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import NotRequired, TypedDict

import torch
from transformers import PreTrainedTokenizerBase
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.checks import BALANCING_FIELDS
from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.hc_options import options_after
from mhc_configuration.kinds import OwnKind, kind_of
from mhc_configuration.mtp import STORED_COUNT
from mhc_configuration.presets import PRESETS
from mhc_configuration.upgraded import CONFIGS, expert_width_field
from modeling_mhc.io.adapters import fields_that_differ
from modeling_mhc.io.loading import load_tokenizer, pinned, repo_and_revision
from modeling_mhc.layers.trial import states_between_layers
from modeling_mhc.precision import check_float16
from modeling_mhc.upgrade.fused.families import is_released

from ..data.files import is_pattern
from ..data.sampling.mixture import mixed_sources
from ..data.sources import DataOptions, Source, TokenShards, open_eval_source, open_source
from ..data.tokenizer import MIN_VOCABULARY, load_training_tokenizer, tokenizer_digest
from ..parallel.layout import Layout
from ..recipe import FINE_TUNING, RECIPES, Recipe, fine_tuning_recipe
from ..routing import check_router_can_learn, check_switch_loss_has_gradient
from .architectures import starting_fields
from .arguments import MUON, RunArguments
from .idle_settings import IdleSettingError, idle_settings
from .released import check_released_settings, released_config, text_fields
from .settings import DATA, RECIPE, RUN, RunOptions, Settings, among, model_overrides, model_settings
from .trainer_arguments import apply_recipe, batch_multiple, build_arguments, build_layout, implied_global_batch

_PATHS = ("data", "eval_data", "model", "model_config", "tokenizer")
_STREAM_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_LENGTHS = {"max_steps", "num_train_epochs"}
_LARGE_VOCABULARY = 4096  # With a smaller vocabulary, computing the logits in chunks is not worthwhile.


class Record(TypedDict):
    """`run.json`: a plan as it is stored."""

    format_version: int
    settings: Settings
    preset: str
    recipe: Settings
    model: Settings
    training_arguments: Settings
    processes: int
    device: str  # The device's name is stored because a study compares times only on the same hardware.
    sharded: bool
    versions: dict[str, str]
    hc_stream_dtype: str
    model_commit: str | None  # The commit of a --model that is on the Hub.
    notice: NotRequired[str]  # A format migration may leave this warning for the user. It is never stored.
    data: NotRequired[Settings]
    outcome: NotRequired[Settings]
    model_stamp: NotRequired[str]  # The finished model's fingerprint.


@dataclass
class Plan:
    settings: Settings  # These are the settings as the user gave them, to be stored in run.json.
    options: RunOptions
    preset: str
    config: ModelConfig
    recipe: Recipe
    args: RunArguments
    layout: Layout
    sources: list[Source]  # A mixture has several sources.
    shares: list[Fraction] | None  # Each source's fraction of the sequences. None weights the sources by size.
    eval_source: Source | None
    tokenizer: PreTrainedTokenizerBase | None  # This is None if the run will train its own tokenizer.
    stream_dtype: torch.dtype
    mean_length: float | None = None  # The mean sequence length, which is set only for conversations.

    def is_given(self, setting: str) -> bool:
        return setting in self.settings

    @property
    def is_released(self) -> bool:
        """Whether the model is one of Transformers' own with a residual design, and none of ours."""
        return is_released(self.config.model_type)

    @property
    def text_config(self) -> ModelConfig:
        """The config itself, unless the model is multimodal."""
        return self.config.get_text_config()

    @property
    def loss_options(self) -> Settings:
        """The keywords for the model's call.

        Trainer needs the logits to smooth labels, and fp16 to scale their gradient.
        """
        if self.is_released:
            return {}
        needs_logits = self.args.label_smoothing_factor or self.args.mixed_precision == "fp16"
        needs_logits = needs_logits or bool(getattr(self.config, "final_logit_softcapping", None))
        return {"skip_logits": True} if self.config.vocab_size >= _LARGE_VOCABULARY and not needs_logits else {}

    @property
    def trains_mtp(self) -> bool:
        return bool(not self.is_released and getattr(self.config, "num_mtp_layers", 0) and self.config.mtp_loss_weight)

    def fit_to_epochs(self, sequences: int) -> None:
        if self.is_given("num_train_epochs"):
            steps = math.ceil(self.args.num_train_epochs * sequences / self.recipe.global_batch_size)
            self.recipe = self.recipe.overridden(**among(self.settings, {"warmup_steps": float}), max_steps=steps)
            apply_recipe(self.args, self.recipe, self.settings, self.layout)


def make_plan(
    given: Settings,
    output_dir: Path,
    earlier: Record | None = None,
    has_tokenizer: bool = False,
    processes: int | None = None,
    preset_recipe: Recipe | None = None,
    model_fields: Settings | None = None,
) -> Plan:
    """Resolves the settings into a plan. With `earlier`, the record of a run to resume, that replaces the preset.

    `processes` stands in for the number that were launched, and `preset_recipe` for the preset's row of `RECIPES`.
    `model_fields` stands in for the config of the --model, so that a run can be planned before its model is upgraded.
    """
    given = anchored(given)
    if set(given) >= _LENGTHS:
        raise ValueError("Give max_steps or num_train_epochs, not both.")
    inherited = earlier["settings"] if earlier else {}
    settings = {key: inherited[key] for key in inherited if not (key in _LENGTHS and _LENGTHS & set(given))} | given
    if "num_train_epochs" in settings and settings.get("stream"):
        raise ValueError("A stream's length is unknown, so give max_steps in place of num_train_epochs.")

    options = RunOptions(**among(settings, RUN))
    if start := options.model:
        commit = earlier["model_commit"] if earlier else repo_and_revision(pinned(start))[1]
        options = replace(options, model=f"{repo_and_revision(start)[0]}@{commit}" if commit else start)
    preset = _preset_of(options, earlier)
    overrides = model_overrides(settings)
    base = earlier["model"] if earlier else model_fields or starting_fields(options, preset, overrides)
    if released := is_released(model_type := base.get("model_type", "")):
        check_released_settings(settings, model_type)
    if preset == FINE_TUNING and not (earlier or settings.get("stream") or _LENGTHS & set(settings)):
        settings["num_train_epochs"] = 1.0

    reading = DataOptions(**among(settings, DATA))
    sources, shares = mixed_sources(open_source(reading, output_dir), options.data_weights)
    eval_source = None if options.eval_data is None else open_eval_source(options.eval_data, reading, output_dir)
    args = build_arguments(settings, output_dir)
    if released and "ddp_find_unused_parameters" not in settings:  # A sparse attention's indexer gets no gradient.
        args.ddp_find_unused_parameters = True
    layout = build_layout(options, args, processes or args.world_size)
    for key, reason in idle_settings(settings, args, base):
        # Refuse only new settings, because a resumed run cannot unset an old one, such as `fsdp_config` after `--fsdp
        # false`.
        if key in given:
            raise IdleSettingError(key, reason)
    if earlier:
        recipe = Recipe(**earlier["recipe"])
    else:
        recipe = preset_recipe or _recipe_of(preset, base, settings, layout)
        if args.optimizer_groups_itself:
            recipe = replace(recipe, embedding_lr_scale=1.0, hc_lr_scale=1.0)
    changes = among(given, RECIPE) | implied_global_batch(given, layout)
    context = overrides.get("max_position_embeddings", text_fields(base)["max_position_embeddings"])
    if not earlier and isinstance(context, int) and context > 1:
        changes.setdefault("sequence_length", min(recipe.sequence_length, context))
    recipe = recipe.overridden(**changes)
    apply_recipe(args, recipe, settings, layout)

    shards = next((each.name for each in (*sources, eval_source) if isinstance(each, TokenShards)), None)
    tokenizer = _find_tokenizer(options, shards, inherited.get("tokenizer"), output_dir if has_tokenizer else None)
    if not (earlier or released):
        fitted = {"max_position_embeddings": max(recipe.sequence_length, base["max_position_embeddings"])}
        if tokenizer is not None and not start:
            fitted["vocab_size"] = max(base["vocab_size"], len(tokenizer))
        overrides = fitted | overrides
    config = build_config(base, overrides)
    config.update({key: getattr(recipe, key) for key in BALANCING_FIELDS if hasattr(config, key)})
    stream_dtype = _stream_dtype(options.hc_stream_dtype or (earlier["hc_stream_dtype"] if earlier else None), args)
    plan = Plan(
        settings, options, preset, config, recipe, args, layout, sources, shares, eval_source, tokenizer, stream_dtype
    )
    _check_fit(plan)
    if released:
        return plan
    _check_own_model(plan)
    options.check_mtp(
        plan.trains_mtp, is_new=bool(start) and getattr(config, "num_mtp_layers", 0) > base.get(STORED_COUNT, 0)
    )
    if not earlier and (not start or {"num_experts_per_tok", "norm_topk_prob"} & set(settings)):
        check_router_can_learn(config)
    check_switch_loss_has_gradient(config, settings.get("activation_checkpointing_kwargs"))
    if options.lora and not earlier:
        _check_base_is_unchanged(plan, build_config(base, {}).to_dict())
    return plan


def idle_in_new_run(settings: Settings, output_dir: Path, model_fields: Settings | None = None) -> dict[str, str]:
    """Finds the settings that `make_plan` would refuse for having no effect, each with the reason."""
    options = RunOptions(**among(settings, RUN))
    base = model_fields or starting_fields(options, _preset_of(options, earlier=None), model_overrides(settings))
    return dict(idle_settings(settings, build_arguments(settings, output_dir), base))


def anchored(settings: Settings) -> Settings:
    """Makes local paths absolute, so that the run can be resumed from any folder."""

    def anchor(name: str | list[str]) -> str | list[str]:
        if isinstance(name, list):
            return [str(anchor(each)) for each in name]
        path = Path(name).expanduser()
        return str(path.absolute()) if name and (path.exists() or is_pattern(name)) else name

    return settings | {key: anchor(settings[key]) for key in _PATHS if settings.get(key)}


def _preset_of(options: RunOptions, earlier: Record | None) -> str:
    if options.preset not in (None, *PRESETS):
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}; got {options.preset!r}.")
    return options.preset or (earlier["preset"] if earlier else FINE_TUNING if options.model else "tiny")


def trains_all(settings: Settings) -> bool:
    return not (settings.get("lora") or settings.get("connections_only") or settings.get("mtp_only"))


def _recipe_of(preset: str, base: Settings, settings: Settings, layout: Layout) -> Recipe:
    if preset != FINE_TUNING:
        return RECIPES[preset]
    recipe = fine_tuning_recipe(
        text_fields(base)["hidden_size"], trains_all(settings), batch_multiple(settings, layout)
    )
    return replace(recipe, **{key: base[key] for key in BALANCING_FIELDS if key in base})


def _find_tokenizer(
    options: RunOptions, shards: str | None, earlier_name: str | None, resumed_folder: Path | None
) -> PreTrainedTokenizerBase | None:
    name = options.tokenizer or options.model
    if resumed_folder is not None:
        own = load_tokenizer(str(resumed_folder))  # The original tokenizer may no longer exist.
        is_new = name and options.tokenizer != earlier_name
        if is_new and tokenizer_digest(load_tokenizer(str(name))) != tokenizer_digest(own):
            raise ValueError(
                "Cannot resume: the tokenizer differs from the one that the run began with. Omit --tokenizer."
            )
        return own
    name = name or shards
    return load_training_tokenizer(name) if name else None


def build_config(base: Settings, overrides: Settings) -> ModelConfig:
    if is_released(base.get("model_type", "")):
        return released_config(base, overrides)
    fields = base | overrides
    fields["hc_options"] = options_after(base, overrides)
    config_class = CONFIGS[fields.pop("model_type", MHCDeepseekV3Config.model_type)]
    for key in overrides.keys() - model_settings(config_class).keys():
        raise ValueError(f"{key} is not a field of {config_class.__name__}.")
    if "num_mtp_layers" in overrides:
        fields.pop(STORED_COUNT, None)
    if overrides.get("rope_parameters") and "rope_theta" in (before := base.get("rope_parameters") or {}):
        # Keep rope_theta, or adding RoPE scaling to a trained model would reset it to the family's default.
        fields["rope_parameters"] = {"rope_theta": before["rope_theta"]} | overrides["rope_parameters"]
    if "rope_theta" in fields and fields.get("rope_parameters"):
        fields["rope_parameters"] = fields["rope_parameters"] | {"rope_theta": fields.pop("rope_theta")}
    return config_class(**fields)


def _stream_dtype(name: str | None, args: RunArguments) -> torch.dtype:
    # The default is never float16, because a trained model's largest activations can overflow it.
    name = name or ("bfloat16" if args.mixed_precision == "bf16" else "float32")
    if name not in _STREAM_DTYPES:
        raise ValueError(f"hc_stream_dtype must be one of {', '.join(_STREAM_DTYPES)}; got {name!r}.")
    if name == "float16" and args.mixed_precision != "fp16":
        raise ValueError("hc_stream_dtype float16 needs --fp16, because the gradients underflow without loss scaling.")
    return _STREAM_DTYPES[name]


def _check_base_is_unchanged(plan: Plan, base: Settings) -> None:
    """Refuses a change to the config, since PEFT and vLLM load an adapter with its base's."""
    trained = plan.config.to_dict()
    if trained.get(STORED_COUNT) != base.get(STORED_COUNT):
        raise ValueError("--lora cannot remove the base's multi-token prediction block. --mtp-loss-weight 0 skips it.")
    for key in fields_that_differ(trained, base):
        is_implied = key == "max_position_embeddings" and not plan.is_given(key)
        raise ValueError(
            f"An adapter is loaded with its base's config, so --lora cannot change {key} from {base.get(key)!r} to "
            f"{trained[key]!r}{', as sequence_length would' * is_implied}. Set it in the config.json of a copy of "
            "the base, and pass that copy as --model."
        )


def _check_masking(plan: Plan) -> None:
    """Refuses the two cases in which Transformers would not look for the documents in a sequence."""
    args = plan.args
    if args.use_cache:
        raise ValueError("--document-masking needs use_cache to be false.")
    at_once = max(args.per_device_train_batch_size, args.per_device_eval_batch_size)
    if "flash" in plan.settings.get("attn_implementation", "") and at_once > 1:
        raise ValueError("--document-masking with flash attention needs per-device batches of 1, or another attention.")


def _check_fit(plan: Plan) -> None:
    config, recipe, args, tokenizer = plan.text_config, plan.recipe, plan.args, plan.tokenizer
    needed = MIN_VOCABULARY if tokenizer is None else len(tokenizer)
    if config.vocab_size < needed:
        raise ValueError(f"vocab_size is {config.vocab_size:,}, but the tokenizer needs {needed:,}.")
    if recipe.sequence_length > config.max_position_embeddings:
        raise ValueError(
            f"sequence_length ({recipe.sequence_length}) is above max_position_embeddings "
            f"({config.max_position_embeddings})."
        )
    if (length := plan.options.eval_sequence_length) is not None and not 2 <= length <= recipe.sequence_length:
        raise ValueError(
            f"eval_sequence_length must be from 2 to sequence_length ({recipe.sequence_length}); got {length}."
        )
    has_connections = plan.is_released or config.hc_kind != "residual"
    plan.options.check_tuning(bool(plan.options.model), has_connections, args.optim == MUON)
    plan.layout.check_model(plan.config)


def _check_own_model(plan: Plan) -> None:
    config, args = plan.config, plan.args
    # Try a user-defined kind now, so that wrong shapes are reported before any run begins.
    if isinstance(kind_of(config), OwnKind):
        states_between_layers(config)
    if plan.options.document_masking:
        _check_masking(plan)
    by_layer_type = [each for each in config.rope_parameters.values() if isinstance(each, dict)]
    for rope in (each.get("rope_type", "default") for each in by_layer_type or [config.rope_parameters]):
        if rope not in ("default", *ROPE_INIT_FUNCTIONS):
            raise ValueError(f"rope_type must be default or one of {', '.join(ROPE_INIT_FUNCTIONS)}; got {rope!r}.")
    if plan.trains_mtp and args.label_smoothing_factor:
        raise ValueError(
            "With label_smoothing_factor, Trainer would leave out the loss of multi-token prediction. "
            "Unset it, or pass --mtp-loss-weight 0."
        )
    if (width := expert_width_field(config)) and plan.settings.get(
        "experts_implementation", "grouped_mm"
    ) == "grouped_mm":
        multiple = 4 if args.mixed_precision == "no" else 8  # grouped_mm needs rows that are a multiple of 16 bytes.
        for field in ("hidden_size", width):
            if getattr(config, field) % multiple:
                raise ValueError(f"{field} must be a multiple of {multiple}, unless experts_implementation is eager.")
    check_float16(args.autocast_dtype, config.rms_norm_eps)
