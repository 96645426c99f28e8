"""A model that a command names, with its adapter if it has one."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedTokenizerBase

from .adapters import find_base, is_base_of
from .fingerprints import fingerprint
from .loading import is_local, load_config, load_model, load_tokenizer, naming

_ADAPTER_CONFIG = "adapter_config.json"
_FILES = ("config.json", "generation_config.json", _ADAPTER_CONFIG, "tokenizer*", "*.safetensors", "*model*.bin")


@dataclass(frozen=True)
class ModelSource:
    base: str
    adapter: str | None

    @classmethod
    def find(cls, name: str, adapter: str | None) -> "ModelSource":
        """`name` may itself be an adapter's folder. It loads no weights."""
        folder = Path(name)
        if (folder / _ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
            with naming(name):
                base = json.loads((folder / _ADAPTER_CONFIG).read_bytes()).get("base_model_name_or_path")
            if adapter or not base:
                raise ValueError(f"{name} is an adapter. Pass its base as MODEL, and the adapter as --peft.")
            name, adapter = find_base(folder, base), name
        elif adapter and not is_base_of(Path(adapter), name):
            logging.getLogger("modeling_mhc").warning(
                f"The adapter {adapter} was trained on other weights than {name}'s."
            )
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
            model.generation_config = _plain_generation(model.generation_config, tokenizer)
        if (ids := tokenizer("a").input_ids)[-1:] == [tokenizer.eos_token_id]:  # It would end every prompt.
            tokenizer.add_bos_token, tokenizer.add_eos_token = ids[0] == tokenizer.bos_token_id, False
        if self.adapter:
            from peft import PeftModel

            try:
                model = PeftModel.from_pretrained(model, self.adapter)
            except (RuntimeError, SafetensorError) as error:
                cause = " ".join(str(error).split())[:300]
                raise ValueError(f"The adapter {self.adapter} does not fit {self.base}: {cause}") from error
        return model.to(device).eval(), tokenizer


def _plain_generation(saved: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
    """Only the special tokens. A saved penalty or length would overrule a task's protocol and a command's flags."""
    # With the tokenizer's end too, or an answer would run on past it while the rest of its batch is not done.
    ends = [
        *(saved.eos_token_id if isinstance(saved.eos_token_id, list) else [saved.eos_token_id]),
        tokenizer.eos_token_id,
    ]
    return GenerationConfig(
        bos_token_id=saved.bos_token_id,
        eos_token_id=[end for end in dict.fromkeys(ends) if end is not None] or None,
        pad_token_id=saved.pad_token_id,
    )
