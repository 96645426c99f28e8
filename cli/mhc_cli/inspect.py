"""Run text through a model, and report its gains, its mixing matrices and its use of streams and experts."""

import argparse
from functools import partial
from pathlib import Path

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id, of a model or an adapter with any residual design")
    add("--output-dir", type=Path, required=True, metavar="O", help="the folder for the report and its figures")
    add("--data", action=options.Repeatable, metavar="D", help=options.DATA_HELP)
    add("--max-tokens", type=options.count, default=4096, metavar="N", help="how much text to read (default: 4096)")
    options.add_device_flags(parser)
    options.add_reading_flags(parser)


def run(args: argparse.Namespace) -> None:
    from mhc_eval.reports.inspection import write_inspection
    from mhc_training.data.samples import sample_sequences

    source, folder = options.data_source(vars(args), args.output_dir), args.output_dir.expanduser()
    sample = partial(sample_sequences, source)
    print(write_inspection(args.model, sample, source.short_name, args.max_tokens, folder, args.device, args.dtype))
