"""`mhc compare --jobs`, and the order in which any launcher gets a study's runs."""

import os
import signal
import time

import psutil
import pytest
import torch
from transformers import Trainer

from mhc_cli.main import main
from mhc_training.study.grid import Grid, Run, Variant
from mhc_training.study.launchers.local import slots_for
from mhc_training.study.outcomes import is_over
from support.processes import ROOT, ranks
from support.runs import in_children, snapshot, weights
from support.studies import compare_command, fault, rows_by_run, summary_of

PAIR = "--kinds", "residual,mhc", "--seeds", 1


@pytest.fixture(autouse=True)
def _undo_the_plugins(monkeypatch, only_built_in_kinds, quick_reports):
    monkeypatch.setattr(Trainer, "training_step", Trainer.training_step)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)


def test_a_run_is_ready_once_its_own_arms_learning_rate_is_known():
    def losses_of(runs):
        (run,) = runs
        return [abs(run.variant.learning_rate - 2)] if run.variant.arm == "fast" else []

    ready = Grid(["slow", "fast"], ["tiny"], 1, [1, 2, 4], None, 1).runs(None, losses_of)
    reported = {run: is_ready for run, is_ready in ready.items() if run.seed == 0}
    assert reported == {Run(Variant("tiny", "slow", None, 1), 0): False, Run(Variant("tiny", "fast", None, 2), 0): True}
    assert [is_ready for run, is_ready in ready.items() if run.seed] == [True] * 6


@pytest.mark.parametrize(
    ("visible", "gpus"), [(None, ["0", "1"]), ("5, 3,7", ["5", "3"]), ("GPU-a,GPU-b,7", ["GPU-a", "GPU-b"])]
)
def test_each_job_has_a_gpu_of_its_own_and_a_share_of_the_cores(monkeypatch, visible, gpus):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 7)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    slots = slots_for(2, torch.device("cuda:0"))
    assert [(slot["CUDA_VISIBLE_DEVICES"], slot["OMP_NUM_THREADS"]) for slot in slots] == [(gpu, "3") for gpu in gpus]
    with pytest.raises(ValueError, match="--jobs 4 needs a GPU for each run, and this process can use 3"):
        slots_for(4, torch.device("cuda:0"))


@pytest.mark.parametrize(("threads", "policy"), [(4, None), (8, "PASSIVE")])
def test_on_a_cpu_each_job_sums_in_the_order_of_a_serial_run(monkeypatch, threads, policy):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    slots = slots_for(2, torch.device("cpu"))
    assert [(slot["OMP_NUM_THREADS"], slot.get("OMP_WAIT_POLICY")) for slot in slots] == [(str(threads), policy)] * 2


def test_too_many_jobs_are_refused_before_any_run(tmp_path, refusal):
    assert "needs a CPU core for each run" in refusal(*compare_command(tmp_path, "--jobs", 9))
    assert not (tmp_path / "study").exists()


@pytest.mark.slow
def test_jobs_are_refused_under_torchrun(tmp_path):
    statuses, log = in_children(compare_command(tmp_path, "--jobs", 1), environments=ranks(2))
    assert statuses == [1, 1]
    assert "run mhc compare without torchrun" in log


@pytest.mark.slow
def test_two_jobs_match_a_serial_study_across_a_kill_and_an_error(tmp_path, capsys):
    grid = "--plugin", ROOT / "examples/low_rank.py", "--kinds", "mhc,low_rank", "--seeds", 1, "--tuning-seeds", 1
    grid += "--learning-rates", "0.001,0.03,1"
    assert main(compare_command(tmp_path, *grid, name="serial")) == 0
    command = compare_command(tmp_path, *grid, "--jobs", 2)
    command += fault(tmp_path, "mhc-lr0.03-seed1000", "os.kill(os.getpid(), signal.SIGKILL)")
    command += fault(tmp_path, "low_rank-lr0.03-seed0", "raise RuntimeError('A bug.')")
    capsys.readouterr()
    assert main(command) == 1
    said, runs = capsys.readouterr().err, tmp_path / "study/runs"
    assert "tiny-mhc-lr0.03-seed1000 did not finish. It was killed by SIGKILL." in said
    assert "It ended with status 1. RuntimeError: A bug. Its log is" in said
    finished = {run: snapshot(run) for run in runs.iterdir() if is_over(run)}
    assert (len(finished), len(list(runs.iterdir()))) == (5, 7)  # mhc's reported run waits for its search.

    assert main(command) == 0
    assert {run: snapshot(run) for run in finished} == finished
    assert "Resuming from" in (tmp_path / "study/logs/tiny-mhc-lr0.03-seed1000.log").read_text()
    assert rows_by_run(tmp_path / "study") == rows_by_run(tmp_path / "serial")
    for run in runs.iterdir():
        torch.testing.assert_close(weights(run), weights(tmp_path / "serial/runs" / run.name), rtol=0, atol=0)
    shared, alone = (summary_of(tmp_path, name)["presets"]["tiny"]["kinds"]["low_rank"] for name in ("study", "serial"))
    assert shared["gap_at_equal_tokens"] == alone["gap_at_equal_tokens"]
    assert (shared["seconds_per_step"], shared["gap_at_equal_time"]) == (None, None)
    assert alone["seconds_per_step"]["mean"] > 0
    assert "2 of the runs shared their hardware" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_job_saves_and_stops_with_its_study(tmp_path, number):
    assert main(compare_command(tmp_path, *PAIR, name="serial", max_steps=6, logging_steps=1, eval_steps=6)) == 0
    pid_file = tmp_path / "pid"
    action = (
        f"Path({str(pid_file)!r}).write_text(str(os.getpid())); os.kill(os.getppid(), {int(number)}); os.read(0, 1)"
    )
    command = compare_command(tmp_path, *PAIR, max_steps=6, logging_steps=1, eval_steps=6)
    statuses, _ = in_children([*command, "--jobs", "1", *fault(tmp_path, "residual-seed0", action)])
    assert statuses == [130 if number == signal.SIGINT else -number]
    log, deadline = tmp_path / "study/logs/tiny-residual-seed0.log", time.monotonic() + 120
    while is_running(int(pid_file.read_text())) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert "Stopped by SIGTERM and saved at step" in log.read_text()
    assert [run.name for run in (tmp_path / "study/runs").iterdir()] == ["tiny-residual-seed0"]
    assert main(command) == 0
    assert rows_by_run(tmp_path / "study") == rows_by_run(tmp_path / "serial")
    assert summary_of(tmp_path)["runs_on_shared_hardware"] == 0


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.slow
def test_a_plugin_that_is_edited_during_a_study_changes_none_of_its_runs(tmp_path):
    (plugin := tmp_path / "low_rank.py").write_text((ROOT / "examples/low_rank.py").read_text())
    edit = fault(tmp_path, "residual-seed0", f"Path({str(plugin)!r}).write_text('half an edit')")
    flags = "--plugin", plugin, "--kinds", "residual,low_rank", "--seeds", 1, "--jobs", 1
    assert main(compare_command(tmp_path, *flags, *edit)) == 0
    assert plugin.read_text() == "half an edit"
