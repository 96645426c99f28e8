"""Finds config fields that were edited after a model was built, and that the model has not followed.

Modules copy most fields when they are built. Such an edit changes nothing now, but it would change the model that is
loaded from a save. To tell those fields from the others, the model is built without weights from both configs.
"""

import copy
import dataclasses
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

# These fields do not affect the logits, and Trainer and tokenizers routinely set them.
_FREE_FIELDS = {
    *(field.name for field in dataclasses.fields(PreTrainedConfig)),
    *("use_cache", "output_router_logits", "bos_token_id", "eos_token_id", "pad_token_id"),
    *("auto_map", "mhc_format_version", "mhc_connection"),
}
_PLAIN_TYPES = (bool, int, float, str, tuple, type(None))


def check_config_edits(model: Any, as_built: Any) -> None:
    """Raises a `ValueError` if a model loaded with `model.config` would differ. `as_built` is its first config."""
    edits = {
        key: value
        for key, value in vars(model.config).items()
        if key not in _FREE_FIELDS and not key.startswith("_") and value != vars(as_built).get(key)
    }
    if not edits:
        return
    actual, before = _settings_of(model), _settings_with(type(model), as_built, {})
    for name, wanted in _settings_with(type(model), as_built, edits).items():
        if wanted != before.get(name) and wanted != actual.get(name):
            changes = ", ".join(f"{key} (it was {vars(as_built).get(key)!r})" for key in edits)
            raise ValueError(
                f"The config was edited after the model was built: {changes}. {name} does not reflect the edit, so "
                "the saved model would differ from this one. Undo the edit and save. To change such a field, pass it "
                "to from_pretrained."
            )


def _settings_with(model_class: Any, as_built: Any, edits: dict[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(as_built)
    vars(config).update(copy.deepcopy(edits))
    # FSDP2 and others give a model a subclass that cannot be constructed.
    own_class = next(each for each in model_class.__mro__ if each.__name__.startswith("MHC"))
    with torch.device("meta"):
        model = own_class(config)
    with torch.device("cpu"):
        model.base_model.rotary_emb = type(model.base_model.rotary_emb)(config)
    return _settings_of(model)


def _settings_of(model: nn.Module) -> dict[str, Any]:
    """Returns each module's class, plain attributes and weights' shapes, and the rotary frequencies, by name."""
    settings: dict[str, Any] = {}
    for path, module in model.named_modules():
        settings[path] = type(module).__name__
        own = {name: value for name, value in vars(module).items() if isinstance(value, _PLAIN_TYPES)}
        own |= {name: weight.shape for name, weight in module.named_parameters(recurse=False)}
        if path.endswith("rotary_emb"):  # The cached context length has no effect by itself, so ignore it.
            own = {name: value for name, value in own.items() if "max_seq_len" not in name}
            own |= {name: buffer.tolist() for name, buffer in module.named_buffers() if not buffer.is_meta}
        settings |= {f"{path}.{name}".lstrip("."): value for name, value in own.items()}
    return settings
