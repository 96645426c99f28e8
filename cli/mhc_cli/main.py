"""Parses the command line, and turns a user's mistake into one plain message."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from . import data, generate, train


def build_parser() -> argparse.ArgumentParser:
    # No abbreviations: a later flag could make one that scripts rely on ambiguous.
    parser = argparse.ArgumentParser(
        prog="mhc", description="Train and run DeepSeek-V3 models with mHC connections.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('mhc-transformers')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in (("train", train), ("data", data), ("generate", generate)):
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
    progress = logging.getLogger("mhc_training")
    progress.setLevel(logging.INFO)
    progress.handlers = [logging.StreamHandler()]
    try:
        return args.run(args) or 0
    except BrokenPipeError:  # The reader left, as `head` does. Python would fail again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, MemoryError, FloatingPointError) as error:
        print(f"mhc {args.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"\nmhc {args.command}: interrupted", file=sys.stderr)
        return 130
