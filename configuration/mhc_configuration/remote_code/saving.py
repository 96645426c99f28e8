"""Writes the code beside a config."""

import importlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..heads import stock_class_names
from ..kinds import source_digest, source_of
from .files import COPIED_FILES, MODEL_FILE, SOURCE_FILE, entry_file

# Avoid a triple-quoted string: the loader would treat a line starting with `from .` as this file's own import.
_ENTRY = (
    '"""Leads `trust_remote_code=True` to mhc-transformers if that is installed, and else to its copy here."""\n\n'
    "try:\n    from modeling_mhc import {names}\n"
    "except ImportError:\n    from .{copy} import {names}\n"
)
# The user's file imports our package by name, so the bundled copy cannot replace the package.
_ENTRY_WITH_SOURCE = (
    '"""Leads `trust_remote_code=True` to mhc-transformers, and registers the connection of this model."""\n\n'
    "try:\n    from modeling_mhc import {names}\n"
    "except ImportError as error:\n"
    '    raise ImportError("This model has a custom connection, which needs mhc-transformers.") from error\n\n'
    "from .{source} import __name__ as connection_module  # Importing it registers the class.\n"
)


def auto_map(config: Any) -> dict[str, str]:
    ours: Any = next(cls for cls in reversed(type(config).__mro__) if cls.__name__.startswith("MHC"))
    classes = {"AutoConfig": ours.__name__}
    classes |= {auto: f"MHC{name}" for auto, name in stock_class_names(ours.model_type).items()}
    return {auto: f"{Path(entry_file(config.model_type)).stem}.{name}" for auto, name in classes.items()}


def save_code(config: Any, folder: Path) -> None:
    """Writes our code, and the user's file if they asked for that. Any that an earlier save left there is removed."""
    names = ", ".join(reference.partition(".")[2] for reference in auto_map(config).values())
    source, source_path = source_of(config), folder / SOURCE_FILE
    if _is_from_an_earlier_save(source_path):
        source_path.unlink()
    files = _copied_files()
    if source is None:
        files[entry_file(config.model_type)] = _ENTRY.format(names=names, copy=Path(MODEL_FILE).stem)
    elif source_path.exists() and source_path.read_text(encoding="utf-8-sig") != source:
        raise FileExistsError(f"Saving would replace {source_path}, which you wrote or edited. Move it elsewhere.")
    else:
        files[entry_file(config.model_type)] = _ENTRY_WITH_SOURCE.format(names=names, source=source_path.stem)
        files[SOURCE_FILE] = source
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")


def _is_from_an_earlier_save(source_path: Path) -> bool:
    """Returns whether the config beside the file has its digest. If not, the file is the user's own."""
    with suppress(OSError, ValueError, KeyError):
        entry = json.loads(source_path.with_name("config.json").read_bytes())["mhc_connection"]
        return bool(entry["source"] == source_digest(source_path.read_text(encoding="utf-8")))
    return False


def _copied_files() -> dict[str, str]:
    if __package__ == "mhc_configuration.remote_code":
        # A dynamic import keeps the bundler out of the bundle, and out of the bundle's requirements.
        return dict(importlib.import_module(".bundling", __package__).bundle())
    return {name: Path(__file__).with_name(name).read_text(encoding="utf-8") for name in COPIED_FILES}
