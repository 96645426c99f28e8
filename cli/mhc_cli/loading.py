"""Loads the MODEL that a command names."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import modeling_mhc  # noqa: F401  (registers the Auto classes)


def load_causal_lm(name: str) -> tuple[Any, Any]:
    """The model, on the best device, and its tokenizer."""
    path = Path(name)
    # A Hub id has at most one slash, and its owner is no folder here.
    is_local = path.exists() or len(path.parts) > 2 or name.startswith((".", "/", "~")) or _in_local_folder(path)
    if is_local and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{name} is not a model folder: it has no config.json.")

    disable_progress_bar()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, output_loading_info=True, ignore_mismatched_sizes=True, trust_remote_code=False
        )
    except SafetensorError as error:
        raise ValueError(f"The weights in {name} are damaged: {error}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    if mismatched := sorted(key for key, *_ in report["mismatched_keys"]):
        raise ValueError(f"{name} has weights of another shape than its config.json gives, such as {mismatched[0]}.")
    if is_local and not any(path.glob("tokenizer*")):
        raise FileNotFoundError(f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu"), tokenizer


def _in_local_folder(path: Path) -> bool:
    return len(path.parts) == 2 and path.parent.is_dir()
