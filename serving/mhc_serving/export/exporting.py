"""One whole export. Every refusal that the config or the tokenizer calls for comes before the first write."""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mhc_configuration.xing import XING
from modeling_mhc.io.lazy_weights import Weights, weights_in_memory, weights_on_disk
from modeling_mhc.io.loading import fetch, is_local, load_config, load_generation_config
from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.io.sizes import skeleton
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.io.weights import StoredWeights
from modeling_mhc.precision import check_float16

from .drift import describe_drift, logits_of
from .gguf_file import GgufFile
from .gguf_tensors import as_llama_cpp_runs
from .gguf_tokenizer import add_tokenizer
from .limits import check_exportable
from .token_drift import first_difference
from .xing_folder import CARRIED_FILES, as_xing_runs, write_xing

_SAMPLE_TOKENS = 256
_MOST_DRIFT = 5e-3  # Of a logit. That moves a token's probability by at most 1%.
_ADAPTING_STEPS = 20
_STREAMS_BLOCK = (
    "The multi-token prediction block is left out: llama.cpp takes only one that was trained with --mtp-form plain.",
    "The multi-token prediction block is kept, but engines draft only with one that was trained with --mtp-form plain.",
)


def export(
    name: str, target: str, dtype: str | None, output_dir: Path, sample: str, allows_drift: bool = False
) -> list[str]:
    """Returns the lines to print. Without a `dtype` the weights keep theirs."""
    source, output = ModelSource.find(name, adapter=None), OutputFolder(output_dir, f"export {target}")
    config = load_config(source.base)
    check_exportable(name, config, target)
    if target == XING:
        _check_xing_request(source, config, dtype, output)
    tokenizer = source.load_tokenizer()
    weights = _open_weights(source, config, dtype)

    write: Callable[[Path], None]
    notes = [_STREAMS_BLOCK[target == XING]] if config.mtp_form == "streams" else []
    if target == XING:
        exported, latent_norm_eps, saved = as_xing_runs(weights), None, output_dir
        cast = weights.cast(getattr(torch, dtype)) if dtype else weights
        write = partial(write_xing, weights=cast, tokenizer=tokenizer, source=fetch(source.base, *CARRIED_FILES))
    else:
        exported, latent_norm_eps = as_llama_cpp_runs(weights), config.rms_norm_eps  # Transformers' is always 1e-6.
        title = Path(name).resolve().name if is_local(name) else name
        file = GgufFile(exported, dtype or str(weights.dtype).removeprefix("torch."), title, source.fingerprint())
        twin = add_tokenizer(file.writer, tokenizer, config, load_generation_config(source.base))
        if difference := first_difference(tokenizer, twin, sample):
            if not allows_drift:
                raise ValueError(f"{difference} Pass --allow-drift to export it all the same.")
            notes.append(difference)
        if dtype == "q8_0" and (wider := [key for key, kind in file.types.items() if kind.name == "F16"]):
            notes.append(f"{len(wider)} tensors such as {wider[0]} are float16, since q8_0 needs rows of 32 numbers.")
        output.check_free([file.name])
        write, saved = file.write, output_dir / file.name

    ids = tokenizer(sample, truncation=True, max_length=min(_SAMPLE_TOKENS, config.max_position_embeddings)).input_ids
    own, theirs = logits_of(weights, ids), logits_of(exported, ids, latent_norm_eps)
    notes.append(describe_drift(own, theirs))
    if not (allows_drift or (own - theirs).abs().max() <= _MOST_DRIFT):
        raise ValueError(
            f"{notes[-1]} {_remedy(name, source, config, exported.config)}Pass --allow-drift to export it as it is."
        )
    with output.locked():
        output.publish(write, replacing=output.files if target == XING else ())
    return [*notes, f"Saved to {saved}"]


def _check_xing_request(source: ModelSource, config: Any, dtype: str | None, output: OutputFolder) -> None:
    if dtype == "q8_0":
        raise ValueError("--dtype q8_0 is for --format gguf.")
    if output.path.resolve() in [Path(each).resolve() for each in (source.base, source.adapter) if each]:
        raise ValueError("--output-dir is the model's own folder, which an export never overwrites. Choose another.")
    check_float16(getattr(torch, dtype) if dtype else None, config.rms_norm_eps)
    output.check_free(["config.json"])


def _open_weights(source: ModelSource, config: Any, dtype: str | None) -> Weights:
    if source.adapter:
        model, _ = source.load(torch.device("cpu"), "float32" if dtype == "float32" else "auto")
        return weights_in_memory(model.merge_and_unload())
    folder, model = fetch(source.base, "model*.safetensors*"), skeleton(config)
    return weights_on_disk(source.base, StoredWeights(folder, model), model)


def _remedy(name: str, source: ModelSource, config: Any, theirs: Any) -> str:
    form = ("hc_sinkhorn_order", "hc_eps_placement")
    changes = {key: getattr(theirs, key) for key in form if getattr(config, key) != getattr(theirs, key)}
    if source.adapter or not changes:
        return ""
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in changes.items())
    return (
        "Its form of Sinkhorn is not the export's. A short run on text like its own adapts it: "
        f"`mhc train --model {shlex.quote(name)} {flags} --max-steps {_ADAPTING_STEPS} --data TEXT --output-dir NEW`. "
    )
