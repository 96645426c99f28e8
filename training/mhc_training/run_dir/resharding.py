"""Reads a checkpoint of any layout into any other. Each process reads only what it will hold.

One process and DDP save whole files. The other layouts save a Distributed Checkpoint, as Accelerate lays it out.
"""

import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load
from torch.optim import Optimizer
from transformers.trainer import SCHEDULER_NAME

from modeling_mhc.io.formats.migrations import names_in_optimizer_file, schedule_state

from ..parallel.weights import fill_from_folder, own_part

_WEIGHT_SHARDS, _OPTIMIZER_SHARDS, _STATE = "pytorch_model_fsdp_0", "optimizer_0", "optimizer.state."


def is_from_split_run(checkpoint: Path) -> bool:
    return not (checkpoint / "optimizer.pt").exists()


def _read_shards(folder: Path, targets: dict[str, Any]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # This is expected with `no_dist`.
        load(targets, storage_reader=FileSystemReader(folder), no_dist=True)


def _read_whole(stored: dict[str, Tensor], targets: dict[str, Tensor]) -> None:
    for key, target in targets.items():
        part, box = own_part(target)
        part.copy_(stored[key][box])


def read_weights(checkpoint: Path, model: Any) -> None:
    is_adapter = isinstance(model, PeftModel)
    targets = get_peft_model_state_dict(model) if is_adapter else model.state_dict()
    if (checkpoint / _WEIGHT_SHARDS).is_dir():
        _read_shards(checkpoint / _WEIGHT_SHARDS, {"model": targets})
    elif is_adapter:
        _read_whole(load_file(checkpoint / "adapter_model.safetensors"), targets)
    else:
        fill_from_folder(model, checkpoint)
    if is_adapter:
        set_peft_model_state_dict(model, targets)


def read_optimizer(checkpoint: Path, optimizer: Optimizer, weights: dict[str, Tensor], all_names: list[str]) -> None:
    """Loads the optimizer. `weights` are this rank's, and `all_names` the whole model's, in the optimizer's order."""
    if in_shards := (checkpoint / _OPTIMIZER_SHARDS).is_dir():
        entries = FileSystemReader(checkpoint / _OPTIMIZER_SHARDS).read_metadata().state_dict_metadata
        stored: dict[str, Any] = {key: entry for key, entry in entries.items() if key.startswith(_STATE)}
    else:
        # FSDP2's optimizer.bin is keyed by parameter name, and a plain optimizer.pt by parameter index.
        path = checkpoint / ("optimizer.bin" if is_from_split_run(checkpoint) else "optimizer.pt")
        saved = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        names = names_in_optimizer_file(saved["param_groups"], all_names)
        stored = {
            f"{_STATE}{names[place] if isinstance(place, int) else place}.{key}": value
            for place, state in saved["state"].items()
            for key, value in state.items()
        }

    places, targets = {name: place for place, name in enumerate(weights)}, {}
    new_states: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, entry in stored.items():
        name, _, field = key.removeprefix(_STATE).rpartition(".")
        if name in weights:
            is_count = not (entry.size if in_shards else entry.shape)
            targets[key] = new_states[places[name]][field] = (
                torch.zeros(()) if is_count else torch.zeros_like(weights[name])
            )
    if in_shards:
        _read_shards(checkpoint / _OPTIMIZER_SHARDS, targets)
    else:
        _read_whole(stored, targets)
    optimizer.load_state_dict({"state": dict(new_states), "param_groups": optimizer.state_dict()["param_groups"]})


def read_schedule(checkpoint: Path, optimizer: Optimizer, schedule: Any) -> None:
    """Restores the learning-rate schedule, and gives each of the optimizer's groups its learning rate."""
    saved = torch.load(checkpoint / SCHEDULER_NAME, weights_only=True)
    schedule.load_state_dict(schedule_state(saved, optimizer.param_groups))
    for group, learning_rate in zip(optimizer.param_groups, schedule.get_last_lr(), strict=True):
        group["lr"] = learning_rate
