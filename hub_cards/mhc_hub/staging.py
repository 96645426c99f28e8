"""Chooses the files of a repository. Only what is named here is ever uploaded."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mhc_configuration.hc_fields import ConnectionFields
from modeling_mhc.io.lazy_weights import Weights, weights_on_disk
from modeling_mhc.io.loading import GENERATION_CONFIG
from modeling_mhc.io.sizes import saved_auto_class, skeleton
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.io.weights import StoredWeights, check_weights, find_shards, untie_if_stored_apart
from modeling_mhc.precision import check_float16

# These files are checked for symbolic links. The weights are not: they often link to another disk, and are checked
# against the config instead.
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


class Staged(NamedTuple):
    files: dict[str, Path]  # The keys are paths in the repository.
    model: Any  # This is a skeleton, with no weights.
    auto_class: str
    cast_to: str | None


def stage(source: ModelSource, scratch: Path, dtype: str | None) -> Staged:
    """Stages the files to upload. The config, code and tokenizer are written again, and the weights only if needed."""
    config, repo = source.load_config(), scratch / "repo"
    if not issubclass(type(config), ConnectionFields):
        raise ValueError(
            f"{source.base} is a {config.model_type} model, not an mhc-transformers model. See mhc upgrade."
        )
    new_dtype = getattr(torch, dtype) if dtype else None
    check_float16(new_dtype, config.rms_norm_eps)
    for each in filter(None, (source.base, source.adapter)):
        check_links(path for pattern in _READ_FOR_UPLOAD for path in Path(each).glob(pattern))
    source.load_tokenizer().save_pretrained(repo)
    generation = source.load_generation_config()

    folder = Path(source.adapter or source.base)
    kept, old_dtype = [folder / "LICENSE"], config.dtype
    if source.adapter:  # The adapter is merged, since its base model may exist only on this machine.
        weights: Weights | None = source.merged_weights(dtype)
        generation.to_json_file(repo / GENERATION_CONFIG)
    else:
        untie_if_stored_apart(config, folder)
        weights = _weights_to_write(source.base, config, is_cast=new_dtype is not None)
        kept.append(folder / GENERATION_CONFIG)
    if weights is not None:
        config = weights.config
        config.dtype = new_dtype or weights.dtype
        weights.cast(config.dtype).save(repo)
    else:
        first, *others = find_shards(folder)
        index = folder / f"{first.name.partition('-')[0]}{first.suffix}.index.json"
        kept += [first, *others, *[index] * ("-" in first.name)]
    # Training can leave this flag on, and the model then fails on a padded batch.
    if getattr(config, "output_router_logits", False):
        config.output_router_logits = False
    config.save_pretrained(repo)
    written = {path.relative_to(repo).as_posix(): path for path in repo.rglob("*.*")}
    files = {path.name: path for path in kept if path.is_file()} | written
    auto_class = saved_auto_class(config)
    return Staged(files, skeleton(config, auto_class), auto_class.__name__, dtype if new_dtype != old_dtype else None)


def _weights_to_write(name: str, config: Any, is_cast: bool) -> Weights | None:
    """Checks a folder's weights against its config. Returns None if its files can be uploaded as they are."""
    model = skeleton(config, saved_auto_class(config))
    stored = StoredWeights(Path(name), model)
    check_weights(name, stored.headers, model, skip=lambda key: False)
    return weights_on_disk(name, stored, model) if is_cast or stored.renamed else None


def check_links(paths: Iterable[Path]) -> None:
    """Refuses a symbolic link that could upload any file of this machine. Links within the Hub's cache are allowed."""
    for path in filter(Path.is_symlink, paths):
        folder, target = path.parent.resolve(), path.resolve()
        caches = [parent.parent.parent for parent in folder.parents if parent.name == "snapshots"]
        is_cached = "blobs" in target.parts and any(map(target.is_relative_to, caches))
        if not (is_cached or target.is_relative_to(folder)):
            raise PermissionError(
                f"{path} is a link to {target}, outside its folder. To upload that file, replace the link with a copy."
            )
