"""Makes Trainer's checkpoints whole or ignored: the last file that each one gets lists all its others, with digests."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from accelerate.utils import broadcast_object_list, gather_object

from modeling_mhc.io.formats.migrations import checkpoint_manifest
from modeling_mhc.io.output_folder import is_inside
from modeling_mhc.io.reading import children, descendants, exists, file_size, is_link, read_if_present, sha256_of
from modeling_mhc.io.storage import flush, settle, write_json

MANIFEST = "manifest.json"
_REMOVING = ".mhc-removing.json"  # The manifest is renamed to this when a checkpoint's removal begins.


class Manifest(NamedTuple):
    sizes: dict[str, int]
    sha256: dict[str, str]


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def all_checkpoints(folder: Path) -> list[Path]:
    """Lists all checkpoints, oldest first, whether or not they are complete or ours."""
    found = [path for path in children(folder) if re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", path.name)]
    return sorted(found, key=step_of)


def read_manifest(checkpoint: Path, name: str = MANIFEST) -> Manifest | None:
    """Reads a manifest, or returns None if it is missing or cannot be parsed. A failed read raises an error."""
    stored = read_if_present(checkpoint / name)
    try:
        content = checkpoint_manifest(json.loads(stored or b""))
        manifest = Manifest(dict(content["sizes"]), dict(content["sha256"]))
    except (ValueError, KeyError, TypeError):
        return None
    return manifest if all(map(is_inside, manifest.sizes)) else None


def complete_checkpoints(folder: Path) -> list[Path]:
    return [checkpoint for checkpoint in all_checkpoints(folder) if not find_damage(checkpoint)]


def find_damage(checkpoint: Path) -> str | None:
    """Looks for damage by the files' sizes, which is quick."""
    if (manifest := read_manifest(checkpoint)) is None:
        return f"its {MANIFEST} is missing or invalid"
    for name, size in manifest.sizes.items():
        if file_size(checkpoint / name) != size:
            return f"{name} is missing, or has another size"
    return None


def find_corruption(checkpoint: Path) -> str | None:
    """Verifies the digests of a complete checkpoint. All ranks call it."""
    if (manifest := read_manifest(checkpoint)) is None:
        raise OSError(f"{checkpoint / MANIFEST} was valid a moment ago, but is not now. Run the command again.")
    for name, digest in _digests(checkpoint, list(manifest.sha256)).items():
        if digest != manifest.sha256[name]:
            return f"{name} does not match its checksum"
    return None


def _digests(checkpoint: Path, names: list[str]) -> dict[str, str]:
    """Hashes the files, with each rank reading a share. One alone would take minutes over a large checkpoint."""
    own = names[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else names
    found = list(zip(own, sha256_of(checkpoint / name for name in own), strict=True))
    return dict(sorted(gather_object(found) if names and dist.is_initialized() else found))


def seal(checkpoint: Path, is_writer: bool) -> None:
    """Writes the manifest that marks a checkpoint as complete. All ranks call it."""
    paths = descendants(checkpoint) if is_writer else []
    for path in paths:
        settle(path)
    flush(checkpoint.parent)
    sizes = {path.relative_to(checkpoint).as_posix(): size for path in paths if (size := file_size(path)) is not None}
    digests = _digests(checkpoint, broadcast_object_list([list(sizes)])[0])
    if is_writer:
        write_json(checkpoint / MANIFEST, Manifest(sizes, digests)._asdict())


def added_files(checkpoint: Path) -> list[Path]:
    """Returns the files that the user has put into a sealed checkpoint."""
    if (manifest := any_manifest(checkpoint)) is None:
        return []
    ours = {checkpoint / name for name in (*manifest.sizes, MANIFEST, _REMOVING)}
    return [path for path in descendants(checkpoint) if path not in ours and (is_link(path) or not path.is_dir())]


def any_manifest(checkpoint: Path) -> Manifest | None:
    """Reads a manifest, even that of a checkpoint whose removal has begun."""
    return read_manifest(checkpoint) or read_manifest(checkpoint, _REMOVING)


def is_being_removed(checkpoint: Path) -> bool:
    return exists(checkpoint / _REMOVING) or not (is_link(checkpoint) or children(checkpoint))


def discard(checkpoint: Path) -> None:
    """Removes what the manifest lists, and then the manifest. Of one that was never sealed, it removes everything."""
    if is_link(checkpoint):  # The user moved the checkpoint elsewhere to keep it, so remove only the link.
        checkpoint.unlink()
    elif manifest := any_manifest(checkpoint):
        with suppress(FileNotFoundError):  # A job that was killed may have renamed it already.
            (checkpoint / MANIFEST).replace(checkpoint / _REMOVING)
        for name in manifest.sizes:
            (checkpoint / name).unlink(missing_ok=True)
        for folder in sorted({parent for name in manifest.sizes for parent in Path(name).parents[:-1]}, reverse=True):
            _remove_if_empty(checkpoint / folder)
        (checkpoint / _REMOVING).unlink()
        _remove_if_empty(checkpoint)
    elif exists(checkpoint):
        shutil.rmtree(checkpoint)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):  # The folder still holds one of the user's files.
        folder.rmdir()
