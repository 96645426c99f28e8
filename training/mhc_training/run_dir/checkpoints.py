"""Makes Trainer's checkpoints whole or ignored: the last file that each one gets lists all its others, with digests."""

import hashlib
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist
from accelerate.utils import broadcast_object_list, gather_object

from modeling_mhc.io.formats.migrations import checkpoint_manifest
from modeling_mhc.io.output_folder import is_inside
from modeling_mhc.io.storage import flush, settle, write_json

MANIFEST = "manifest.json"


class Manifest(NamedTuple):
    sizes: dict[str, int]
    sha256: dict[str, str]

    @property
    def names(self) -> list[str]:
        """Its own is the last."""
        return [*self.sizes, MANIFEST]


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def all_checkpoints(folder: Path) -> list[Path]:
    """Oldest first, whole or not, and ours or not."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", path.name)]
    return sorted(found, key=step_of)


def read_manifest(checkpoint: Path) -> Manifest | None:
    try:
        content = checkpoint_manifest(json.loads((checkpoint / MANIFEST).read_text(encoding="utf-8")))
        manifest = Manifest(dict(content["sizes"]), dict(content["sha256"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return manifest if all(map(is_inside, manifest.sizes)) else None


def whole_checkpoints(folder: Path) -> list[Path]:
    """By their files' sizes, which is quick."""
    return [checkpoint for checkpoint in all_checkpoints(folder) if not find_damage(checkpoint, reads=False)]


def find_damage(checkpoint: Path, reads: bool) -> str | None:
    if (manifest := read_manifest(checkpoint)) is None:
        return f"it has no sound {MANIFEST}"
    for name, size in manifest.sizes.items():
        if not (path := checkpoint / name).is_file() or path.stat().st_size != size:
            return f"{name} is missing, or has another size"
    for name, digest in _digests(checkpoint, list(manifest.sha256) if reads else []).items():
        if digest != manifest.sha256[name]:
            return f"{name} is not as it was written"
    return None


def _digests(checkpoint: Path, names: list[str]) -> dict[str, str]:
    """All processes call it, and each reads a share. One alone would take minutes over a large checkpoint."""

    def digest(name: str) -> str:
        with (checkpoint / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    own = names[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else names
    with ThreadPoolExecutor() as pool:
        found = list(zip(own, pool.map(digest, own), strict=True))
    return dict(sorted(gather_object(found) if names and dist.is_initialized() else found))


def seal(checkpoint: Path, is_writer: bool) -> None:
    """All processes call it."""
    paths = sorted(checkpoint.rglob("*")) if is_writer else []
    for path in paths:
        settle(path)
    flush(checkpoint.parent)
    sizes = {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in paths if path.is_file()}
    digests = _digests(checkpoint, broadcast_object_list([list(sizes)])[0])
    if is_writer:
        write_json(checkpoint / MANIFEST, Manifest(sizes, digests)._asdict())


def added_files(checkpoint: Path) -> list[Path]:
    """Those that the user has put into a sealed one."""
    if (manifest := read_manifest(checkpoint)) is None:
        return []
    ours = {checkpoint / name for name in manifest.names}
    return [path for path in sorted(checkpoint.rglob("*")) if path not in ours and not path.is_dir()]


def discard(checkpoint: Path) -> None:
    """What the manifest lists, and then the manifest. Of one that was never sealed, everything."""
    if checkpoint.is_symlink():  # The user has moved it elsewhere, to keep it.
        checkpoint.unlink()
    elif (manifest := read_manifest(checkpoint)) is None:
        shutil.rmtree(checkpoint, ignore_errors=True)
    else:
        for name in manifest.names:
            (checkpoint / name).unlink(missing_ok=True)
        folders = {checkpoint / parent for name in manifest.names for parent in Path(name).parents}
        for folder in sorted(folders, reverse=True):
            with suppress(OSError):  # It holds a file of the user's.
                folder.rmdir()
