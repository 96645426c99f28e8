"""A model that a command names, with its adapter if it has one."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedTokenizerBase

from .adapters import find_base, is_base_of
from .formats.adapter_config import read_adapter_config
from .loading import end_tokens, fetch, is_local, load_config, load_model, load_tokenizer, naming, pinned
from .storage import fingerprint

_ADAPTER_CONFIG = "adapter_config.json"
_FILES = ("config.json", "generation_config.json", _ADAPTER_CONFIG, "tokenizer*", "*.safetensors", "*model*.bin")


@dataclass(frozen=True)
class ModelSource:
    base: str  # A folder, or a Hub id with its commit.
    adapter: str | None  # A folder.

    @classmethod
    def find(cls, name: str, adapter: str | None) -> "ModelSource":
        """`name` may itself be an adapter's folder. It loads no weights."""
        folder = Path(name)
        if (folder / _ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
            with naming(name):
                stored = json.loads((folder / _ADAPTER_CONFIG).read_bytes())
            if adapter or not (base := stored.get("base_model_name_or_path")):
                raise ValueError(f"{name} is an adapter. Pass its base as MODEL, and the adapter as --peft.")
            if stored.get("revision") and not is_local(base):
                base += f"@{stored['revision']}"
            name, adapter = pinned(find_base(folder, base)), name
        else:
            name = pinned(name)
            if adapter:
                adapter = _adapter_for(name, adapter)
        load_config(name)
        return cls(name, adapter)

    def fingerprint(self) -> str:
        """Changes when the model does."""
        folders = [Path(name) for name in (self.base, self.adapter) if name and is_local(name)]
        files = [path for folder in folders for pattern in _FILES for path in folder.glob(pattern)]
        return fingerprint(files, [name for name in (self.base, self.adapter) if name and not is_local(name)])

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        has_own = self.adapter and any(Path(self.adapter).glob("tokenizer*"))
        return load_tokenizer(str(self.adapter) if has_own else self.base)

    def tokenizer_for_prompts(self) -> PreTrainedTokenizerBase:
        tokenizer = self.load_tokenizer()
        if (ids := tokenizer("a").input_ids)[-1:] == [tokenizer.eos_token_id]:  # It would end every prompt.
            tokenizer.add_bos_token, tokenizer.add_eos_token = ids[0] == tokenizer.bos_token_id, False
        return tokenizer

    def load(self, device: torch.device, dtype: str, needs_head: bool = True) -> tuple[Any, PreTrainedTokenizerBase]:
        """The model and its tokenizer."""
        tokenizer, model = self.tokenizer_for_prompts(), load_model(self.base, needs_head=needs_head, dtype=dtype)
        if needs_head:
            model.generation_config = _plain_generation(model.generation_config, tokenizer)
        if getattr(model.config, "output_router_logits", False):  # Left on by training, it fails on a padded batch.
            model.config.output_router_logits = False
        if self.adapter:
            model = self._with_adapter(model, self.adapter)
        return model.to(device).eval(), tokenizer

    def _with_adapter(self, model: Any, adapter: str) -> Any:
        misfit = f"The adapter {adapter} does not fit {self.base}"
        try:
            model = PeftModel.from_pretrained(model, adapter, config=read_adapter_config(adapter))
            report = model.load_adapter(adapter, "default")  # Again, since only this call tells what did not fit.
        except (RuntimeError, SafetensorError) as error:
            raise ValueError(f"{misfit}: {' '.join(str(error).split())[:300]}") from error
        missing = [key for key in report.missing_keys if ".mtp." not in key]  # The model's logits do not need those.
        for keys, fault in ((missing, "it lacks"), (report.unexpected_keys, "the model has no place for")):
            if keys:
                raise ValueError(f"{misfit}: {fault} {keys[0]}.")
        return model


def _adapter_for(base: str, adapter: str) -> str:
    folder = fetch(pinned(adapter, _ADAPTER_CONFIG), "adapter_*")
    if not (folder / _ADAPTER_CONFIG).is_file():
        raise FileNotFoundError(f"{adapter} is not an adapter's folder: it has no {_ADAPTER_CONFIG}.")
    if not is_base_of(folder, base):
        raise ValueError(f"The adapter {adapter} was trained on other weights than {base}'s. Pass it alone, as MODEL.")
    return adapter if is_local(adapter) else str(folder)


def _plain_generation(saved: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
    """Only the special tokens. A saved penalty or length would overrule a task's protocol and a command's flags."""
    # With the tokenizer's end too, or an answer would run on past it while the rest of its batch is not done.
    return GenerationConfig(
        bos_token_id=saved.bos_token_id,
        eos_token_id=end_tokens(saved, tokenizer) or None,
        pad_token_id=saved.pad_token_id,
    )
