"""Writes the code beside a config."""

import importlib
import logging
from pathlib import Path
from typing import Any

from ..heads import stock_class_names
from ..kinds import kind_of
from .files import CODE_MARK, COPIED_FILES, MODEL_FILE, OUR_NAMES, entry_file

# Line by line, since the loader would take a line that starts with `from .` for an import of this file's.
_ENTRY = (
    '"""Leads `trust_remote_code=True` to mhc-transformers if that is installed, and else to its copy here."""\n\n'
    "try:\n    from modeling_mhc import {names}\n"
    "except ImportError:\n    from .{copy} import {names}\n"
)


def auto_map(config: Any) -> dict[str, str]:
    ours: Any = next(cls for cls in reversed(type(config).__mro__) if cls.__name__.startswith("MHC"))
    classes = {"AutoConfig": ours.__name__}
    classes |= {auto: f"MHC{name}" for auto, name in stock_class_names(ours.model_type).items()}
    return {auto: f"{Path(entry_file(config.model_type)).stem}.{name}" for auto, name in classes.items()}


def save_code(config: Any, folder: Path) -> None:
    names = [reference.partition(".")[2] for reference in auto_map(config).values()]
    kind, own_code = kind_of(config), ""
    if kind.code and kind.stands_alone:
        names, own_code = [*names, *OUR_NAMES], f"\n{CODE_MARK}{config.mhc_connection['code']}"
    elif kind.code:
        logging.getLogger("mhc_configuration").warning(
            f"The kind {config.hc_kind!r} is not saved with the model, since its source cannot be read or uses objects "
            "that cannot be written out. Whoever loads the model must install mhc-transformers and register it first."
        )
    entry = _ENTRY.format(names=", ".join(names), copy=Path(MODEL_FILE).stem) + own_code
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in (_copied_files() | {entry_file(config.model_type): entry}).items():
        (folder / name).write_text(source, encoding="utf-8")


def _copied_files() -> dict[str, str]:
    if __package__ == "mhc_configuration.remote_code":
        # By name, so that the copy neither holds the bundler nor asks for it.
        return dict(importlib.import_module(".bundling", __package__).bundle())
    return {name: Path(__file__).with_name(name).read_text(encoding="utf-8") for name in COPIED_FILES}
