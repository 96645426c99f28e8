"""Write a corpus as token shards, which mhc train takes as its --data. Run it again to resume."""

import argparse
import os
from pathlib import Path

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="*", metavar="D", help=options.DATA_HELP)
    add("--tokenizer", required=True, metavar="T", help="a folder or a Hub id")
    add("--output-dir", type=Path, required=True, metavar="O", help="the folder for the shards and their tokenizer")
    add("--workers", type=options.count, metavar="N", help="threads that tokenise (default: one for each core)")
    options.add_reading_flags(parser)


def run(args: argparse.Namespace) -> None:
    output_dir = args.output_dir.expanduser()
    source = options.data_source(vars(args) | {"data": args.data or None}, output_dir)

    from mhc_training.tokenizing import write_shards

    # A batch job may be limited to a few of its machine's cores.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    write_shards(source, args.tokenizer, output_dir, args.workers or cores)
