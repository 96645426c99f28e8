"""The memory that `--dry-run` predicts, beside the run's peak resident memory: python benchmarks/dry_run.py"""

import os
import re
import subprocess
import sys
import tempfile

from timing import print_table

SHORT = "--max-steps 2 --warmup-steps 1 --max-eval-sequences 2"
WIDE = "--preset 3b --num-hidden-layers 2 --vocab-size 8192 --sequence-length 1024 --global-batch-size 2"
PIPELINE = "--preset small --sequence-length 512 --global-batch-size 16 --per-device-train-batch-size 2"
TWO_PROCESSES = "-m torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1"
FSDP2 = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
RUNS: dict[str, tuple[str, str, dict[str, str]]] = {  # Each value is (launcher, flags, environment).
    "`tiny`": ("", "--preset tiny", {}),
    "`small`, 4 x 1024 tokens": ("", "--preset small --global-batch-size 4", {}),
    "`small`, checkpointed": ("", "--preset small --global-batch-size 4 --activation-checkpointing", {}),
    "`small`, `--bf16`, 2 x 256 tokens": ("", "--preset small --global-batch-size 2 --sequence-length 256 --bf16", {}),
    "`3b`'s widths": ("", WIDE, {}),
    "`3b`'s widths, DDP": (TWO_PROCESSES, WIDE, {}),
    "`3b`'s widths, FSDP2": (TWO_PROCESSES, WIDE, FSDP2),
    "`3b`'s widths, experts over 2": (TWO_PROCESSES, f"{WIDE} --expert-parallel-size 2", {}),
    "`small`, 16 x 512 tokens, a pipeline of 2": (TWO_PROCESSES, f"{PIPELINE} --pipeline-parallel-size 2", {}),
}


def predicted_and_measured(launcher: str, flags: str, environment: dict[str, str]) -> tuple[float, float]:
    """Returns both peaks in GiB. With several processes, each is the largest process's."""
    command = [sys.executable, *f"{launcher} -m mhc_cli train --use-cpu {SHORT} {flags}".split()]
    options = {"env": os.environ | environment, "stderr": subprocess.DEVNULL}
    report = subprocess.check_output([*command, "--dry-run"], text=True, **options)
    with tempfile.TemporaryDirectory() as folder:
        _, status, usage = os.wait4(subprocess.Popen([*command, "--output-dir", folder], **options).pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    return float(re.findall(r"about ([\d.]+) GiB", report)[0]), usage.ru_maxrss / 2**20


if __name__ == "__main__":
    rows = []
    for name, run in RUNS.items():
        predicted, measured = predicted_and_measured(*run)
        rows.append((name, f"{predicted:.2f}", f"{measured:.2f}", f"{predicted / measured - 1:+.0%}"))
        print(*rows[-1], file=sys.stderr)
    print_table("Peak memory of two steps on a CPU, in GiB", ("Run", "`--dry-run`", "Measured", "Error"), rows)
