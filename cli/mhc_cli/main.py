"""Parses the command line, and turns a user's mistake into one plain message."""

import argparse
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from . import compare, data, evaluate, export, generate, inspect, push, serve, tokenize, train, upgrade
from .out_of_memory import explaining_out_of_memory
from .plugins import run_plugins

_DEBUG_HELP = "show the traceback of an error"
_EXTRAS = {  # By the module that is missing.
    **dict.fromkeys(["fastapi", "pydantic", "uvicorn"], "serve"),
    **dict.fromkeys(["matplotlib", "scipy"], "reports"),
    **dict.fromkeys(["sentencepiece", "google"], "xing"),
    "gguf": "export",
    "lz4": "lz4",
    "vllm": "vllm",
}
_COMMANDS = {
    "train": train,
    "data": data,
    "tokenize": tokenize,
    "generate": generate,
    "eval": evaluate,
    "inspect": inspect,
    "compare": compare,
    "upgrade": upgrade,
    "export": export,
    "serve": serve,
    "push": push,
}


def build_parser() -> argparse.ArgumentParser:
    # No abbreviations: a later flag could make one that scripts rely on ambiguous.
    parser = argparse.ArgumentParser(
        prog="mhc", description="Train, study and share models with mHC connections.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('mhc-transformers')}")
    plugin: Any = {"action": "append", "default": [], "metavar": "FILE"}
    parser.add_argument("--plugin", **plugin, help="Python to run first, to register a kind; before or after COMMAND")
    parser.add_argument("--debug", action="store_true", help=_DEBUG_HELP)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
        command.add_argument("--plugin", **plugin, dest="later_plugin", help="Python to run first, to register a kind")
        # With a value it is Trainer's setting of that name.
        kind: Any = (
            {"action": "store_true"} if command.get_default("other_flags") is None else {"nargs": "?", "const": True}
        )
        command.add_argument("--debug", **kind, default=argparse.SUPPRESS, help=_DEBUG_HELP)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, unknown = parser.parse_known_args(argv)
    if unknown and "other_flags" not in args:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.other_flags = unknown
    for progress in map(logging.getLogger, ("mhc_training", "mhc_eval", "mhc_hub", "mhc_serving")):
        progress.setLevel(logging.INFO)
        progress.handlers, progress.propagate = [logging.StreamHandler()], False
    if args.command not in ("data", "upgrade"):
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()  # That of loading and saving. Training keeps its own.
    try:
        run_plugins([*args.plugin, *args.later_plugin])
        with explaining_out_of_memory(args.command):
            status: int = args.run(args) or 0
    except BrokenPipeError:  # The reader left, as `head` does. Python would fail again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except ModuleNotFoundError as error:
        extra = _EXTRAS.get(str(error.name).partition(".")[0])
        advice = f'. In your clone of mhc-transformers: pip install ".[{extra}]"' if extra else ""
        return _fail(args, f"mhc {args.command}: error: {error}{advice}", status=1)
    except (ValueError, OSError, MemoryError, FloatingPointError, ImportError) as error:
        return _fail(args, f"mhc {args.command}: error: {error}", status=1)
    except Exception as error:  # Its text alone may be a bare key, or nothing.
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        return _fail(args, f"mhc {args.command}: error: {cause} (--debug shows where)", status=1)
    except KeyboardInterrupt:
        return _fail(args, f"\nmhc {args.command}: interrupted", status=130)
    _leave_process_group()  # Not after an error, when it could wait for ever on processes that know of none.
    return status


def _fail(args: argparse.Namespace, message: str, status: int) -> int:
    if args.debug is True:
        traceback.print_exc()
    print(message, file=sys.stderr)
    return status


def _leave_process_group() -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()
