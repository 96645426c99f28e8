"""Finds the damaged file behind a library's error, which seldom names it."""

import json
from pathlib import Path

_JSON_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
)
_TEXT_FILES = ("chat_template.jinja", "merges.txt")


def check_text_files(folder: Path) -> None:
    """Raises a `ValueError` that names the first of a model's text files that cannot be parsed."""
    for name in (*_JSON_FILES, *_TEXT_FILES):
        if not (path := folder / name).is_file():
            continue
        try:
            text = path.read_text(encoding="utf-8")
            is_whole = name in _TEXT_FILES or isinstance(json.loads(text), dict)
        except ValueError as damage:
            raise ValueError(f"{path} is damaged or cut short: {damage}") from damage
        if not is_whole:
            raise ValueError(f"{path} is damaged: it must hold a JSON object.")


def cause_of(error: BaseException) -> str:
    """Returns an error's first line. A `KeyError` has only the key for its text."""
    if isinstance(error, KeyError):
        return f"it lacks {error}"
    return str(error).strip().partition("\n")[0] or type(error).__name__
