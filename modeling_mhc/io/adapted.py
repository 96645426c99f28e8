"""Puts a stored adapter on its base, and merges the two."""

import re
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn

from .formats.adapter_config import read_adapter_config
from .loading import naming
from .weights import read_header

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# With a resized embedding or head, PEFT also saves these duplicates, and never loads them.
_DUPLICATE_KEYS = (".modules_to_save.weight", ".token_adapter.trainable_tokens_delta")


def with_adapter(model: Any, adapter: str, base: str) -> Any:
    """Returns PEFT's wrapper of `model`. The name of the `base` is for messages."""
    stored, misfit = _stored_shapes(Path(adapter)), f"The adapter {adapter} does not fit {base}"
    with naming(adapter, ADAPTER_CONFIG):
        config = read_adapter_config(adapter)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = head is not None and head.weight is embedding.weight
    if head is not None and not is_tied:  # If the config wrongly says "tied", resizing would drop the head.
        model.config.tie_word_embeddings = False
    _resize_to_fit(model, stored, is_tied, misfit)

    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    try:
        adapted = PeftModel.from_pretrained(model, adapter, config=config)
        # Load the adapter again, since only this call reports missing and unexpected keys.
        report = adapted.load_adapter(adapter, "default")
    except (RuntimeError, ValueError, LookupError) as error:
        raise ValueError(f"{misfit}: {' '.join(str(error).split())[:300]}") from error
    missing = [key for key in report.missing_keys if ".mtp." not in key]  # MTP blocks do not affect the logits.
    unexpected = [key for key in report.unexpected_keys if not key.endswith(_DUPLICATE_KEYS)]
    for keys, fault in ((missing, "it lacks"), (unexpected, "the model has no place for")):
        if keys:
            raise ValueError(f"{misfit}: {fault} {keys[0]}.")
    if is_tied and (model.get_input_embeddings(), model.get_output_embeddings()) != (embedding, head):
        # Untie the head: PEFT merges in place, so an update to the embedding or the head would change both.
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    return adapted


def is_for_multimodal_model(adapter: str) -> bool:
    """Returns whether it was trained on a base that had its vision tower, and so names its weights as that one does."""
    return any(".language_model." in key for key in _stored_shapes(Path(adapter)))


def _stored_shapes(adapter: Path) -> dict[str, Tensor]:
    for name in _WEIGHTS_FILES:
        if (adapter / name).is_file():
            return read_header(adapter / name)
    raise FileNotFoundError(f"{adapter} has no weights: it lacks {_WEIGHTS_FILES[0]}.")


def _resize_to_fit(model: Any, stored: dict[str, Tensor], is_tied: bool, misfit: str) -> None:
    """Resizes the model to the adapter's vocabulary.

    If that was resized, PEFT has stored the whole embedding and head.
    """
    tables = model.get_input_embeddings(), model.get_output_embeddings()
    names = [name for name, module in model.named_modules() if module in tables]
    rows = {
        name: len(weight)
        for name in names
        for key, weight in stored.items()
        if re.fullmatch(rf"base_model\.model\.{name}(\.token_adapter)?(\.base_layer)?\.weight", key)
    }
    if (size := max(rows.values(), default=None)) in (None, len(tables[0].weight)):
        return
    if not is_tied and (lacking := [name for name in names if name not in rows]):
        raise ValueError(f"{misfit}: its vocabulary was resized to {size:,}, but it does not hold {lacking[0]}.")
    model.resize_token_embeddings(size, mean_resizing=False)


def merge_obstacle(adapted: Any) -> str | None:
    """Returns the reason why no weights of the base's shapes compute what this model does, if there is one."""
    config = adapted.active_peft_config
    if config.is_prompt_learning or config.is_adaption_prompt:
        return "it adds a learned prompt, and changes no weight"
    if getattr(config, "alora_invocation_tokens", None):
        return "it acts only after its invocation tokens"
    if getattr(config, "layer_replication", None):
        return "its repeated layers share their weights"
    if getattr(adapted.config, "quantization_config", None):
        return "its base is quantised"
    return None


def merge(adapted: Any, adapter: str) -> Any:
    """Returns the base with the adapter's updates in its weights. A tied head stays so only if both changed alike."""
    refusal = f"The adapter {adapter} cannot be merged into its base"
    if obstacle := merge_obstacle(adapted):
        raise ValueError(f"{refusal}: {obstacle}. `mhc serve` and `mhc eval` run it as it is.")
    was_tied = getattr(adapted.config, "tie_word_embeddings", False)
    try:
        model = adapted.merge_and_unload()
    except RuntimeError as error:  # That includes the NotImplementedError of a method that has no merge.
        raise ValueError(f"{refusal}: {error}") from error
    is_tied = was_tied and torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight)
    model.config.tie_word_embeddings = is_tied
    model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
    model.tie_weights()
    return model
