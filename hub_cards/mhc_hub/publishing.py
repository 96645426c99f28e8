"""Pushes a model to the Hub. Every check that needs no Hub comes before the first request."""

import json
import logging
import re
import tempfile
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any
from unittest import mock

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx, validate_repo_id  # type: ignore[attr-defined]

from mhc_configuration.remote_code.files import MODEL_FILE, SOURCE_FILE
from modeling_mhc.io.formats import FILE_LIST
from modeling_mhc.io.output_folder import RECORD, read_record
from modeling_mhc.io.sources import ModelSource

from .cards import FIGURE, Benchmarks, is_generated, model_card
from .evidence import gather_evidence
from .staging import check_links, stage

_logger = logging.getLogger("mhc_hub")
_README = "README.md"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# Transformers would load these in place of the new weights, or along with the new config and tokenizer.
_LOADED_FIRST = {
    *("model.safetensors", "model.safetensors.index.json", "adapter_config.json", "generation_config.json"),
    *("chat_template.jinja", "special_tokens_map.json", "added_tokens.json"),
}


@dataclass(frozen=True)
class Request:
    folder: Path
    repo_id: str
    benchmarks: Benchmarks
    # This takes a folder, the model's fingerprint and its chat template, and returns the matching GGUF files.
    find_exports: Callable[[Path, str, Any], dict[str, Path]]
    private: bool = False
    dry_run: bool = False
    results: Path | None = None
    stability: Path | None = None
    new_card: bool = False
    dtype: str | None = None
    revision: str | None = None


def push(request: Request) -> str:
    """Returns the commit's address, or what a dry run would upload."""
    # A dry run must stay offline even if an adapter's base is on the Hub. This is the only switch that all the loading
    # libraries obey.
    with mock.patch.object(constants, "HF_HUB_OFFLINE", request.dry_run or constants.HF_HUB_OFFLINE):
        return _push(request)


def _push(request: Request) -> str:
    try:
        validate_repo_id(request.repo_id)
    except HFValidationError as error:
        raise ValueError(f"REPO_ID is not valid. {error}") from None
    if (revision := request.revision) is not None and not re.fullmatch(r"\w[\w./-]*", revision):
        raise ValueError(f"--revision must be a branch name of letters, digits and . _ - /; got {revision!r}.")
    if not request.folder.is_dir():
        raise FileNotFoundError(f"{request.folder} is not a folder.")
    if not (token := get_token()) and not request.dry_run:
        raise PermissionError("There is no Hub token. Run `hf auth login`, or set HF_TOKEN to a write token.")
    source = ModelSource.find(str(request.folder), adapter=None)
    fingerprint = source.fingerprint()
    evidence = gather_evidence(request.folder, fingerprint, request.results, request.stability)
    exports = request.find_exports(request.folder, fingerprint, source.load_tokenizer().chat_template)
    check_links(filter(None, [evidence.figure, *exports.values()]))

    with tempfile.TemporaryDirectory(prefix="mhc-push-") as scratch:
        staged = stage(source, Path(scratch), request.dtype)
        if SOURCE_FILE in staged.files:
            _logger.info(
                f"The push includes {SOURCE_FILE}, the whole file of your connection {staged.model.config.hc_kind!r}, "
                "which is registered with include_source=True."
            )
        staged.files.update(exports)
        files = staged.files | ({FIGURE: evidence.figure} if evidence.figure else {})
        own_readme = None if request.new_card else _own_readme(request.folder)

        def readme(repo_id: str) -> bytes:
            return own_readme or model_card(repo_id, revision, staged, evidence, request.benchmarks).encode()

        if request.dry_run:
            return _preview(request.repo_id, files, readme(request.repo_id))
        with _explaining_failures(request.repo_id, str(token)):
            api = HfApi()
            repo_id, present = _open_repo(api, request)

            def download(name: str) -> Path:
                return Path(api.hf_hub_download(repo_id, name, revision=revision, cache_dir=scratch))

            uploads: dict[str, Path | bytes] = {**files, _README: readme(repo_id)}
            if _README in present and not (own_readme or request.new_card or _is_replaceable(download(_README))):
                _logger.info(f"Keeping the hand-written or edited README of {repo_id}. --new-card replaces it.")
                del uploads[_README]
            ours = _earlier_files(download, present, uploads.keys())
            for name in sorted(present & (uploads.keys() | _LOADED_FIRST) - ours - {_README, "LICENSE"}):
                raise FileExistsError(
                    f"{repo_id} holds {name}, which mhc push did not upload. Remove it, or choose another repository."
                )
            stale, pushed = sorted(ours & present - uploads.keys()), sorted(uploads.keys() - {_README, "LICENSE"})
            uploads[RECORD] = json.dumps(FILE_LIST.stamped({"files": {"push": dict.fromkeys(pushed)}})).encode()
            changes: list[Any] = [*starmap(CommitOperationAdd, uploads.items()), *map(CommitOperationDelete, stale)]
            return str(
                api.create_commit(repo_id, changes, commit_message="Upload the model", revision=revision).commit_url
            )


def _preview(repo_id: str, files: dict[str, Path], readme: bytes) -> str:
    sizes = {name: path.stat().st_size for name, path in files.items()} | {_README: len(readme)}
    listing = [f"{size:>15,}  {name}" for name, size in sorted(sizes.items())]
    return "\n".join([f"Would push to {repo_id} (sizes in bytes):", *listing, "", readme.decode(errors="replace")])


def _open_repo(api: HfApi, request: Request) -> tuple[str, set[str]]:
    """Returns the repository's id, with its owner, and its files."""
    repo_id = api.create_repo(request.repo_id, private=request.private or None, exist_ok=True).repo_id
    remote = api.model_info(repo_id)
    if request.private and remote.private is False:
        raise PermissionError(f"{repo_id} exists and is public. Make it private on the Hub, or drop --private.")
    if request.revision:
        if not request.revision.startswith("refs/pr/"):
            api.create_branch(repo_id, branch=request.revision, exist_ok=True)
        remote = api.model_info(repo_id, revision=request.revision)
    return repo_id, {file.rfilename for file in remote.siblings or ()}


def _earlier_files(download: Callable[[str], Path], present: set[str], uploads: Set[str]) -> set[str]:
    if RECORD in present:
        return set(read_record(download(RECORD)).get("push", ()))
    if MODEL_FILE not in present:
        return set()
    # The model's own `push_to_hub` writes no file list, so its upload is recognised by our modeling file.
    return {name for name in present if name in uploads or name == SOURCE_FILE or _WEIGHTS.fullmatch(name)}


def _own_readme(folder: Path) -> bytes | None:
    if not (path := folder / _README).is_file():
        return None
    text = (content := path.read_bytes()).decode(errors="replace")
    # PEFT's placeholder card is never uploaded, since it names the base model's local path.
    is_pefts_blank_form = "\n- PEFT " in text and "<!-- Provide a quick summary" in text
    if is_generated(text) or is_pefts_blank_form:
        _logger.info(f"{path} was generated automatically, so a new model card is uploaded in its place.")
        return None
    _logger.info(f"Using {path} as the model card. Pass --new-card to generate one instead.")
    return content


def _is_replaceable(readme: Path) -> bool:
    return is_generated(readme.read_bytes().decode(errors="replace"))


@contextmanager
def _explaining_failures(repo_id: str, token: str) -> Iterator[None]:
    """Rewrites the Hub's errors with the token removed and no cause chained, since a server or client may quote it."""

    def quoted(text: object) -> str:
        return " ".join(str(text).replace(token, "***").replace(repr(token)[1:-1], "***").split())[:300]

    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        advice = {
            401: " The token is not valid: run `hf auth login`.",
            403: " The token needs write access to this repository.",
            429: " You have hit the Hub's rate limit: wait, and run the command again.",
        }
        reason = quoted(error.server_message or error.response.reason_phrase).rstrip(".")
        raise OSError(f"The Hub refused the push to {repo_id} ({status}: {reason}).{advice.get(status, '')}") from None
    except OfflineModeIsEnabled:
        raise OSError("HF_HUB_OFFLINE is set, so nothing can be pushed. Unset it.") from None
    except (httpx.TransportError, ConnectionError, RuntimeError) as error:  # Uploads of large files raise RuntimeError.
        raise OSError(
            f"The connection to the Hub failed ({quoted(error)}). A push is one commit, so {repo_id} holds all of it "
            "or none. Run the command again."
        ) from None
