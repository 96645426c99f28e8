"""Runs one export. Every refusal that the config or the tokenizer calls for comes before the first write."""

import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from mhc_configuration.xing import XING
from modeling_mhc.io.lazy_weights import Weights, weights_on_disk
from modeling_mhc.io.loading import fetch, fetch_weights, is_local
from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.io.sizes import skeleton
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.io.weights import StoredWeights, untie_if_stored_apart
from modeling_mhc.precision import check_float16, dtype_name

from .drift import describe_drift, logits_of
from .gguf_file import GgufFile
from .gguf_tensors import as_llama_cpp_runs
from .gguf_tokenizer import add_tokenizer
from .limits import check_exportable
from .token_drift import LEADING_SPACE, first_difference, with_llama_cpps_spaces
from .xing_folder import as_xing_runs, write_xing

_SAMPLE_TOKENS = 256
_MAX_LOGIT_DRIFT = 5e-3  # If no logit moves by more than this, no token's probability moves by more than 1%.
_ADAPTING_STEPS = 20
_MTP_STREAMS_NOTES = (
    "The multi-token prediction block is left out: llama.cpp supports only a block trained with --mtp-form plain.",
    "The multi-token prediction block is kept, but engines can draft only with a block trained with --mtp-form plain.",
)


def export(
    name: str, target: str, dtype: str | None, output_dir: Path, sample: str, allows_drift: bool = False
) -> list[str]:
    """Exports a model, and returns the lines to print. Without a `dtype` the weights keep theirs."""
    source, output = ModelSource.find(name, adapter=None), OutputFolder(output_dir, f"export {target}")
    config = source.load_config()
    check_exportable(name, config, target)
    if target == XING:
        _check_xing_request(source, config, dtype, output)
    tokenizer, generation = source.load_tokenizer(), source.load_generation_config()
    weights = source.merged_weights(dtype) if source.adapter else _open_weights(source.base, config)
    config = weights.config  # An adapter may have resized the vocabulary, or untied the head.

    write: Callable[[Path], None]
    notes = [_MTP_STREAMS_NOTES[target == XING]] if config.mtp_form == "streams" else []
    if target == XING:
        exported, latent_norm_eps, saved = as_xing_runs(weights), None, output_dir
        cast = weights.cast(getattr(torch, dtype)) if dtype else weights
        stored, licence = as_xing_runs(cast), fetch(source.base, "config.json", "LICENSE") / "LICENSE"
        write = partial(write_xing, weights=cast, tokenizer=tokenizer, generation=generation, licence=licence)
    else:
        # llama.cpp's latent norms use rms_norm_eps, while those of Transformers always use 1e-6.
        exported, latent_norm_eps = as_llama_cpp_runs(weights), config.rms_norm_eps
        title = Path(name).resolve().name if is_local(name) else name
        dtype = dtype or dtype_name(weights.dtype if weights.dtype.itemsize == 2 else torch.float32)
        file = GgufFile(exported, dtype, title, source.fingerprint())
        file.add_sampling(generation)
        twin = add_tokenizer(file.writer, tokenizer, config, generation)
        notes += _compare_tokens(tokenizer, twin, sample, allows_drift)
        if dtype == "q8_0" and (wider := [key for key, kind in file.types.items() if kind.name == "F16"]):
            notes.append(
                f"{len(wider)} tensors such as {wider[0]} are float16, since q8_0 needs row lengths divisible by 32."
            )
        output.check_free([file.name])
        write, saved, stored = file.write, output_dir / file.name, file.as_stored()

    # Slice the ids here, since the tokenizer would keep a truncation setting and save it with the export.
    ids = tokenizer(sample, verbose=False).input_ids[: min(_SAMPLE_TOKENS, config.max_position_embeddings)]
    own, theirs = logits_of(weights, ids), logits_of(exported, ids, latent_norm_eps)
    notes.append(describe_drift(own, theirs, "the exported arithmetic"))
    if not (allows_drift or (own - theirs).abs().max() <= _MAX_LOGIT_DRIFT):
        raise ValueError(
            f"{notes[-1]} {_remedy(name, source, config, exported.config)}Pass --allow-drift to export it as it is."
        )
    # The user asked for this dtype, so its rounding error is reported but never refused.
    if dtype not in (None, "float32"):
        rounded = logits_of(stored, ids, latent_norm_eps)
        notes[-1] += " That does not include the rounding of the weights."
        notes.append(describe_drift(own, rounded, f"the export with its weights in {dtype}"))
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


def _open_weights(name: str, config: Any) -> Weights:
    untie_if_stored_apart(config, folder := fetch_weights(name))
    model = skeleton(config)
    return weights_on_disk(name, StoredWeights(folder, model), model)


def _compare_tokens(tokenizer: Any, twin: Tokenizer, sample: str, allows_drift: bool) -> list[str]:
    """Returns a note for each way in which llama.cpp will tokenise otherwise, or refuses it."""
    spaced = with_llama_cpps_spaces(tokenizer)
    notes = [] if spaced is None else [LEADING_SPACE]
    if difference := first_difference(tokenizer if spaced is None else spaced, twin, sample):
        if not allows_drift:
            raise ValueError(f"{difference} Pass --allow-drift to export it anyway.")
        notes.append(difference)
    return notes


def _remedy(name: str, source: ModelSource, config: Any, theirs: Any) -> str:
    form = ("hc_sinkhorn_order", "hc_eps_placement")
    changes = {key: getattr(theirs, key) for key in form if getattr(config, key) != getattr(theirs, key)}
    if source.adapter or not changes:
        return ""
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in changes.items())
    return (
        "The format uses a different form of Sinkhorn. To adapt the model, fine-tune it briefly on text like its "
        "training data: "
        f"`mhc train --model {shlex.quote(name)} {flags} --max-steps {_ADAPTING_STEPS} --data TEXT --output-dir NEW`. "
    )
