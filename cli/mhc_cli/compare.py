"""Train several kinds of connection with the same data and settings, and compare them. Run it again to resume."""

import argparse
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from . import options
from .running import run_job_of_study

if TYPE_CHECKING:
    from mhc_training.study.launchers.base import Launcher

_GRID = ("kinds", "presets", "seeds", "learning_rates", "tuning_seeds", "max_steps", "arms", "vary")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The settings of mhc train are flags here too, and reach every run: --optim muon"
    parser.set_defaults(other_flags=[])
    add = parser.add_argument
    add("--output-dir", metavar="O", help="the folder for the runs, report.html, results.csv and the figures")
    kinds = (
        "the connections to compare; the baseline is residual if listed, or else the first (default: residual,hc,mhc)"
    )
    add("--kinds", type=options.names, action=options.Repeatable, metavar="K,...", help=kinds)
    add("--model", metavar="M", help="fine-tune this stock model with each kind, in place of training from scratch")
    add("--lora", action="store_const", const=True, help="with --model: train LoRA and the connections")
    vary = "sweep a setting for each of --kinds, which then defaults to residual,mhc; repeat it for every combination"
    add("--vary", action="append", metavar="SETTING=A,B", help=vary)
    add(
        "--arms",
        type=Path,
        action=options.Once,
        metavar="F.yaml",
        help="a YAML file of named sets of settings to compare",
    )
    add(
        "--presets",
        type=options.names,
        action=options.Repeatable,
        metavar="P,...",
        help="the model sizes (default: tiny)",
    )
    add("--seeds", type=options.count, metavar="N", help="the number of seeds, from 0 up (default: 3)")
    rates = "try each of these, and compare the kinds each at its best (default: the recipe's)"
    add("--learning-rates", type=options.several(options.positive), action=options.Once, metavar="R,...", help=rates)
    tuning = (
        "choose the learning rates on this many extra seeds, and widen the grid while the best is at its edge "
        "(default: 0, or 1 with --model and no learning rate)"
    )
    add("--tuning-seeds", type=options.count, metavar="N", help=tuning)
    steps = "one or more run lengths (default: 150 for tiny and deep, one epoch with --model, else the preset's)"
    add("--max-steps", type=options.several(options.count), metavar="N,...", help=steps)
    jobs = "train this many runs at once, each in its own process, on its own GPU or else sharing the CPU"
    add("--jobs", type=options.count, metavar="N", help=jobs)
    slurm = "submit the runs as a SLURM job array, with these options of sbatch, as in partition=gpu,time=4:00:00"
    add("--slurm", action=options.Once, metavar="KEY=VALUE,...", help=slurm)
    add("--dry-run", action="store_true", help="list the runs with their time and disk, and train nothing")
    add("--config", type=Path, metavar="F.yaml", help="a YAML file of settings, which the flags override")
    add("--data", action=options.Repeatable, metavar="D", help=options.DATA_HELP)
    options.add_reading_flags(parser)


def run(args: argparse.Namespace) -> int:
    settings = options.training_settings(args, actions=(*_GRID, "dry_run", "jobs", "slurm"))
    if not (settings.get("output_dir") or args.dry_run):
        raise ValueError("--output-dir is required.")
    folder = Path(settings.pop("output_dir", None) or "no study").expanduser()

    from mhc_eval.reports.comparison import comparison_folder, write_comparison
    from mhc_training.data.samples import sample_sequences
    from mhc_training.study.running import Study

    report = comparison_folder(folder)
    study = Study(folder, settings, _launcher(args), **{key: getattr(args, key) for key in _GRID})
    if args.dry_run:
        print(study.dry_run())
        return 0
    if stopped_by := study.train():
        return 128 + stopped_by
    if study.is_main_process:
        source = options.data_source(study.settings, folder)
        print(write_comparison(study.results(), partial(sample_sequences, source), report))
    return 0


def _launcher(args: argparse.Namespace) -> "Launcher":
    from mhc_training.study.launchers.base import InThisProcess
    from mhc_training.study.launchers.local import LocalProcesses

    as_command = partial(run_job_of_study, args.plugins, args.debug is True)
    if args.slurm is not None:
        from mhc_training.study.launchers.slurm import SlurmArrays

        return SlurmArrays(args.slurm, args.jobs, as_command)
    return LocalProcesses(args.jobs, as_command) if args.jobs else InThisProcess()
