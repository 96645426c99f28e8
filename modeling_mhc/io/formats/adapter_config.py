"""Opens an adapter's config. PEFT reads the targets of a format 1 adapter otherwise than it did when that was saved.

A target such as `up_proj` then meant linear layers alone. PEFT now takes it to mean the stacked experts too.
"""

import re
from typing import Any

from peft import LoraConfig, PeftConfig, load_peft_weights
from peft.tuners.tuners_utils import check_target_module_exists

_LORA_WEIGHT = re.compile(r"base_model\.model\.(.+)\.lora_\w+(\.weight)?")
_OF_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


def read_adapter_config(adapter: str) -> Any:
    """Returns PEFT's config of an adapter, with each targeted module named in full, as its weights name it."""
    config = PeftConfig.from_pretrained(adapter)
    if not isinstance(config, LoraConfig) or not config.target_modules:
        return config
    modules = {found[1] for key in load_peft_weights(adapter, "cpu") if (found := _LORA_WEIGHT.fullmatch(key))}
    if not any(_OF_ONE_EXPERT.search(module) for module in modules):  # PEFT stacks those itself.
        targeted: Any = {module for module in modules if check_target_module_exists(config, module)}
        config.target_modules = targeted or config.target_modules
    return config
