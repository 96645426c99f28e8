"""Turns a stock checkpoint into one with connections that computes the same function, one shard at a time."""

import copy
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.modeling_utils import load_state_dict

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.hc_fields import describes
from mhc_configuration.mtp import with_mtp_fields_from_weights
from mhc_configuration.upgraded import CONFIGS

from ..base import initial_values_of
from ..connections.base import is_connection_weight
from ..io.loading import (
    GENERATION_CONFIG,
    check_is_model,
    fetch,
    fetch_weights,
    has_tokenizer,
    is_local,
    load_generation_config,
    load_tokenizer,
    pinned,
    repo_and_revision,
)
from ..io.output_folder import OutputFolder
from ..io.sizes import saved_auto_class, skeleton
from ..io.storage import write_json
from ..io.weights import INDEX, Shards, check_weights, find_shards, own_key, untie_if_stored_apart
from ..layers.trial import check_upgrade
from .fused.families import is_released

_logger = logging.getLogger("modeling_mhc")
_CARRIED_FILES = (GENERATION_CONFIG, "LICENSE")


def upgrade_checkpoint(
    name: str, output_dir: Path, on_config: Callable[[Any], None] | None = None, **fields: Any
) -> None:
    """Upgrades `name`, a folder or a Hub id, with these `hc_` fields. Every refusal comes before the first write.

    `on_config` gets the upgraded config before any weights are downloaded.
    """
    output = OutputFolder(output_dir, "model")
    _check_output_dir(name, output)
    name = pinned(name)  # Pin the commit, since the repository may change during a long download.
    source = fetch(name, "config.json", *_CARRIED_FILES)
    check_is_model(source)
    config = upgraded_config(name, fields)
    if on_config:
        on_config(config)
    if (source / GENERATION_CONFIG).is_file():
        load_generation_config(str(source))  # This raises if the file is damaged, so that it is not copied.

    shards = find_shards(fetch_weights(name))
    untie_if_stored_apart(config, source)
    model = skeleton(config, saved_auto_class(config))
    config.architectures = [type(model).__name__]
    connections = dict(_connection_weights(model))
    found = {own_key(config, key): weight for weights in shards.values() for key, weight in weights.items()}
    for key, weight in found.items():
        if not weight.is_floating_point() or weight.itemsize < 2:
            raise ValueError(f"{name} is quantised: {key} is {weight.dtype}. Upgrade an unquantised copy.")
    used = check_weights(name, found, model, skip=is_connection_weight)
    if unused := sorted(found.keys() - used):
        _logger.warning(f"Leaving out {len(unused):,} weights that Transformers does not use, such as {unused[0]}.")
    tokenizer = _tokenizer_of(name)

    def save(folder: Path) -> None:
        config.save_pretrained(folder)
        names = {key: own_key(config, key) for weights in shards.values() for key in weights}
        _write_weights(folder, shards, {key: new for key, new in names.items() if new in used}, connections)
        for file in _CARRIED_FILES:
            if (source / file).is_file():
                shutil.copyfile(source / file, folder / file)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)

    with output.locked():
        _check_output_dir(name, output)  # Check again, since the download may have taken hours.
        output.publish(save, replacing=output.files)


def _check_output_dir(name: str, output: OutputFolder) -> None:
    if is_local(name) and output.path.resolve().is_relative_to(Path(name).resolve()):
        raise ValueError(f"--output-dir is within {name}, which an upgrade never touches. Choose another.")
    is_unfinished = (
        INDEX in output.files and not (output.path / "config.json").exists() and "run.json" not in output.files
    )
    for path in output.path.glob("[!.]*"):
        if not (is_unfinished and path.name in output.files):
            raise FileExistsError(f"{output.path} already holds {path.name}. Choose another --output-dir.")


def read_config(name: str) -> dict[str, Any]:
    """Reads the config of a folder or a Hub id, or the file itself."""
    if not (path := Path(name) if Path(name).is_file() else fetch(name, "config.json") / "config.json").is_file():
        raise FileNotFoundError(f"{name} is not a model folder: it has no config.json.")
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def upgraded_config(name: str, fields: dict[str, Any]) -> Any:
    """Returns the config that an upgrade with these `hc_` fields would give, or refuses the upgrade."""
    if is_released(model_type := str((stock := read_config(name)).get("model_type"))):
        raise ValueError(
            f"{name} already has hyper-connections, or another residual design of its own, as every {model_type} has. "
            "mhc train --model, inspect, eval and generate take it as it is."
        )
    if "hc_mult" in stock:
        raise ValueError(f"{name} already has hyper-connections.")
    repo, revision = repo_and_revision(name)
    if describes(stock, MHCDeepseekV3Config):
        stock = with_mtp_fields_from_weights(stock, repo, {"revision": revision})
    config = with_connections(name, stock, fields | {"mhc_upgraded_from": "" if is_local(name) else repo})
    check_upgrade(config)
    return config


def with_connections(name: str, stock: dict[str, Any], fields: dict[str, Any]) -> Any:
    if not (config_class := next((each for each in CONFIGS.values() if describes(stock, each)), None)):
        known = ", ".join(model_type.removeprefix("mhc_") for model_type in CONFIGS)
        if "model_type" not in stock:
            raise ValueError(f"The config.json of {name} is damaged: it lacks model_type.")
        raise ValueError(f"{name} is of another architecture: {stock.get('model_type')}, and not one of {known}.")
    if stock.get("model_type") == "mistral" and "layer_types" in stock:
        raise ValueError(f"{name} is of another architecture: with layer_types, Transformers reads it as ministral.")
    if quantisation := stock.get("quantization_config"):
        method = quantisation.get("quant_method", "an unnamed method")
        raise ValueError(f"{name} is quantised with {method}, which cannot be trained. Upgrade an unquantised copy.")
    stock.pop("auto_map", None)
    try:
        # Load without `fields` first, to tell errors in the file from errors in `fields`.
        config_class.from_dict(copy.deepcopy(stock))
    except ValueError as error:
        raise ValueError(f"The config.json of {name} cannot be loaded: {error}") from None
    return config_class.from_dict(stock | fields)


def _connection_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    for prefix, module in model.named_modules():
        if is_connection_weight(prefix):
            for name, value in (initial_values_of(module.to_empty(device="cpu"), exact=True) or {}).items():
                yield f"{prefix}.{name}", value.detach()


def _tokenizer_of(name: str) -> Any | None:
    """Loads the tokenizer. It is saved again and not copied, because the model type helps to choose its class."""
    if has_tokenizer(name):
        return load_tokenizer(name)
    _logger.warning(f"The upgraded model will have no tokenizer, since {name} has none.")
    return None


def _write_weights(folder: Path, shards: Shards, used: dict[str, str], connections: dict[str, Tensor]) -> None:
    """Writes the shards and their index. `used` has each kept key's new name."""
    sources = [path for path, weights in shards.items() if used.keys() & weights.keys()]
    count = len(sources) + bool(connections)
    files = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    places, size = dict.fromkeys(connections, files[-1]), sum(value.nbytes for value in connections.values())
    for source, file in zip(sources, files, strict=False):
        kept = {key: used[key] for key in shards[source] if key in used}
        if source.suffix == ".safetensors" and list(kept.values()) == list(shards[source]):
            shutil.copyfile(source, folder / file)
        else:
            # Clone the tensors, since a pickle's tied weights share memory, which safetensors refuses.
            tensors = load_state_dict(source)
            packed = {kept[key]: tensors[key].clone(memory_format=torch.contiguous_format) for key in kept}
            save_file(packed, folder / file, metadata={"format": "pt"})
            del tensors, packed
        places |= dict.fromkeys(kept.values(), file)
        size += sum(shards[source][key].nbytes for key in kept)
    if connections:
        save_file(connections, folder / files[-1], metadata={"format": "pt"})
    write_json(folder / INDEX, {"metadata": {"total_size": size}, "weight_map": dict(sorted(places.items()))})
