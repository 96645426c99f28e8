"""Chooses the files of a repository. Only what is named here is ever uploaded."""

from collections.abc import Iterable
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
# Not the weights, which are checked against the config, and often lie on another disk.
_READ_FOR_UPLOAD = (
    "LICENSE",
    "README.md",
    "*config.json",
    "*.index.json",
    "*token*",
    "vocab*",
    "merges.txt",
    "*chat_template*",
    "*chat_templates/*",
)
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
    for each in filter(None, (source.base, source.adapter)):
        check_links(path for pattern in _READ_FOR_UPLOAD for path in Path(each).glob(pattern))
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


def check_links(paths: Iterable[Path]) -> None:
    """A link could bring any file of this machine onto the Hub. Those within the Hub's own cache are its layout."""
    for path in filter(Path.is_symlink, paths):
        folder, target = path.parent.resolve(), path.resolve()
        caches = [parent.parent.parent for parent in folder.parents if parent.name == "snapshots"]
        is_cached = "blobs" in target.parts and any(map(target.is_relative_to, caches))
        if not (is_cached or target.is_relative_to(folder)):
            raise PermissionError(
                f"{path} is a link to {target}, outside its folder. Put a copy there, if it is to be public."
            )
