"""A checkpoint's weights files, checked against a model without being loaded."""

import json
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from ..moe import saved_keys, saved_pieces

INDEX = "model.safetensors.index.json"
_LAYOUTS = ("model.safetensors", INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
Shards = dict[Path, dict[str, Tensor]]  # The tensors have no data.


def find_shards(folder: Path) -> Shards:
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


def _read_header(path: Path) -> dict[str, Tensor]:
    try:
        # A pickle is mapped, since on the meta device one that was cut short could pass.
        tensors = load_state_dict(path, map_location="cpu" if path.suffix == ".bin" else "meta")
        return {key: tensor.to("meta") for key, tensor in tensors.items()}
    except (SafetensorError, RuntimeError, pickle.UnpicklingError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged or cut short: {str(error).splitlines()[0]}") from error


def check_weights(name: str, found: dict[str, Tensor], model: PreTrainedModel, skip: Callable[[str], bool]) -> set[str]:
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


def _expected_shapes(model: PreTrainedModel, found: dict[str, Tensor]) -> Iterator[tuple[str, tuple[int, ...]]]:
    for key, tensor in model.state_dict().items():
        keys = [key] if key in found else saved_keys(model.config.model_type, key, tensor)
        pieces = [tensor] if keys == [key] else saved_pieces(tensor, len(keys))
        yield from zip(keys, (tuple(piece.shape) for piece in pieces), strict=True)
