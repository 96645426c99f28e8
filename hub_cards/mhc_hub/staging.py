"""Chooses the files of a repository. Only what is named here is ever uploaded."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from mhc_configuration.hc_fields import ConnectionFields
from modeling_mhc.io.loading import load_config
from modeling_mhc.io.sizes import skeleton
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.io.weights import check_weights, find_shards

_BESIDE_THE_WEIGHTS = ("generation_config.json", "LICENSE")
_HEADS = ("ForCausalLM", "ForSequenceClassification")


class Staged(NamedTuple):
    files: dict[str, Path]  # By their place in the repository.
    model: Any  # With no weights.
    auto_class: str


def stage(source: ModelSource, scratch: Path) -> Staged:
    """The weights stay where they are. The config, the code and the tokenizer are written anew, by this release."""
    config, folder = load_config(source.base), Path(source.base)
    if not isinstance(config, ConnectionFields):
        raise ValueError(f"{source.base} is a {config.model_type} model, not one of ours. See mhc upgrade.")
    source.load_tokenizer().save_pretrained(scratch / "repo")
    if source.adapter:  # Its base may be on no machine but this one.
        source.load(torch.device("cpu"), "auto")[0].merge_and_unload().save_pretrained(folder := scratch / "merged")
    config.save_pretrained(scratch / "repo")

    saved_class = (getattr(config, "architectures", None) or [_HEADS[0]])[0]
    auto_class = "AutoModel" + next((head for head in _HEADS if saved_class.endswith(head)), "")
    model, shards = skeleton(config, getattr(transformers, auto_class)), find_shards(folder)
    found = {key: weight for weights in shards.values() for key, weight in weights.items()}
    check_weights(source.base, found, model, skip=lambda key: False)

    first = next(iter(shards))
    index = [f"{first.name.partition('-')[0]}{first.suffix}.index.json"] * ("-" in first.name)
    beside = [path for name in (*index, *_BESIDE_THE_WEIGHTS) if (path := folder / name).is_file()]
    written = {path.relative_to(scratch / "repo").as_posix(): path for path in (scratch / "repo").rglob("*.*")}
    return Staged({path.name: path for path in (*shards, *beside)} | written, model, auto_class)
