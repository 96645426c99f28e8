"""`from_pretrained` for a model that may have blocks, in our layout or in DeepSeek-V3's and Xing4.0's."""

import copy
import re
from typing import Any

from transformers import PreTrainedConfig

from mhc_configuration.mtp import WHERE, foreign_prefixes, named_blocks

from ..hf_compat import keep_new_names


def load_with_blocks(load: Any, config_class: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
    config: Any = kwargs.get("config")
    is_given, asked = isinstance(config, config_class), kwargs.get("num_mtp_layers")
    if name is None or (is_given and not (asked or config.num_mtp_layers)):
        return load(name, *args, **{key: kwargs[key] for key in kwargs if key != "num_mtp_layers"})
    where = {key: kwargs[key] for key in WHERE if key in kwargs}
    stored = config_class.get_config_dict(name, **where)[0]
    count = named_blocks(stored) if stored.get("mtp_form") else 0
    if is_given:
        kwargs["config"] = config = copy.deepcopy(config)
        if kwargs.pop("num_mtp_layers", None) is not None:
            config.num_mtp_layers = asked
        # The config came from an Auto class, which has not checked that the weights hold a block.
        elif not count and _names_a_block(name, where):
            config.num_mtp_layers = 0

    renamings: dict[str, str] = {}
    if count and "mhc_format_version" not in stored:
        prefixes = foreign_prefixes(stored["num_hidden_layers"], count)
        renamings = {f"^{re.escape(old)}": new for old, new in prefixes.items()}
        kwargs["key_mapping"] = renamings | (kwargs.get("key_mapping") or {})
    places = kwargs.get("device_map")
    if count and isinstance(places, dict) and "lm_head" in places and not any(key.startswith("mtp") for key in places):
        kwargs["device_map"] = places | {"mtp": places["lm_head"]}
    loaded = load(name, *args, **kwargs)
    keep_new_names(loaded[0] if isinstance(loaded, tuple) else loaded, set(renamings.values()))
    return loaded


def _names_a_block(name: Any, where: dict[str, Any]) -> bool:
    """Returns whether the stored config names an MTP block. If not, the caller has asked for a new one."""
    stored = PreTrainedConfig.get_config_dict(name, **where)[0]
    return bool(stored.get("mtp_form") or stored.get("num_mtp_layers"))
