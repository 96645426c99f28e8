"""Chooses the files of a repository. Only what is named here is ever uploaded."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from mhc_configuration.hc_fields import ConnectionFields
from modeling_mhc.io.lazy_weights import weights_on_disk
from modeling_mhc.io.loading import load_config
from modeling_mhc.io.sizes import skeleton
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.io.weights import StoredWeights, check_weights, find_shards
from modeling_mhc.precision import check_float16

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
_HEADS = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


class Staged(NamedTuple):
    files: dict[str, Path]  # By their place in the repository.
    model: Any  # With no weights.
    auto_class: str
    cast_to: str | None


def stage(source: ModelSource, scratch: Path, dtype: str | None) -> Staged:
    """The config, the code and the tokenizer are written anew, by this release. The weights only if they must be."""
    config, folder = load_config(source.base), Path(source.base)
    if not issubclass(type(config), ConnectionFields):
        raise ValueError(f"{source.base} is a {config.model_type} model, not one of ours. See mhc upgrade.")
    new_dtype = getattr(torch, dtype) if dtype else None
    check_float16(new_dtype, config.rms_norm_eps)
    for each in filter(None, (source.base, source.adapter)):
        check_links(path for pattern in _READ_FOR_UPLOAD for path in Path(each).glob(pattern))
    source.load_tokenizer().save_pretrained(scratch / "repo")
    if source.adapter:  # Its base may be on no machine but this one.
        source.load(torch.device("cpu"), "auto")[0].merge_and_unload().save_pretrained(folder := scratch / "merged")

    saved_class = (getattr(config, "architectures", None) or [_HEADS[0]])[0]
    auto_class = "AutoModel" + next((head for head in _HEADS if saved_class.endswith(head)), "")
    model = skeleton(config, getattr(transformers, auto_class))
    stored = StoredWeights(folder, model)
    check_weights(source.base, stored.headers, model, skip=lambda key: False)
    kept, is_cast = [folder / name for name in _BESIDE_THE_WEIGHTS], False
    if new_dtype or stored.renamed:
        weights = weights_on_disk(source.base, stored, model)
        config.dtype, is_cast = new_dtype or weights.dtype, new_dtype not in (None, weights.dtype)
        weights.cast(config.dtype).save(scratch / "repo")
    else:
        first, *others = find_shards(folder)
        index = folder / f"{first.name.partition('-')[0]}{first.suffix}.index.json"
        kept += [first, *others, *[index] * ("-" in first.name)]
    if getattr(config, "output_router_logits", False):  # Left on by training, it fails on a padded batch.
        config.output_router_logits = False
    config.save_pretrained(scratch / "repo")
    written = {path.relative_to(scratch / "repo").as_posix(): path for path in (scratch / "repo").rglob("*.*")}
    files = {path.name: path for path in kept if path.is_file()} | written
    return Staged(files, model, auto_class, dtype if is_cast else None)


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
