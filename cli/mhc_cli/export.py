"""Write a DeepSeek-V3 model with mHC for llama.cpp, or for the engines that run Xing4.0."""

import argparse
from pathlib import Path

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model or an adapter, as a folder or a Hub id; an adapter is merged")
    add(
        "--format",
        required=True,
        type=str.lower,
        choices=("gguf", "xing4_0"),
        help="gguf writes one file, and xing4_0 a Transformers folder",
    )
    add(
        "--dtype",
        type=str.lower,
        choices=(*options.DTYPES, "q8_0"),
        help="connections and routers stay float32; q8_0 is for gguf (default: the checkpoint's)",
    )
    add("--allow-drift", action="store_true", help="export even if the logits or the token ids would differ")
    add("--output-dir", type=Path, required=True, metavar="O", help="the folder to write to; for gguf, it may be MODEL")


def run(args: argparse.Namespace) -> None:
    from mhc_serving.export.exporting import export

    sample = next(iter(options.data_source({}).documents()))
    print(
        "\n".join(export(args.model, args.format, args.dtype, args.output_dir.expanduser(), sample, args.allow_drift))
    )
