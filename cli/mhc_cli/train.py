"""Train a tokenizer and a model on the State of the Union addresses."""

import argparse
from pathlib import Path

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output-dir", type=Path, required=True, metavar="O", help="for the model, the tokenizer and metrics.jsonl"
    )
    parser.add_argument("--preset", default="tiny", metavar="P", help="tiny (default), small, 3b, 9b, 27b or 3b-1t")
    parser.add_argument("--hc-kind", default="mhc", metavar="K", help="mhc (default), or residual for the baseline")
    parser.add_argument(
        "--max-steps", type=options.count, metavar="N", help="optimizer steps; the schedule follows (default: preset's)"
    )
    parser.add_argument(
        "--seed", type=options.seed, default=0, metavar="S", help="of weights and data order (default: 0)"
    )
    parser.add_argument(
        "--stream-recompute", action="store_true", help="rebuild the streams in the backward pass, to save memory"
    )


def run(args: argparse.Namespace) -> None:
    from transformers.utils.logging import disable_progress_bar

    from mhc_configuration import MHCDeepseekV3Config
    from mhc_training.corpus import state_of_the_union
    from mhc_training.recipe import RECIPES
    from mhc_training.run import train

    disable_progress_bar()  # That of saving. Training keeps its own.
    config = MHCDeepseekV3Config.from_preset(args.preset, hc_kind=args.hc_kind)
    recipe = RECIPES[args.preset].with_steps(args.max_steps) if args.max_steps else RECIPES[args.preset]
    train(config, recipe, state_of_the_union(), args.output_dir, seed=args.seed, stream_recompute=args.stream_recompute)
