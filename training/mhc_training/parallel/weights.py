"""Fills and saves a model of which each process holds a part. No process has more than one module or file in full."""

import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from mhc_configuration.hc_fields import ModelConfig
from modeling_mhc.hf_compat import initialise
from modeling_mhc.io.loading import load_model
from modeling_mhc.io.sizes import skeleton
from modeling_mhc.io.weights import Named, StoredWeights
from modeling_mhc.processes import on_rank_0
from modeling_mhc.upgrade.fused.families import is_released

_PEFT_WRAPPERS = re.compile(r"^base_model\.model\.|base_layer\.|modules_to_save\.default\.|original_module\.")


def own_part(tensor: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
    """Returns this rank's shard of a tensor, and where that lies in the whole."""
    if not isinstance(tensor, DTensor):
        return tensor.detach(), tuple(slice(0, size) for size in tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()
    box = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
    return tensor.to_local().detach(), box


def fill(model: nn.Module, values: Iterable[tuple[str, Tensor]]) -> None:
    """Fills this rank's shards from whole tensors, of which some may be another stage's."""
    targets = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    for name, value in values:
        if name in targets:
            part, box = own_part(targets[name])
            part.copy_(value.detach()[box])


def initial_weights(config: ModelConfig) -> Named:
    """Yields the initial weights that `from_config` would draw now, one module at a time."""
    model = skeleton(config)
    # Follow `from_config`'s order, which initialises the decoder before it builds the head.
    for prefix, part in model.named_children():
        # Constructing the MTP blocks does not advance the global random state.
        for module in () if prefix == "mtp" else part.modules():
            if isinstance(module, nn.Linear | nn.Embedding) and "make_initial_values" not in vars(module):
                # Repeat the random draws of these modules' constructors. Those inside a connection draw nothing.
                module.to_empty(device="cpu").reset_parameters()
                module.to_empty(device="meta")
        yield from _initialised(model, prefix)


def _initialised(model: Any, child: str) -> Named:
    for name, module in model.get_submodule(child).named_modules(prefix=child):
        initialise(model, module.to_empty(device="cpu", recurse=False))
        yield from module.named_parameters(name, recurse=False)
        module.to_empty(device="meta", recurse=False)


def initial_buffers(config: ModelConfig) -> Named:
    """Returns the initial buffers. A checkpoint lacks some, such as the rotary frequencies."""
    model = skeleton(config)
    for prefix, module in model.named_modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.empty_like(buffer, device="cpu"))
            initialise(model, module)
            yield from module.named_buffers(prefix, recurse=False)


def initial_adapters(config: ModelConfig, add_adapters: Callable[[Any], nn.Module]) -> Named:
    """Returns the initial adapters. PEFT puts them on the base's device, so its weights get CPU placeholders."""
    model = skeleton(config)
    model.load_state_dict(
        {key: torch.zeros(()).expand_as(each) for key, each in model.state_dict().items()}, assign=True
    )
    return ((name, weight) for name, weight in add_adapters(model).named_parameters() if ".lora_" in name)


def fill_from_folder(model: Any, folder: Path) -> None:
    """Reads this process's part of each weight of a `save_pretrained` folder. Any adapters stay as they are."""
    if is_released(model.config.model_type):
        _fill_from_rank_0(model, folder)
        return
    stored = StoredWeights(folder, model)
    blocks = range(getattr(model.config, "num_mtp_layers", 0))
    if new := tuple(f"mtp.{depth}." for depth in blocks if f"mtp.{depth}.enorm.weight" not in stored.headers):
        fill(model, _initialised(skeleton(model.config), "mtp"))
    for name, target in model.state_dict().items():
        part, box = own_part(target)
        if ".lora_" not in name and not name.startswith(new) and part.numel():
            stored.read_into(part, _PEFT_WRAPPERS.sub("", name), target, box)


def _fill_from_rank_0(model: Any, folder: Path) -> None:
    """Loads the model on rank 0, and sends each weight. Only Transformers knows how its own families are stored."""
    loaded: dict[str, Tensor] = {}
    on_rank_0(lambda: loaded.update(load_model(str(folder), keeps_towers=True, dtype="auto").state_dict()))
    for name, target in model.state_dict().items():
        if ".lora_" in name:
            continue
        part, box = own_part(target)
        whole = torch.empty(target.shape, dtype=target.dtype, device=PartialState().device)
        if loaded:
            whole.copy_(loaded[_PEFT_WRAPPERS.sub("", name)])
        if dist.is_initialized():
            dist.broadcast(whole, src=0)
        part.copy_(whole[box])


def gather(model: nn.Module, shapes: dict[str, Tensor], pipeline: DeviceMesh, device: torch.device) -> Named:
    """Yields each of `shapes` in full, in turn. All ranks must iterate together."""
    held, group = model.state_dict(), pipeline.get_group()
    keys_by_row: list[Any] = [None] * pipeline.size()
    dist.all_gather_object(keys_by_row, set(held), group=group)
    for name, shape in shapes.items():
        tensor = held[name].to(device) if name in held else torch.empty_like(shape, device=device)
        tensor = tensor.full_tensor().contiguous() if isinstance(tensor, DTensor) else tensor
        dist.broadcast(tensor, group=group, group_src=next(row for row, keys in enumerate(keys_by_row) if name in keys))
        yield name, tensor
