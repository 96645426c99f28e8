"""The config fields that a new run starts from: a preset's, a family's at a preset's size, or a given config's."""

import dataclasses
from pathlib import Path

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.presets import PRESETS
from mhc_configuration.upgraded import CONFIGS
from modeling_mhc.io.loading import is_local, load_config, load_generation_config
from modeling_mhc.io.sizes import language_model_class
from modeling_mhc.io.weights import find_shards
from modeling_mhc.upgrade.fused.families import MODEL_TYPES, is_released
from modeling_mhc.upgrade.on_disk import read_config, with_connections

from .settings import RunOptions, Settings

_UPGRADED_TYPES = CONFIGS.keys() - {MHCDeepseekV3Config.model_type}
_SHARED_SIZES = (
    *("vocab_size", "max_position_embeddings", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "initializer_range", "moe_intermediate_size", "num_experts_per_tok"),
)


def starting_fields(options: RunOptions, preset: str, overrides: Settings) -> Settings:
    given = [key for key in ("model", "model_config", "model_type") if getattr(options, key)]
    if len(given) > 1:
        raise ValueError(f"Give {given[0]} or {given[1]}, not both: each decides the architecture.")
    if options.model:
        fields = _fields_from_model(options.model)
        return _with_own_balance_loss(fields) if options.preset else fields
    if options.model_config:
        # A padding token's embedding would be zero, and the run's tokenizer may use that id for text.
        return _with_own_balance_loss(_fields_from_config(options.model_config)) | {
            "dtype": "float32",
            "pad_token_id": None,
        }
    model_type = "mhc_" + (options.model_type or "deepseek_v3").lower().removeprefix("mhc_")
    if model_type not in CONFIGS:
        known = ", ".join(each.removeprefix("mhc_") for each in CONFIGS)
        raise ValueError(f"model_type must be one of {known}; got {options.model_type!r}.")
    sizes = PRESETS[preset]
    return sizes if model_type == MHCDeepseekV3Config.model_type else _fields_for_family(model_type, sizes | overrides)


def _with_own_balance_loss(fields: Settings) -> Settings:
    """Turns on the family's own balance loss, which pretraining needs and a saved config has off."""
    has_one = "router_aux_loss_coef" in fields and fields["model_type"] in _UPGRADED_TYPES
    return fields | {"output_router_logits": True} if has_one else fields


def _fields_from_model(name: str) -> Settings:
    if Path(name).is_file() or (Path(name, "config.json").is_file() and not _has_weights(Path(name))):
        raise ValueError(
            f"--model needs a folder with weights, and {name} has no model.safetensors. "
            "To train from random weights, pass it as --model-config."
        )
    config = load_config(name)
    if is_released(config.model_type):
        _check_released(name, config)
    elif config.model_type not in CONFIGS:
        advice = f"`mhc upgrade {name} --output-dir O` adds hyper-connections to it"
        known = ", ".join([*CONFIGS, *MODEL_TYPES])
        raise ValueError(f"--model must be of type {known}; {name} is {config.model_type}. {advice}.")
    if is_local(name):  # Report a damaged weight file now, because tokenising the data can take hours.
        find_shards(Path(name))
    _check_generation_config(name)
    return trained_model_fields(config)


def trained_model_fields(config: ModelConfig) -> Settings:
    return dict(config.to_dict()) | {"dtype": "float32"}


def _check_released(name: str, config: ModelConfig) -> None:
    if language_model_class(config) is None:
        raise ValueError(f"{name} is a {config.model_type}, which has no language-model head to train.")
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is quantised, and cannot be trained. Use an unquantised copy.")


def _check_generation_config(name: str) -> None:
    """Refuses settings that contradict each other.

    Transformers loads them, but the first checkpoint could not save them.
    """
    generation = load_generation_config(name)
    try:
        generation.validate(strict=True)
    except ValueError as error:
        faults = " ".join(line for line in str(error).splitlines() if line.startswith("- "))
        raise ValueError(f"Transformers cannot save the generation_config.json of {name}. Edit it: {faults}") from None


def _has_weights(folder: Path) -> bool:
    return any(path.suffix in (".safetensors", ".bin") for path in folder.iterdir())


def _fields_from_config(name: str) -> Settings:
    stored = {key: value for key, value in read_config(name).items() if key != "quantization_config"}
    fields = dict(with_connections(name, stored, {}).to_dict())
    return {key: value for key, value in fields.items() if key not in ("mhc_upgraded_from", "architectures")}


def _fields_for_family(model_type: str, sizes: Settings) -> Settings:
    heads = sizes["num_attention_heads"]
    head_size, experts = sizes["hidden_size"] // max(1, heads), sizes["n_routed_experts"]
    fields = {key: sizes[key] for key in _SHARED_SIZES} | {
        **dict.fromkeys(["num_experts", "num_local_experts"], experts),
        **dict.fromkeys(["head_dim", "query_pre_attn_scalar"], sizes.get("head_dim") or head_size),
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
        "num_key_value_heads": heads,
    }
    own = {field.name for field in dataclasses.fields(CONFIGS[model_type])}
    if "num_experts_per_tok" in own:
        fields["output_router_logits"] = True  # This turns on the family's own balance loss.
        if "moe_intermediate_size" not in own:
            fields["intermediate_size"] = sizes["moe_intermediate_size"]
    return {"model_type": model_type} | {key: value for key, value in fields.items() if key in own}
