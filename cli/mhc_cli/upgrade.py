"""Add hyper-connections to a pretrained Llama, Qwen, DeepSeek-V3 or similar model, without changing its logits."""

import argparse
import sys
from pathlib import Path
from typing import Any

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id; it is only read")
    add("--output-dir", type=Path, required=True, metavar="O", help="a new or empty folder")
    kinds = "mhc (default), or any kind that starts as a plain residual, which gated and depth_attention do not"
    add("--hc-kind", default="mhc", metavar="K", help=kinds)
    add("--hc-mult", type=options.count, default=4, metavar="N", help="the number of streams (default: 4)")
    add("--hc-options", default="{}", metavar="YAML", help="the options of a kind of your own, as in '{rank: 8}'")


def run(args: argparse.Namespace) -> None:
    from mhc_training.config.settings import parse_setting
    from modeling_mhc.upgrade.on_disk import upgrade_checkpoint

    folder = args.output_dir.expanduser()
    _, hc_options = parse_setting("hc_options", args.hc_options)
    fields = {"hc_kind": args.hc_kind, "hc_mult": args.hc_mult, "hc_options": hc_options}
    upgrade_checkpoint(args.model, folder, on_config=_say_what_is_lost, **fields)
    print(f"Saved to {args.output_dir}", file=sys.stderr)


def _say_what_is_lost(config: Any) -> None:
    from mhc_serving.export.limits import export_obstacle

    if reason := export_obstacle(config, "gguf"):
        print(
            f"The upgraded model will not run in llama.cpp or Ollama, since it cannot become GGUF: {reason}. "
            "It runs in Transformers, vLLM and mhc serve. The original is left as it is.",
            file=sys.stderr,
        )
