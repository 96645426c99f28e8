"""Finds which multi-token prediction (MTP) blocks a checkpoint has. A stock config names one even if it has none."""

import json
import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file

STORED_COUNT = "num_nextn_predict_layers"  # What `num_mtp_layers` is called in a config.json.
MTP_FORMS = ("streams", "plain")
MTP_COPIES = ("embed_tokens", "shared_head.head")
WHERE = ("revision", "subfolder", "token", "cache_dir", "local_files_only")
WEIGHTS_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def is_mtp_weight(name: str) -> bool:
    return "mtp" in name.split(".")


def foreign_prefixes(layers: int, blocks: int) -> dict[str, str]:
    """Maps the prefixes of DeepSeek-V3's and Xing4.0's MTP blocks, which they store as extra layers, to ours."""
    return {f"model.layers.{layers + depth}.": f"mtp.{depth}." for depth in range(blocks)}


def with_prefix_swapped(key: str, prefixes: dict[str, str]) -> str:
    return next((new + key.removeprefix(old) for old, new in prefixes.items() if key.startswith(old)), key)


def named_blocks(stored: dict[str, Any]) -> int:
    count = stored.get("num_mtp_layers", stored.get(STORED_COUNT))
    return count if type(count) is int else 0


def with_blocks_among(keys: Collection[str], stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the config's fields, updated to describe the MTP blocks that these weights really hold."""
    prefixes = foreign_prefixes(stored.get("num_hidden_layers", 0), named_blocks(stored))
    names = {with_prefix_swapped(key, prefixes) for key in keys}
    count = sum(f"{prefix}enorm.weight" in names for prefix in prefixes.values())
    if count and stored.get("quantization_config"):
        logger: Any = logging.getLogger("mhc_configuration")
        logger.warning_once("The multi-token prediction block of a quantised checkpoint is not loaded.")
        count = 0
    return {key: value for key, value in stored.items() if key != "num_mtp_layers"} | {
        STORED_COUNT: count,
        "mtp_form": ("plain" if "mtp.0.eh_proj.weight" in names else "streams") if count else None,
        "mtp_copies": [part for part in MTP_COPIES if count and f"mtp.0.{part}.weight" in names] or None,
    }


def with_mtp_fields_from_weights(stored: dict[str, Any], name: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Corrects a config's MTP fields from the weights in `name`, a folder or a Hub id. With no weights, they stay."""
    # Inspecting a single-file model on the Hub would download it, so trust the `mtp_form` of our own configs.
    is_known = "mhc_format_version" in stored and not Path(name).is_dir()
    if not named_blocks(stored) or is_known or Path(name).is_file():
        return stored
    for file in WEIGHTS_FILES:
        # A damaged file is reported later, when the weights are loaded.
        with suppress(OSError, ValueError, KeyError, RuntimeError, SafetensorError):
            path = str(cached_file(name, file, **{key: options[key] for key in WHERE if key in options}))
            is_index = file.endswith(".json")
            keys = json.loads(Path(path).read_bytes())["weight_map"] if is_index else load_state_dict(path, "meta")
            return with_blocks_among(keys, stored)
    return stored
