"""A checkpoint's weights files, checked, read and written without the whole model in memory."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from mhc_configuration.mtp import WEIGHTS_FILES, foreign_prefixes, with_prefix_swapped

from ..moe import saved_keys, saved_pieces
from ..xing import swap_layout, xing_key
from .damage import cause_of
from .storage import write_json

INDEX = "model.safetensors.index.json"
Shards = dict[Path, dict[str, Tensor]]  # The tensors are on the meta device.
Named = Iterator[tuple[str, Tensor]]
_FILE_BYTES = 2 * 10**9
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def has_weights(folder: Path) -> bool:
    return any((folder / layout).is_file() for layout in WEIGHTS_FILES)


def find_shards(folder: Path) -> Shards:
    if not (path := next((folder / layout for layout in WEIGHTS_FILES if (folder / layout).is_file()), None)):
        raise FileNotFoundError(f"{folder} has no weights: none of {', '.join(WEIGHTS_FILES)}.")
    if path.suffix != ".json":
        return {path: read_header(path)}
    try:
        files = sorted(set(json.loads(path.read_text(encoding="utf-8"))["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    shards = {}
    for file in files:
        if Path(file).name != file or not (shard := folder / file).is_file():
            raise FileNotFoundError(f"{folder} lacks the shard {file}, which its index lists.")
        shards[shard] = read_header(shard)
    return shards


def read_header(path: Path) -> dict[str, Tensor]:
    """Returns the tensors of one weights file, with no data."""
    try:
        # A pickle is memory-mapped on the CPU, since a truncated one could load on the meta device with no error.
        tensors = load_state_dict(path, map_location="cpu" if path.suffix == ".bin" else "meta")
        return {key: tensor.to("meta") for key, tensor in tensors.items()}
    except PermissionError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(f"{path} is damaged or cut short: {cause_of(error)}") from error


@contextmanager
def unmapped_slices(folder: Path) -> Iterator[dict[str, Any]]:
    """Returns a lazy slice of each weight in a folder's safetensors files. Indexing one reads it into new memory."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt", backend="pread")) for path in find_shards(folder)]
        yield {key: file.get_slice(key) for file in files for key in file.keys()}  # noqa: SIM118


def _read_slice(path: Path, key: str, box: tuple[slice, ...] = ()) -> Tensor:
    if path.suffix != ".safetensors":
        return load_state_dict(path)[key][box]
    with safe_open(path, "pt") as file:  # Reopen the file each time, to unmap the pages that were read.
        tensor: Tensor = file.get_slice(key)[box or ...]
        return tensor


def untie_if_stored_apart(config: Any, folder: Path) -> None:
    """Corrects a config that says "tied" of a folder whose head is not its embedding. Transformers keeps both."""
    if not config.tie_word_embeddings:
        return
    files = {key: path for path, tensors in find_shards(folder).items() for key in tensors}
    if _EMBEDDING in files and _HEAD in files:
        config.tie_word_embeddings = torch.equal(*(_read_slice(files[key], key) for key in (_EMBEDDING, _HEAD)))


def check_weights(name: str, found: dict[str, Tensor], model: PreTrainedModel, skip: Callable[[str], bool]) -> set[str]:
    """Checks that every weight of the model is there, in its shape. Returns the keys of those that it uses."""
    expected = {key: shape for key, shape in _expected_shapes(model, found) if not skip(key)}
    tied = model.all_tied_weights_keys
    tied = tied | {source: target for target, source in tied.items()}  # A checkpoint may hold either of the two.
    if missing := [key for key in expected if key not in found and tied.get(key) not in found]:
        raise ValueError(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    for key in expected.keys() & found.keys():
        if found[key].shape != expected[key]:
            shapes = f"{list(found[key].shape)}, where its config gives {list(expected[key])}"
            raise ValueError(f"{name} has weights of another shape: {key} is {shapes}.")
    return expected.keys() & found.keys()


def _expected_shapes(model: PreTrainedModel, found: dict[str, Tensor]) -> Iterator[tuple[str, tuple[int, ...]]]:
    for key, tensor in model.state_dict().items():
        keys = [key] if key in found else saved_keys(model.config.model_type, key, tensor)
        pieces = [tensor] if keys == [key] else saved_pieces(tensor, len(keys))
        yield from zip(keys, (tuple(piece.shape) for piece in pieces), strict=True)


def saved_shapes(model: Any) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}


def own_key(config: Any, key: str) -> str:
    """Returns our name for a checkpoint's key. It differs for an MTP block that is stored as an extra layer."""
    return with_prefix_swapped(key, foreign_prefixes(config.num_hidden_layers, getattr(config, "num_mtp_layers", 0)))


class StoredWeights:
    """A folder's weights under the names that `model` gives them, from our layout or from Xing4.0's."""

    def __init__(self, folder: Path, model: Any) -> None:
        self.folder, self._model, self._shapes, shards = folder, model, model.state_dict(), find_shards(folder)
        # Weight name -> (file, key in that file)
        self._files = {own_key(model.config, key): (path, key) for path, tensors in shards.items() for key in tensors}
        self.headers = {name: shards[path][key] for name, (path, key) in self._files.items()}
        swapped = [key for key in self._shapes if key not in self._files and xing_key(key) in self._files]
        self.headers |= {key: self.headers[xing_key(key)] for key in swapped}
        self.renamed = swapped + [name for name, (_, key) in self._files.items() if name != key]

    def read(self, name: str) -> Tensor:
        """Reads a weight in the dtype in which it is stored."""
        like = self._shapes[name]
        tensor = torch.empty(like.shape, dtype=self.dtype(name))
        self.read_into(tensor, name, like, (slice(None),))
        return tensor

    def dtype(self, name: str) -> torch.dtype:
        return self.headers[self._keys(name, self._shapes[name])[0]].dtype

    def read_into(self, part: Tensor, name: str, like: Tensor, box: tuple[slice, ...]) -> None:
        """Reads only the slice `box` from the disk."""
        if len(keys := self._keys(name, like)) == 1:
            part.copy_(self._slice(keys[0], box))
            return
        each = len(keys) // len(like)
        for rows, expert in zip(part, range(len(like))[box[0]], strict=True):
            rows.copy_(torch.cat([self._slice(key) for key in keys[expert * each :][:each]])[box[1:]])

    def _keys(self, name: str, like: Tensor) -> list[str]:
        tied, keys = self._model.all_tied_weights_keys, saved_keys(self._model.config.model_type, name, like)
        for alias in (name, tied.get(name), *(other for other in tied if tied[other] == name)):
            if alias in self.headers:
                return [alias]
        if not self.headers.keys() >= set(keys):
            raise ValueError(
                f"{self.folder} has {name} under another name. Load it with from_pretrained, and save it again."
            )
        return keys

    def _slice(self, key: str, box: tuple[slice, ...] = ()) -> Tensor:
        if key not in self._files:
            return swap_layout(key, self._slice(xing_key(key)))[box]
        return _read_slice(*self._files[key], box)


def write_weights(folder: Path, model_type: str, shapes: dict[str, Tensor], tensors: Named) -> None:
    """Writes weights as `save_pretrained` would, but holds only one file's worth in memory."""
    split = split_state_dict_into_shards_factory(
        shapes,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_FILE_BYTES,
    )
    places: dict[str, str] = {}
    waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors:
        file, keys = split.tensor_to_filename[name], saved_keys(model_type, name, tensor)
        waiting[file] |= zip(keys, saved_pieces(tensor.cpu(), len(keys)), strict=True)
        places |= dict.fromkeys(keys, file)
        if name == split.filename_to_tensors[file][-1]:
            save_file(waiting.pop(file), folder / file, metadata={"format": "pt"})
    if split.is_sharded:
        write_json(folder / INDEX, {"metadata": split.metadata, "weight_map": dict(sorted(places.items()))})
