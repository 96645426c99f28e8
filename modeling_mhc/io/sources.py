"""A model that a command names, with its adapter if it has one."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.utils.peft_utils import find_adapter_config_file

from .adapted import ADAPTER_CONFIG, is_for_multimodal_model, merge, with_adapter
from .adapters import fields_that_differ, find_base, is_base_of
from .devices import Placement
from .formats.adapter_config import fields_set_by_run
from .lazy_weights import Weights, weights_in_memory
from .loading import (
    GENERATION_CONFIG,
    end_tokens,
    fetch,
    has_tokenizer,
    is_local,
    load_config,
    load_generation_config,
    load_model,
    load_tokenizer,
    naming,
    pinned,
    repo_and_revision,
)
from .storage import fingerprint
from .weights import has_weights

_FILES = ("config.json", GENERATION_CONFIG, ADAPTER_CONFIG, "tokenizer*", "*.safetensors", "*model*.bin")
_ADAPTER_FILES = (
    *("adapter_*", GENERATION_CONFIG, "run.json", "tokenizer*", "vocab*", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "*chat_template*"),
)


@dataclass(frozen=True)
class ModelSource:
    base: str  # A folder, or a Hub id with its commit.
    adapter: str | None  # A folder.

    @classmethod
    def find(cls, name: str, adapter: str | None) -> "ModelSource":
        """Finds a model without loading its weights. `name` may itself be an adapter, in a folder or on the Hub."""
        if _is_adapter(name):
            folder = _fetch_adapter(name)
            with naming(folder, ADAPTER_CONFIG):
                stored = json.loads(Path(folder, ADAPTER_CONFIG).read_bytes())
                base = stored.get("base_model_name_or_path")
            if adapter or not base:
                raise ValueError(f"{name} is an adapter. Pass its base as MODEL, and the adapter as --peft.")
            if stored.get("revision") and not is_local(base):
                base += f"@{stored['revision']}"
            name, adapter = pinned(find_base(Path(folder), base)), folder
        else:
            name = pinned(name)
            if adapter:
                adapter = _adapter_for(name, adapter)
        load_config(name)
        return cls(name, adapter)

    def fingerprint(self) -> str:
        """Returns a hash that changes when the model does."""
        folders = [Path(name) for name in (self.base, self.adapter) if name and is_local(name)]
        files = [path for folder in folders for pattern in _FILES for path in folder.glob(pattern)]
        hub_ids = [name for name in (self.base, self.adapter) if name and not is_local(name)]
        changes = self._config_changes()
        return fingerprint(files, hub_ids, *[changes] if changes else [])

    def _config_changes(self) -> dict[str, Any]:
        """Returns the fields that the adapter was trained with, where they are not its base's."""
        if not self.adapter:
            return {}
        base = json.loads(load_config(self.base).to_json_string(use_diff=False))
        trained = fields_set_by_run(Path(self.adapter), base)
        return {key: trained[key] for key in fields_that_differ(trained, base)}

    def load_config(self) -> Any:
        config = load_config(self.base)
        config.update(self._config_changes())
        return config

    def load_generation_config(self) -> GenerationConfig:
        """Returns the adapter's own, or else the base's with the end token of the adapter's tokenizer."""
        if self.adapter and Path(self.adapter, GENERATION_CONFIG).is_file():
            return load_generation_config(self.adapter)
        generation = load_generation_config(self.base)
        if self.adapter and has_tokenizer(self.adapter):
            ends = end_tokens(generation, self.load_config(), self.load_tokenizer())
            generation.eos_token_id = ends[0] if len(ends) == 1 else ends or None
        return generation

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        return load_tokenizer(self.adapter if self.adapter and has_tokenizer(self.adapter) else self.base)

    def tokenizer_for_prompts(self) -> PreTrainedTokenizerBase:
        tokenizer = self.load_tokenizer()
        # The tokenizer would append EOS to every prompt.
        if (ids := tokenizer("a").input_ids)[-1:] == [tokenizer.eos_token_id]:
            tokenizer.add_bos_token, tokenizer.add_eos_token = ids[0] == tokenizer.bos_token_id, False
        return tokenizer

    def load(self, placement: Placement, dtype: str, needs_head: bool = True) -> tuple[Any, PreTrainedTokenizerBase]:
        """Loads the model and its tokenizer.

        Each weight goes from its file to its device, with no copy of the whole.
        """
        options: dict[str, Any] = {"config": self.load_config()} if self._config_changes() else {}
        if placement == "auto" or placement.type != "cpu":
            options["device_map"] = placement
        options["keeps_towers"] = bool(self.adapter and is_for_multimodal_model(self.adapter))
        tokenizer = self.tokenizer_for_prompts()
        model = load_model(self.base, needs_head, maps_files=False, dtype=dtype, **options)
        if needs_head:
            saved = self.load_generation_config() if self.adapter else model.generation_config
            model.generation_config = _plain_generation(saved, tokenizer)
        text_config = model.config.get_text_config()
        # Training may leave this on, and it fails on a padded batch.
        if getattr(text_config, "output_router_logits", False):
            text_config.output_router_logits = False
        if self.adapter:
            model = with_adapter(model, self.adapter, self.base)
        return model.eval(), tokenizer

    def merged_weights(self, dtype: str | None) -> Weights:
        """Returns the base's weights with the adapter's updates, precise enough to be saved in `dtype`."""
        assert self.adapter
        # Merging in bfloat16 would round the updates more coarsely than float32 or float16 can store them.
        adapted, _ = self.load(torch.device("cpu"), "float32" if dtype in ("float32", "float16") else "auto")
        model = merge(adapted, self.adapter)
        model.config.architectures = [type(model).__name__]
        return weights_in_memory(model)


def _is_adapter(name: str) -> bool:
    """Returns whether a folder is an adapter. Some trainers save the base's config beside one."""
    if is_local(name):
        return Path(name, ADAPTER_CONFIG).is_file() and not has_weights(Path(name))
    repo, revision = repo_and_revision(name)
    with naming(name):
        return find_adapter_config_file(repo, revision=revision) is not None


def _fetch_adapter(name: str) -> str:
    """Downloads an adapter if need be, and returns its folder."""
    return name if is_local(name) else str(fetch(pinned(name, ADAPTER_CONFIG), *_ADAPTER_FILES))


def _adapter_for(base: str, adapter: str) -> str:
    if not Path(folder := _fetch_adapter(adapter), ADAPTER_CONFIG).is_file():
        raise FileNotFoundError(f"{adapter} is not an adapter's folder: it has no {ADAPTER_CONFIG}.")
    if not is_base_of(Path(folder), base):
        raise ValueError(f"The adapter {adapter} was trained on other weights than {base}'s. Pass it alone, as MODEL.")
    return folder


def _plain_generation(saved: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
    """Keeps only the special tokens.

    A saved penalty or length would overrule a task's protocol and a command's flags.
    """
    # Include the tokenizer's EOS, or an answer would run past it until the rest of its batch is done.
    return GenerationConfig(
        bos_token_id=saved.bos_token_id,
        eos_token_id=end_tokens(saved, tokenizer) or None,
        pad_token_id=saved.pad_token_id,
    )
