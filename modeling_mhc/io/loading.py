"""Loads what a command names, a folder or a Hub id, and says plainly what is wrong with it."""

import hashlib
import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from accelerate.utils import patch_environment
from huggingface_hub import constants, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from transformers import (
    AutoConfig,
    AutoModel,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.hc_fields import plain_model_type
from mhc_configuration.kinds import UnregisteredKindError
from mhc_configuration.migrations import holds_extracted_code
from mhc_configuration.mtp import foreign_prefixes, named_blocks
from mhc_configuration.remote_code.files import SOURCE_FILE, entry_file
from mhc_configuration.upgraded import CONFIGS
from mhc_configuration.xing import XING

from . import xing_tokenizer
from .damage import cause_of, check_text_files
from .sizes import language_model_class, skeleton
from .weights import find_shards, has_weights, unmapped_slices

GENERATION_CONFIG = "generation_config.json"
_TOKENIZER_FILES = ("tokenizer*", "vocab*")
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
# With no vocabulary file, a class such as LlamaTokenizer builds a vocabulary of only its few special tokens.
_PLACEHOLDER_TOKENS = 8
_HUB_ANSWERS = {
    401: "the token is not valid, or the name is wrong or private. `hf auth login` sets a token.",
    403: "the token has no access to this repository.",
    429: "the rate limit was reached. Wait, or log in for a higher one.",
}


def is_local(name: str) -> bool:
    """Returns whether a name is a local path. A Hub id has at most one slash, and its owner is no folder here."""
    path = Path(name)
    in_local_folder = len(path.parts) == 2 and path.parent.is_dir()
    return path.exists() or len(path.parts) > 2 or name.startswith((".", "/", "~")) or in_local_folder


def repo_and_revision(name: str) -> tuple[str, str | None]:
    """Splits `owner/name@revision`, which names one version of a Hub model."""
    repo, _, revision = (name, "", "") if is_local(name) else name.partition("@")
    return repo, revision or None


def pinned(name: str, file: str = "config.json") -> str:
    """Returns a Hub id with the commit that it means now. Offline, that is the one that was last fetched."""
    if is_local(name):
        return name
    repo, revision = repo_and_revision(name)
    with naming(name):
        return f"{repo}@{Path(hf_hub_download(repo, file, revision=revision)).parent.name}"


def place_of(name: str) -> str:
    """Returns a hash that tells folders apart without revealing their paths."""
    return hashlib.sha256(os.fsencode(Path(name).resolve())).hexdigest()[:6]


def short_name(name: str) -> str:
    """Returns a name without its parent folders, for files that are made to be shared."""
    path = Path(name)
    if not (path.anchor or name.startswith("~") or ".." in path.parts):
        return name
    parts = Path(os.path.normpath(path.absolute())).parts
    return "/".join(parts[-2 if parts[-1].startswith("checkpoint-") else -1 :])


def _read(read: Callable[..., Any], name: str, file: str | None = None, /, **options: Any) -> Any:
    repo, revision = repo_and_revision(name)
    with naming(name, file):
        return read(repo, **options, **{"revision": revision} if revision else {})


def hub_refusal(error: BaseException | None) -> str | None:
    """Returns what the Hub's answer means, if the error came of one that the user can act on."""
    while error is not None:
        if isinstance(error, HfHubHTTPError) and error.response.status_code in _HUB_ANSWERS:
            return f"The Hub answered {error.response.status_code}: {_HUB_ANSWERS[error.response.status_code]}"
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def naming(name: str, file: str | None = None) -> Iterator[None]:
    """Adds to a library's error the file or the answer that it came of. If only one `file` is read, it is to blame."""
    try:
        yield
    except (UnregisteredKindError, ImportError, MemoryError):
        raise
    except Exception as error:  # `tokenizers` raises a bare `Exception`.
        if folder := _folder_on_disk(name):
            check_text_files(folder)
        if not is_local(name) and isinstance(error, OSError | HFValidationError):
            cause = hub_refusal(error) or str(error).partition("\n")[0]
            if constants.HF_HUB_OFFLINE:
                cause = "It is not in the cache, and this run is offline."
            raise OSError(f"{name} is not a local folder, and it could not be loaded from the Hub: {cause}") from error
        if file:
            raise ValueError(f"{Path(name, file)} cannot be loaded: {cause_of(error)}") from error
        raise


def _folder_on_disk(name: str) -> Path | None:
    """Returns the folder itself, or the cache's copy of what has been fetched of a Hub id. It contacts no one."""
    if is_local(name):
        return Path(name)
    repo, revision = repo_and_revision(name)
    for file in ("config.json", "tokenizer_config.json", "tokenizer.json"):
        with suppress(HFValidationError):
            if isinstance(path := try_to_load_from_cache(repo, file, revision=revision), str):
                return Path(path).parent
    return None


def fetch(name: str, *patterns: str) -> Path:
    """Returns the folder itself, or the cache's copy of those files of a Hub id that match."""
    if is_local(name):
        return Path(name)
    return Path(_read(snapshot_download, name, allow_patterns=list(patterns)))


def fetch_weights(name: str) -> Path:
    folder = fetch(name, "model*.safetensors*")
    return folder if any(folder.glob("model*.safetensors")) else fetch(name, "pytorch_model*.bin*")


def _stored_config(name: str) -> dict[str, Any]:
    if is_local(name):
        check_is_model(Path(name))
    return dict(_read(PreTrainedConfig.get_config_dict, name, "config.json")[0])


def check_is_model(folder: Path) -> None:
    """Refuses a folder with no config, or with an adapter, which Transformers applies and the weights files lack."""
    if (folder / "adapter_config.json").is_file():
        if has_weights(folder):
            raise ValueError(f"{folder} holds both a model and an adapter. Move adapter_* to a folder of their own.")
        raise ValueError(f"{folder} is an adapter, and not a whole model. Merge it with PEFT's merge_and_unload().")
    if not (folder / "config.json").is_file():
        wanted = "adapter_config.json" if any(folder.glob("adapter_model.*")) else "config.json"
        raise FileNotFoundError(f"{folder} is not a model folder: it has no {wanted}.")


def load_config(name: str) -> Any:
    """Loads a config, also Xing4.0's. We do not register that type, so that users can still ask for its remote code."""
    stored = _stored_config(name)
    model_type = plain_model_type(stored)
    reader: Any = MHCDeepseekV3Config if model_type == XING else CONFIGS.get(model_type, AutoConfig)
    options = {"trust_remote_code": False} if reader is AutoConfig else {}
    try:
        return _read(reader.from_pretrained, name, "config.json", **options)
    except UnregisteredKindError as error:
        advice = "" if "mhc_connection" in stored else " Pass the file that registers it as --plugin."
        if code := _saved_code(name, model_type):
            advice = f" To run the model's own code, read it and pass --plugin {shlex.quote(str(code))}"
        raise UnregisteredKindError(f"{name}: {error}{advice}") from None


def _saved_code(name: str, model_type: str) -> Path | None:
    """Returns the model's file that registers its kind, if it has one."""
    folder = fetch(name, SOURCE_FILE, entry_file(model_type))
    source, entry = folder / SOURCE_FILE, folder / entry_file(model_type)
    if source.is_file():
        return source
    return entry if entry.is_file() and holds_extracted_code(entry.read_text(encoding="utf-8")) else None


def load_model(
    name: str, needs_head: bool = True, keeps_towers: bool = False, maps_files: bool = True, **options: Any
) -> Any:
    """Loads a causal language model, with every weight from the checkpoint. Without `needs_head`, any model will do.

    `keeps_towers` is as in `language_model_class`. Without `maps_files`, the files are read one weight at a time.
    """
    config, stored, has_own_config = load_config(name), _stored_config(name), "config" in options
    if (auto_class := language_model_class(config, keeps_towers)) is None:
        if needs_head:
            raise ValueError(f"{name} is of the type {config.model_type}, which has no head for generating text.")
        auto_class = AutoModel
    if stored.get("model_type") == XING or "mhc_connection" in stored:  # AutoConfig may not know these model types.
        options = {"config": config} | options
    # The caller's config may differ from the checkpoint only in its multi-token prediction blocks.
    blocks, wanted = (getattr(each, "num_mtp_layers", 0) or 0 for each in (config, options.get("config", config)))
    added = tuple(f"mtp.{depth}." for depth in range(blocks, wanted))
    left_out = "mtp.", *foreign_prefixes(stored.get("num_hidden_layers", 0), named_blocks(stored))
    options |= {"num_mtp_layers": wanted} if added else {}
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True, "trust_remote_code": False}
    try:
        if maps_files or not _can_read_unmapped(name, config, stored):
            model, report = _read(auto_class.from_pretrained, name, **options)
        else:
            model, report = _read_unmapped(auto_class, name, **{"config": config} | options)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        is_download_failure = isinstance(error, OSError) and not is_local(name)
        if not is_download_failure and (folder := _folder_on_disk(name)):
            find_shards(folder)  # This raises an error that names any missing or damaged file.
        raise
    if (folder := _folder_on_disk(name)) and (folder / GENERATION_CONFIG).is_file():
        # Transformers silently ignores a damaged generation config, and so loses its end tokens. This call raises.
        load_generation_config(str(folder))
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(added)):
        raise ValueError(f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}.")
    if mismatched := sorted(key for key, *_ in report["mismatched_keys"]):
        raise ValueError(f"{name} has weights of another shape than the config gives, such as {mismatched[0]}.")
    if has_own_config and (unused := sorted(key for key in report["unexpected_keys"] if not key.startswith(left_out))):
        raise ValueError(f"{name} has {len(unused)} weights that these settings would drop, such as {unused[0]}.")
    return model


def _can_read_unmapped(name: str, config: Any, stored: dict[str, Any]) -> bool:
    """Returns False where the files themselves are needed: for quantisers, Xing4.0's layout, or an unknown dtype."""
    is_foreign = isinstance(config, MHCDeepseekV3Config) and "mhc_format_version" not in stored
    if is_foreign or stored.get("quantization_config") or config.dtype is None:
        return False
    return any(fetch_weights(name).glob("model*.safetensors"))


def _read_unmapped(auto_class: Any, name: str, config: Any, **options: Any) -> Any:
    """Reads weights without mmap. Transformers maps the files, so all that it casts or stacks is in memory twice."""
    shell = skeleton(config, auto_class)
    # Transformers' loader threads would read all the experts into memory before stacking them.
    with unmapped_slices(fetch_weights(name)) as slices, patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"):
        model, report = type(shell).from_pretrained(None, config=shell.config, state_dict=slices, **options)
    model.name_or_path = model.config.name_or_path = repo_and_revision(name)[0]
    if model.can_generate():
        model.generation_config = load_generation_config(name)
    return model, report


def load_generation_config(name: str) -> GenerationConfig:
    if ((folder := fetch(name, GENERATION_CONFIG)) / GENERATION_CONFIG).is_file():
        return cast(GenerationConfig, _read(GenerationConfig.from_pretrained, str(folder), GENERATION_CONFIG))
    return GenerationConfig.from_model_config(load_config(name))


def end_tokens(*owners: Any) -> list[int]:
    """Returns the end tokens of configs and tokenizers, each of which may have none, one or several."""
    given = [owner.eos_token_id for owner in owners]
    ends = [end for each in given for end in (each if isinstance(each, list) else [each]) if end is not None]
    return list(dict.fromkeys(ends))


def has_tokenizer(name: str) -> bool:
    folder = fetch(name, *_TOKENIZER_FILES)
    return any(file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern))


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    if is_local(name) and not has_tokenizer(name):
        raise FileNotFoundError(f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    settings = _read(get_tokenizer_config, name, "tokenizer_config.json")
    if isinstance(settings, dict) and settings.get("tokenizer_class") == "Xing4_0Tokenizer":
        folder = fetch(name, *xing_tokenizer.FILES)
        with naming(str(folder), "tokenizer.model"):
            return xing_tokenizer.load_xing_tokenizer(folder)
    repo, revision = repo_and_revision(name)
    try:
        tokenizer = AutoTokenizer.from_pretrained(repo, revision=revision, trust_remote_code=False)
    except Exception as error:
        is_download_failure = isinstance(error, OSError) and not is_local(name)
        file = None if is_download_failure else _vocabulary_file(name)
        with naming(name, file):
            raise
    if tokenizer.vocab_size <= _PLACEHOLDER_TOKENS:
        _vocabulary_file(name)
    has_settings = any(not key.startswith("_") for key in settings)  # Transformers 5.17 adds a key of its own.
    if not has_settings and not tokenizer.all_special_tokens:
        raise ValueError(f"The tokenizer_config.json of {name}, which names the special tokens, is missing or empty.")
    return cast(PreTrainedTokenizerBase, tokenizer)


def _vocabulary_file(name: str) -> str:
    """Returns the name of the file that the tokens are read from, or says that there is none."""
    if folder := _folder_on_disk(name):
        check_text_files(folder)
        for file in _VOCABULARY_FILES:
            if (folder / file).is_file():
                return file
    raise FileNotFoundError(f"{name} lacks tokenizer.json, which holds the tokenizer's vocabulary.")
