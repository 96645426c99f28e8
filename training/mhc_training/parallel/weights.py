"""Fills and saves a model of which each process holds a part. No process has more than one module or file in full."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from transformers.modeling_utils import load_state_dict

from mhc_configuration.hc_fields import ModelConfig
from modeling_mhc.io.sizes import skeleton
from modeling_mhc.io.storage import write_json
from modeling_mhc.io.weights import INDEX, find_shards
from modeling_mhc.moe import saved_keys, saved_pieces

Named = Iterator[tuple[str, Tensor]]
_FILE_BYTES = 2 * 10**9
_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|base_layer\.|modules_to_save\.default\.|original_module\.")


def own_part(tensor: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
    """What this process holds, and where that lies in the whole."""
    if not isinstance(tensor, DTensor):
        return tensor.detach(), tuple(slice(0, size) for size in tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    box = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
    return tensor.to_local().detach(), box


def fill(model: nn.Module, values: Iterable[tuple[str, Tensor]]) -> None:
    """From whole tensors, of which some may be another stage's."""
    targets = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    for name, value in values:
        if name in targets:
            part, box = own_part(targets[name])
            part.copy_(value.detach()[box])


def first_weights(config: ModelConfig) -> Named:
    """What `from_config` would draw now, one module at a time."""
    model = skeleton(config)
    for prefix, part in model.named_children():  # The decoder is initialised before the head is made.
        for module in part.modules():
            if isinstance(module, nn.Linear | nn.Embedding):  # Their constructors draw numbers too.
                module.to_empty(device="cpu").reset_parameters()
                module.to_empty(device="meta")
        for name, module in part.named_modules(prefix=prefix):
            model.initialise(module.to_empty(device="cpu", recurse=False))
            yield from module.named_parameters(name, recurse=False)
            module.to_empty(device="meta", recurse=False)


def first_buffers(config: ModelConfig) -> Named:
    """A checkpoint lacks some, such as the rotary frequencies."""
    model = skeleton(config)
    for prefix, module in model.named_modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.empty_like(buffer, device="cpu"))
            model.initialise(module)
            yield from module.named_buffers(prefix, recurse=False)


def first_adapters(config: ModelConfig, add_adapters: Callable[[Any], nn.Module]) -> Named:
    """PEFT puts them where the base's weights are, so those get a place on the CPU, with no memory behind it."""
    model = skeleton(config)
    model.load_state_dict(
        {key: torch.zeros(()).expand_as(each) for key, each in model.state_dict().items()}, assign=True
    )
    return ((name, weight) for name, weight in add_adapters(model).named_parameters() if ".lora_" in name)


def fill_from_folder(model: Any, folder: Path) -> None:
    """Reads this process's part of each weight of a `save_pretrained` folder. Any adapters stay as they are."""
    files = {key: path for path, tensors in find_shards(folder).items() for key in tensors}
    tied = model.all_tied_weights_keys

    def read(key: str, box: tuple[slice, ...] = ()) -> Tensor:
        if (path := files[key]).suffix != ".safetensors":
            return load_state_dict(path)[key][box]
        with safe_open(path, "pt") as file:  # Anew each time, which unmaps the pages that were read.
            tensor: Tensor = file.get_slice(key)[box or ...]
            return tensor

    for name, target in model.state_dict().items():
        key, (part, box) = _PEFT_WRAPPERS.sub("", name), own_part(target)
        if ".lora_" in name or not part.numel():
            continue
        keys = saved_keys(model.config.model_type, key, target)
        aliases = [key, tied.get(key), *(other for other in tied if tied[other] == key), *keys * (target.ndim < 3)]
        if stored := next((alias for alias in aliases if alias in files), None):
            part.copy_(read(stored, box))
        elif files.keys() >= set(keys):
            each = len(keys) // len(target)
            for rows, expert in zip(part, range(len(target))[box[0]], strict=True):
                rows.copy_(torch.cat([read(key) for key in keys[expert * each :][:each]])[box[1:]])
        else:
            raise ValueError(f"{folder} has {key} under another name. Load it with from_pretrained, and save it anew.")


def gather(model: nn.Module, shapes: dict[str, Tensor], pipeline: DeviceMesh, device: torch.device) -> Named:
    """Each of `shapes` in full, in turn. All processes must go through them together."""
    held, group = model.state_dict(), pipeline.get_group()
    keys_by_row: list[Any] = [None] * pipeline.size()
    dist.all_gather_object(keys_by_row, set(held), group=group)
    for name, shape in shapes.items():
        tensor = held[name].to(device) if name in held else torch.empty_like(shape, device=device)
        tensor = tensor.full_tensor().contiguous() if isinstance(tensor, DTensor) else tensor
        dist.broadcast(tensor, group=group, group_src=next(row for row, keys in enumerate(keys_by_row) if name in keys))
        yield name, tensor


def saved_shapes(config: ModelConfig) -> dict[str, Tensor]:
    model = skeleton(config)
    return {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}


def write_weights(folder: Path, model_type: str, shapes: dict[str, Tensor], tensors: Named) -> None:
    """As `save_pretrained` would, which needs them all at once."""
    ends = list(itertools.accumulate(tensor.nbytes for tensor in shapes.values()))
    counts = [len(list(group)) for _, group in itertools.groupby(ends, lambda end: end // _FILE_BYTES)]
    places: dict[str, str] = {}
    for number, count in enumerate(counts, start=1):
        file = f"model-{number:05}-of-{len(counts):05}.safetensors" if len(counts) > 1 else "model.safetensors"
        content = dict(
            pair
            for name, tensor in itertools.islice(tensors, count)
            for pair in _as_saved(model_type, name, tensor.cpu())
        )
        save_file(content, folder / file, metadata={"format": "pt"})
        places |= dict.fromkeys(content, file)
        del content
    if len(counts) > 1:
        write_json(folder / INDEX, {"metadata": {"total_size": ends[-1]}, "weight_map": dict(sorted(places.items()))})


def _as_saved(model_type: str, name: str, tensor: Tensor) -> Iterable[tuple[str, Tensor]]:
    keys = saved_keys(model_type, name, tensor)
    return zip(keys, saved_pieces(tensor, len(keys)), strict=True)
