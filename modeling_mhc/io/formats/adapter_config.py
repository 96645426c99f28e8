"""Opens an adapter's config, with what it lacks if an earlier release saved it.

- In format 1, a target such as `up_proj` meant linear layers alone. PEFT now takes it to mean the stacked experts too.
- Up to format 3, `mhc train --lora` could change the base's config. Only its `run.json` says so.
"""

import math
import re
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig, load_peft_weights
from peft.tuners.tuners_utils import check_target_module_exists

from mhc_configuration.mtp import STORED_COUNT

from ..storage import is_versioned
from . import RUN

_LORA_WEIGHT = re.compile(r"base_model\.model\.(.+)\.lora_\w+(\.weight)?")
_STORED_AS = {"rope_theta": "rope_parameters", "num_mtp_layers": STORED_COUNT}
_SINGLE_EXPERT = re.compile(r"\.experts\.\d+\.")


def read_adapter_config(adapter: str) -> Any:
    """Returns PEFT's config of an adapter, with each targeted module named in full, as its weights name it."""
    config = PeftConfig.from_pretrained(adapter)
    if not isinstance(config, LoraConfig) or not config.target_modules:
        return config
    modules = {found[1] for key in load_peft_weights(adapter, "cpu") if (found := _LORA_WEIGHT.fullmatch(key))}
    # PEFT converts per-expert targets to the stacked layout itself.
    if not any(_SINGLE_EXPERT.search(module) for module in modules):
        targeted: Any = {module for module in modules if check_target_module_exists(config, module)}
        config.target_modules = targeted or config.target_modules
    return config


def fields_set_by_run(adapter: Path, base: dict[str, Any]) -> dict[str, Any]:
    """Returns the config fields that the settings of an adapter's run decided. `base` has those of its base."""
    path = (adapter.resolve().parent if adapter.resolve().name.startswith("checkpoint-") else adapter) / "run.json"
    if not is_versioned(path) or not (run := RUN.read(path))["settings"].get("lora"):
        return {}
    named = {_STORED_AS.get(key, key) for key in run["settings"]}
    if run["recipe"]["sequence_length"] > base.get("max_position_embeddings", math.inf):
        named.add("max_position_embeddings")
    return {key: value for key, value in run["model"].items() if key in named}
