"""Train a model from random weights, or fine-tune a pretrained one."""

import argparse
from pathlib import Path

from . import options

_OTHER_KINDS = "hc, lite, identity, kronecker, single_pass, gated, depth_attention, embedding_skip"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Any field of the model's config, of the recipe or of TrainingArguments is a flag too: "
        "--learning-rate 1e-3 --num-hidden-layers 8 --global-batch-size 16 --bf16 --report-to tensorboard"
    )
    parser.set_defaults(other_flags=[])
    add = parser.add_argument
    add("--output-dir", metavar="O", help="the folder for the model, its checkpoints and metrics.jsonl")
    add("--config", type=Path, metavar="F.yaml", help="a YAML file of settings, which the flags override")
    add("--preset", metavar="P", help="model and recipe: tiny (default), deep, small, 3b, 9b, 27b or 3b-1t")
    add("--hc-kind", metavar="K", help=f"mhc (default), residual (the baseline), {_OTHER_KINDS} or your own")
    add("--data", action=options.Repeatable, metavar="D", help=options.DATA_HELP)
    add("--data-weights", action=options.Once, metavar="W,...", help="mix the --data in these proportions, as in 3,1")
    add("--eval-data", action=options.Once, metavar="D", help="the held-out text (default: a part of --data)")
    add("--document-masking", action="store_const", const=True, help="stop attention at the documents' boundaries")
    add(
        "--tokenizer",
        metavar="T",
        help="a folder or a Hub id (default: that of --model or the shards, or else one is trained)",
    )
    add("--model", metavar="M", help="fine-tune this model: ours, an upgraded one, or one such as DeepSeek-V4")
    add("--model-type", metavar="T", help="another family at the preset's size, such as llama (default: deepseek_v3)")
    add("--model-config", metavar="C", help="train this config from scratch: a config.json, a folder or a Hub id")
    add(
        "--max-steps",
        type=options.count,
        metavar="N",
        help="optimizer steps; the learning-rate schedule is scaled to fit (default: preset's)",
    )
    add("--save-steps", type=options.count, metavar="N", help="steps between checkpoints (default: preset's)")
    add("--seed", type=options.seed, metavar="S", help="the seed of the initialisation and the data order (default: 0)")
    add("--optim", metavar="O", help="muon, or one of Trainer's optimizers (default: AdamW)")
    for flag, weights in (("--embedding-lr-scale", "embedding"), ("--hc-lr-scale", "connections")):
        about = f"multiplies the learning rate of the {weights} (default: the recipe's)"
        add(flag, type=options.non_negative, action=options.Once, metavar="X", help=about)
    add("--num-mtp-layers", type=int, metavar="N", help="1 adds a multi-token prediction (MTP) block")
    add(
        "--mtp-loss-weight",
        type=options.non_negative,
        metavar="W",
        help="the weight of the MTP loss (default: 0.3, and 0.1 once the learning rate decays)",
    )
    add("--hc-stream-dtype", metavar="T", help="bfloat16 (default with --bf16), float32 (default otherwise) or float16")
    add("--stream-recompute", action="store_const", const=True, help="recompute the streams, to save memory")
    add("--dry-run", action="store_true", help="print parameters, tokens, FLOPs and memory, and train nothing")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument(
        "--resume", action="store_true", help="continue the run in O from its last complete checkpoint"
    )
    existing.add_argument("--overwrite", action="store_true", help="replace the run in O")
    spread = parser.add_argument_group("distributed training").add_argument
    spread("--expert-parallel-size", type=options.count, metavar="N", help="split the experts over N processes")
    spread("--pipeline-parallel-size", type=options.count, metavar="N", help="split the layers over N processes")
    spread("--num-processes", type=options.count, metavar="N", help="with --dry-run: plan for N processes")
    spread("--device-memory", type=options.positive, metavar="GB", help="with --dry-run: plan for GPUs of this size")
    spread("--mfu", type=options.share, metavar="X", help="with --dry-run: the assumed MFU (default: 0.3)")
    tune = parser.add_argument_group("fine-tuning a --model").add_argument
    tune("--lora", action="store_const", const=True, help="train LoRA and the connections, and save an adapter")
    tune("--lora-rank", type=options.count, metavar="R", help="the rank of --lora (default: 16)")
    tune("--connections-only", action="store_const", const=True, help="train the connections and nothing else")
    tune("--mtp-only", action="store_const", const=True, help="train multi-token prediction and nothing else")
    tune("--freeze-connections", action="store_const", const=True, help="leave the connections as they are")
    options.add_reading_flags(parser)


def run(args: argparse.Namespace) -> int:
    if (args.num_processes or args.device_memory or args.mfu) and not args.dry_run:
        raise ValueError(
            "--mfu, --num-processes and --device-memory are for --dry-run. A launcher starts the processes."
        )
    actions = ("resume", "overwrite", "dry_run", "num_processes", "device_memory", "mfu")
    settings = options.training_settings(args, actions)

    from mhc_training.config.cost.dry_run import Cluster
    from mhc_training.run import dry_run, train

    output_dir = Path(name).expanduser() if (name := settings.pop("output_dir", None)) else None
    if args.dry_run:
        cluster = Cluster(args.num_processes, args.device_memory and args.device_memory * 2**30, args.mfu)
        print(dry_run(settings, output_dir, resume=args.resume, cluster=cluster))
        return 0
    if output_dir is None:
        raise ValueError("--output-dir is required.")
    stopped_by = train(settings, output_dir, resume=args.resume, overwrite=args.overwrite)
    return 128 + stopped_by if stopped_by else 0
