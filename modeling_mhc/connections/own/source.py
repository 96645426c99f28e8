"""The file of a user's class, for `include_source=True`. It is saved whole or not at all."""

import ast
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from mhc_configuration.kinds import source_digest
from mhc_configuration.migrations import own_code_in


def source_to_include(own_class: type) -> str:
    """Reads the file now, while it is being imported, so that a later edit on disk is not saved with the model."""
    module, refusal = sys.modules.get(own_class.__module__), f"include_source=True cannot save {own_class.__name__}"
    path = Path(getattr(module, "__file__", None) or "")
    # multiprocessing reruns a script under the name `__mp_main__`.
    if not module or module.__name__ in ("__main__", "__mp_main__") or not module.__spec__ or path.suffix != ".py":
        raise ValueError(
            f"{refusal}, which is defined in a script or a notebook: loading the model would run the whole script. "
            "Move the class to a .py file of its own, and import it."
        )
    frames = (frame for frame, _ in traceback.walk_stack(None))
    if not any(frame.f_globals is vars(module) and frame.f_code.co_name == "<module>" for frame in frames):
        raise ValueError(
            f"{refusal}, since importing {path} does not register it. "
            "Put the decorator on the class, at the top level of that file."
        )
    source = path.read_text(encoding="utf-8-sig")
    for name in _imports_of_neighbours(source, path, module.__spec__.parent or ""):
        raise ValueError(
            f"{refusal}: {path} imports {name}, and only the one file is saved. "
            "Move what the class needs into that file, or leave out include_source."
        )
    return source


def _imports_of_neighbours(source: str, path: Path, package: str) -> Iterator[str]:
    """Yields the file's relative imports, and those of modules that lie beside it or beside its package."""
    root = path.resolve().parents[len(package.split(".")) if package else 0]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            yield "." * node.level + (node.module or node.names[0].name)
        elif isinstance(node, ast.ImportFrom | ast.Import):
            names = [str(node.module)] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            yield from (name for name in names if _lies_in(root, name.partition(".")[0]))


def _lies_in(folder: Path, module_name: str) -> bool:
    """Returns whether the module is in the folder. An installed package does not count, and nor does ours."""
    if module_name == "modeling_mhc" or folder.name in ("site-packages", "dist-packages"):
        return False
    if (folder / f"{module_name}.py").is_file():
        return True
    # A folder of that name may hold only logs or data, while Python imports a package from elsewhere.
    spec = importlib.util.find_spec(module_name) if (folder / module_name).is_dir() else None
    places = spec.submodule_search_locations or () if spec else ()
    return any(Path(place).resolve().parent == folder for place in places)


def digest_if_from_a_model(own_class: type) -> str | None:
    """Returns the digest of the class's file if `trust_remote_code=True` ran it, and otherwise None."""
    if not own_class.__module__.startswith("transformers_modules."):
        return None
    path = Path(str(sys.modules[own_class.__module__].__file__))
    return source_digest(own_code_in(path.read_text(encoding="utf-8-sig")))
