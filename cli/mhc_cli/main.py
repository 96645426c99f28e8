"""Parses the command line, and turns a user's mistake into one plain message."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from . import data, evaluate, generate, train


def build_parser() -> argparse.ArgumentParser:
    # No abbreviations: a later flag could make one that scripts rely on ambiguous.
    parser = argparse.ArgumentParser(
        prog="mhc", description="Train, run and score DeepSeek-V3 models with mHC connections.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('mhc-transformers')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in (("train", train), ("data", data), ("generate", generate), ("eval", evaluate)):
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args, unknown = parser.parse_known_args(argv)
    if unknown and "other_flags" not in args:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.other_flags = unknown
    for progress in map(logging.getLogger, ("mhc_training", "mhc_eval")):
        progress.setLevel(logging.INFO)
        progress.handlers, progress.propagate = [logging.StreamHandler()], False
    try:
        status: int = args.run(args) or 0
    except BrokenPipeError:  # The reader left, as `head` does. Python would fail again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        print(f"mhc {args.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"\nmhc {args.command}: interrupted", file=sys.stderr)
        return 130
    _leave_process_group()  # Not after an error, when it could wait for ever on processes that know of none.
    return status


def _leave_process_group() -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()
