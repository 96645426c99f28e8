"""Give a pretrained checkpoint, such as a Llama, Qwen or DeepSeek-V3, connections that keep its function."""

import argparse
import sys
from pathlib import Path

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id; it is only read")
    add("--output-dir", type=Path, required=True, metavar="O", help="a new or empty folder")
    add("--hc-kind", default="mhc", metavar="K", help="mhc (default), or any kind that starts as a plain residual")
    add("--hc-mult", type=options.count, default=4, metavar="N", help="streams (default: 4)")


def run(args: argparse.Namespace) -> None:
    from modeling_mhc.upgrade.on_disk import upgrade_checkpoint

    upgrade_checkpoint(args.model, args.output_dir.expanduser(), hc_kind=args.hc_kind, hc_mult=args.hc_mult)
    print(f"Saved to {args.output_dir}", file=sys.stderr)
