"""A checkpoint's weights files, checked against a model without being loaded."""

import json
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from .experts import saved_expert_keys

INDEX = "model.safetensors.index.json"
_LAYOUTS = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_FLOATS = {"F64": 8, "F32": 4, "BF16": 2, "F16": 2, "float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


class Weight(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def is_plain_float(self) -> bool:
        return self.dtype in _FLOATS

    @property
    def bytes(self) -> int:
        return _FLOATS[self.dtype] * torch.Size(self.shape).numel()


def find_shards(folder: Path) -> dict[Path, dict[str, Weight]]:
    if not (path := next((folder / layout for layout in _LAYOUTS if (folder / layout).is_file()), None)):
        raise FileNotFoundError(f"{folder} has no weights: none of {', '.join(_LAYOUTS)}.")
    if path.suffix != ".json":
        return {path: _read_header(path)}
    try:
        files = sorted(set(json.loads(path.read_text(encoding="utf-8"))["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None
    shards = {}
    for file in files:
        if Path(file).name != file or not (shard := folder / file).is_file():
            raise FileNotFoundError(f"{folder} lacks the shard {file}, which its index lists.")
        shards[shard] = _read_header(shard)
    return shards


def _read_header(path: Path) -> dict[str, Weight]:
    try:
        if path.suffix == ".bin":
            tensors = read_shard(path).items()
            return {key: Weight(tuple(x.shape), str(x.dtype).removeprefix("torch.")) for key, x in tensors}
        with safe_open(path, "pt") as file:
            slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
            return {key: Weight(tuple(part.get_shape()), part.get_dtype()) for key, part in slices.items()}
    except (SafetensorError, RuntimeError, pickle.UnpicklingError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged or cut short: {str(error).splitlines()[0]}") from error


def read_shard(path: Path, keep: Callable[[str], bool] = lambda key: True) -> dict[str, Tensor]:
    if path.suffix == ".bin":
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return {key: tensor for key, tensor in tensors.items() if keep(key)}
    with safe_open(path, "pt") as file:
        return {key: file.get_tensor(key) for key in filter(keep, file.keys())}


def check_weights(name: str, found: dict[str, Weight], model: Any, skip: Callable[[str], bool]) -> set[str]:
    """That every weight of the model is there, in its shape. Returns the keys of those that it uses."""
    expected = {key: shape for key, shape in _expected_shapes(model, found) if not skip(key)}
    tied = model.all_tied_weights_keys
    if missing := [key for key in expected if key not in found and tied.get(key) not in found]:
        raise ValueError(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    for key in expected.keys() & found.keys():
        if found[key].shape != expected[key]:
            shapes = f"{list(found[key].shape)}, where its config gives {list(expected[key])}"
            raise ValueError(f"{name} has weights of another shape: {key} is {shapes}.")
    return expected.keys() & found.keys()


def _expected_shapes(model: Any, found: dict[str, Weight]) -> Iterator[tuple[str, tuple[int, ...]]]:
    for key, tensor in model.state_dict().items():
        module, _, part = key.rpartition(".")
        if module.endswith(".experts") and key not in found:  # Then each expert has tensors of its own.
            keys = saved_expert_keys(f"{module}.", part, len(tensor))
            yield from ((each, (len(tensor) * tensor.shape[1] // len(keys), tensor.shape[2])) for each in keys)
        else:
            yield key, tuple(tensor.shape)
