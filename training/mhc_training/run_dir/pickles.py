"""Checks the pickles in a Distributed Checkpoint, which torch would load whatever code they name."""

import io
import pickle
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

_EXPECTED = {
    "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    },
}


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module in ("pathlib", "pathlib._local") and name in ("PosixPath", "WindowsPath"):
            return PurePath
        if name not in _EXPECTED.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


def check_pickles(checkpoint: Path) -> None:
    """Refuses unsafe pickles before torch, Accelerate or Trainer reads any. They load other files as weights only."""
    for path in [*checkpoint.glob("*.metadata"), *checkpoint.glob("*/*.metadata")]:
        try:
            _check_index(path)
        except (pickle.UnpicklingError, EOFError, AttributeError, TypeError, KeyError) as error:
            cause = str(error).partition("\n")[0][:200]
            raise ValueError(f"{path} is not loaded, since it is damaged or could run code: {cause}") from None


def _check_index(path: Path) -> None:
    index = _IndexReader(io.BytesIO(path.read_bytes())).load()
    for key, place in index.storage_data.items():
        if getattr(place, "transform_descriptors", None):
            raise pickle.UnpicklingError("its values are encoded")
        # A value that is not a tensor, such as a learning rate, is stored as a pickle of its own.
        if not isinstance(index.state_dict_metadata[key.fqn], TensorStorageMetadata):
            with (path.parent / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)
