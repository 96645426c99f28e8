"""A model that a command names, with its adapter if it has one."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from .fingerprints import fingerprint
from .loading import is_local, load_config, load_model, load_tokenizer

_ADAPTER_CONFIG = "adapter_config.json"
_FILES = ("config.json", "generation_config.json", _ADAPTER_CONFIG, "tokenizer*", "*.safetensors", "*model*.bin")


@dataclass(frozen=True)
class ModelSource:
    base: str
    adapter: str | None

    @classmethod
    def find(cls, name: str, adapter: str | None) -> "ModelSource":
        """`name` may itself be an adapter's folder. It reads no weights."""
        folder = Path(name)
        if (folder / _ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
            base = json.loads((folder / _ADAPTER_CONFIG).read_text(encoding="utf-8")).get("base_model_name_or_path")
            if adapter or not base:
                raise ValueError(f"{name} is an adapter. Pass its base as MODEL, and the adapter as --peft.")
            name, adapter = base, name
        if adapter and is_local(adapter) and not (Path(adapter) / _ADAPTER_CONFIG).is_file():
            raise FileNotFoundError(f"{adapter} is not an adapter's folder: it has no {_ADAPTER_CONFIG}.")
        load_config(name)
        return cls(name, adapter)

    def fingerprint(self) -> str:
        """Changes when a local model does."""
        folders = [Path(name) for name in (self.base, self.adapter) if name and is_local(name)]
        files = [path for folder in folders for pattern in _FILES for path in folder.glob(pattern)]
        return fingerprint(files, [name for name in (self.base, self.adapter) if name and not is_local(name)])

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        has_own = self.adapter and any(Path(self.adapter).glob("tokenizer*"))
        return load_tokenizer(str(self.adapter) if has_own else self.base)

    def load(self, device: torch.device, dtype: str, needs_head: bool = True) -> tuple[Any, PreTrainedTokenizerBase]:
        """The model and its tokenizer."""
        tokenizer, model = self.load_tokenizer(), load_model(self.base, needs_head=needs_head, dtype=dtype)
        if needs_head:
            # Otherwise an answer would run on past its end while the rest of its batch is not done.
            ends = model.generation_config.eos_token_id
            ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
            model.generation_config.eos_token_id = [end for end in dict.fromkeys(ends) if end is not None] or None
        if self.adapter:
            from peft import PeftModel

            try:
                model = PeftModel.from_pretrained(model, self.adapter)
            except RuntimeError as error:
                cause = " ".join(str(error).split())[:300]
                raise ValueError(f"The adapter {self.adapter} does not fit {self.base}: {cause}") from error
        return model.to(device).eval(), tokenizer
