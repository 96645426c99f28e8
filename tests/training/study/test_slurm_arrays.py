"""`mhc compare --slurm`, against stand-ins for SLURM's commands."""

import os
import signal
from functools import partial

import pytest
from transformers import Trainer

from mhc_cli.main import main
from mhc_training.study.launchers.slurm import SlurmArrays, read_sbatch_options
from mhc_training.study.running import Study
from support import slurm_stand_in
from support.faults import signal_at
from support.runs import in_children
from support.studies import compare_command, fault, rows_by_run, summary_of

PAIR = "--kinds", "residual,mhc", "--seeds", 1


@pytest.fixture
def cluster(tmp_path, monkeypatch, quick_reports):
    folder = slurm_stand_in.install(tmp_path / "cluster")
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(Trainer, "training_step", Trainer.training_step)  # A plugin replaces it.
    monkeypatch.setattr("submitit.SlurmJob.watcher._delay_s", 1)
    yield folder
    pytest.importorskip("submitit").SlurmJob.watcher.clear()  # The next test's jobs have the same ids.


def test_options_are_read_as_sbatch_spells_them():
    assert read_sbatch_options("partition=a,b, time=1-00:00,Cpus-Per-Task=8,exclude=n[1,3],--exclusive=true") == {
        **{"partition": "a,b", "time": "1-00:00", "cpus_per_task": "8", "exclude": "n[1,3]"},
        "exclusive": True,
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("gpu", "--slurm takes KEY=VALUE"),
        ("", "--slurm takes KEY=VALUE"),
        ("comment=a\nrm x", "--slurm takes KEY=VALUE"),
        ("time=1,time=2", "it is there twice"),
        ("nodes=2", "each run is one process"),
        ("partition=closed", "invalid partition specified: closed"),
    ],
)
def test_mistakes_are_named(tmp_path, refusal, cluster, options, message):
    assert message in refusal(*compare_command(tmp_path, *PAIR, "--slurm", options))
    assert not (tmp_path / "study/runs").exists()


def test_without_slurm_nothing_is_trained_here(tmp_path, refusal, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "--slurm needs sbatch" in refusal(*compare_command(tmp_path, "--slurm", "partition=gpu"))
    assert not (tmp_path / "study").exists()


def test_the_login_node_decides_neither_the_memory_nor_the_precision(tmp_path, monkeypatch):
    monkeypatch.setattr("mhc_training.config.cost.estimates.host_memory", lambda: 1000)
    with pytest.raises(MemoryError):
        Study(tmp_path, {})
    for settings, bf16 in (({}, True), ({"use_cpu": True}, None), ({"bf16": False}, False)):
        study = Study(tmp_path, settings, SlurmArrays("partition=gpu", None, None))
        assert {study._job(run).settings.get("bf16") for run in study._runs} == {bf16}


@pytest.mark.slow
def test_a_job_asks_for_a_gpu_and_never_trains_without_one(tmp_path, capsys, cluster):
    assert main(compare_command(tmp_path, *PAIR, "--slurm", "partition=gpu,comment=a; b", "--jobs", 1)) == 1
    assert capsys.readouterr().err.count("PyTorch finds no GPU on this node") == 2
    (script,) = slurm_stand_in.scripts(cluster)
    expected = {"array": "0-1%1", "partition": "gpu", "gpus-per-node": "1", "comment": "'a; b'", "signal": "USR2@90"}
    assert expected.items() <= script.items()
    assert not {"time", "wckey"} & script.keys()


@pytest.mark.slow
def test_an_array_matches_a_serial_study_across_a_time_limit_and_a_kill(tmp_path, capsys, cluster):
    settings = {"max_steps": 6, "logging_steps": 1, "eval_steps": 6, "use_cpu": True}
    assert main(compare_command(tmp_path, *PAIR, name="serial", **settings)) == 0
    command = compare_command(tmp_path, *PAIR, "--slurm", "partition=cpu,time=10", **settings)
    command += fault(tmp_path, "residual-seed0", "os.kill(os.getpid(), signal.SIGUSR2)")
    command += fault(tmp_path, "mhc-seed0", "os.kill(os.getpid(), signal.SIGKILL)")
    assert main(command) == 1
    said = capsys.readouterr().err
    assert "tiny-residual-seed0 has saved a checkpoint at its time limit" in said
    assert "tiny-mhc-seed0 did not finish. SLURM job 100_1 ended as FAILED." in said
    assert main(command) == 0
    assert [script.get("array") for script in slurm_stand_in.scripts(cluster)] == ["0-1%2", None, None]
    assert rows_by_run(tmp_path / "study") == rows_by_run(tmp_path / "serial")
    assert summary_of(tmp_path)["runs_on_shared_hardware"] == 2


@pytest.mark.slow
def test_the_same_command_waits_for_the_jobs_that_slurm_still_has(tmp_path, capsys, cluster):
    command = compare_command(tmp_path, *PAIR, "--slurm", "exclusive=true", use_cpu=True)
    interrupt = partial(signal_at, signal.SIGINT, "mhc_training.study.launchers.slurm.SlurmArrays.wait")
    statuses, log = in_children(command, interrupt, environments=[{"PATH": os.environ["PATH"]}])
    assert statuses == [130]
    assert "To stop them: scancel 100" in log
    assert main(command) == 0
    assert "tiny-mhc-seed0 is still SLURM job 100_1" in capsys.readouterr().err
    assert len(slurm_stand_in.scripts(cluster)) == 1
    assert summary_of(tmp_path)["runs_on_shared_hardware"] == 0
