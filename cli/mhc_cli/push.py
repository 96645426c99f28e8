"""Publish a model on the Hub in one commit, with its tokenizer, its code and a model card."""

import argparse
from pathlib import Path
from typing import Any

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="the folder of a model, or of an adapter, which is merged")
    add("repo_id", metavar="REPO_ID", help="OWNER/NAME, or NAME in your own account")
    add("--private", action="store_true", help="create the repository as private, and fail if it is already public")
    add("--dtype", choices=options.DTYPES, help="connections and routers stay float32 (default: the checkpoint's)")
    add("--revision", metavar="BRANCH", help="the branch to push to, which is made if it is new (default: main)")
    add("--dry-run", action="store_true", help="print the files and the model card, and upload nothing")
    add("--results", type=Path, metavar="O", help="mhc eval's folder (default: any in MODEL)")
    add("--stability", type=Path, metavar="O", help="mhc inspect's folder (default: any in MODEL)")
    add("--new-card", action="store_true", help="generate the model card even if you have a README")


def _find_exports(folder: Path, fingerprint: str, chat_template: Any) -> dict[str, Path]:
    if not (paths := [*sorted(folder.glob("*.gguf")), *sorted(folder.glob("[!.]*/*.gguf"))]):
        return {}
    from mhc_serving.export.gguf_file import exports_among  # It is imported late, since it needs an extra.

    return exports_among(paths, fingerprint, chat_template)


def run(args: argparse.Namespace) -> None:
    from mhc_eval.benchmarks.paper import BENCHMARKS
    from mhc_hub.publishing import Request, push

    names = "private", "dry_run", "results", "stability", "new_card", "dtype", "revision"
    flags = {name: getattr(args, name) for name in names}
    print(push(Request(args.model.expanduser(), args.repo_id, BENCHMARKS, _find_exports, **flags)))
