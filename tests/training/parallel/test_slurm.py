"""The shipped batch script, with stand-ins for SLURM's two commands."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import ROOT, free_port
from support.runs import record, rows, train_command

SRUN = """
[ "$1" = --kill-on-bad-exit=1 ] && [ -n "$TRITON_CACHE_DIR" ] && shift
for task in 0 1; do SLURM_PROCID=$task SLURM_LOCALID=$task "$@" & tasks+=($!); done
until [ -s "$METRICS" ] || ! kill -0 "${tasks[0]}"; do sleep 0.05; done
kill -USR1 "${tasks[@]}"
wait "${tasks[0]}"
wait "${tasks[1]}"
"""
SCONTROL = 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "scontrol $*"; fi'


@pytest.mark.slow
def test_it_saves_and_requeues_before_its_time_ends(tmp_path):
    for name, text in {"srun": SRUN, "scontrol": SCONTROL}.items():
        (tmp_path / name).write_text("#!/bin/bash\n" + text)
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_JOB_ID": "7", "MASTER_PORT": str(free_port())}
    job |= {"PATH": os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])}
    job |= {"METRICS": str(tmp_path / "run/metrics.jsonl")}
    flags = *train_command(tmp_path, max_steps=1000, num_experts_per_tok=2)[1:], "--expert-parallel-size", "2"
    command = "bash", ROOT / "examples/launch/27b.slurm", *flags
    done = subprocess.run(command, env=os.environ | job, capture_output=True, text=True, timeout=500)
    assert "scontrol requeue 7" in done.stdout, done.stderr
    assert "2 processes (experts over 2, FSDP2)" in done.stderr
    assert record(tmp_path / "run")["preset"] == "27b"
    assert (tmp_path / f"run/checkpoint-{rows(tmp_path / 'run')[-1]['step']}/manifest.json").exists()
