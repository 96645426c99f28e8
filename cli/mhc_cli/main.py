"""Parses the command line, and runs the command."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from . import compare, data, evaluate, export, generate, inspect, push, serve, tokenize, train, upgrade
from .plugins import run_plugins
from .running import run_command

_DEBUG_HELP = "show a traceback for every error, even one about bad input"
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
    # Abbreviated flags are off, since a new flag could make an abbreviation in a user's script ambiguous.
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
        # With a value, --debug is passed on as Trainer's `debug` setting.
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

    def with_plugins() -> int | None:
        args.plugins = run_plugins([*args.plugin, *args.later_plugin])
        status: int | None = args.run(args)
        return status

    return run_command(args.command, args.debug is True, with_plugins)
