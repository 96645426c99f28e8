"""A run's folder under failed reads, a second job, and a kill at every step of a removal."""

import errno
import json
import os
import shutil

import pytest
from torch.distributed.checkpoint.state_dict_saver import save
from transformers import Trainer

from mhc_cli.main import main
from mhc_training import run as running
from mhc_training.data import cache
from mhc_training.run_dir.checkpoints import seal
from mhc_training.run_dir.folder import RunFolder
from support.disks import failing_reads, states_during, visible_files
from support.runs import record, snapshot, train, train_command

SETTINGS = {"num_hidden_layers": 1, "hc_kind": "residual", "max_steps": 4, "save_steps": 1}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"), **SETTINGS)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def resuming(run, *flags):
    return ["train", "--output-dir", str(run), "--resume", *map(str, flags)]


def checkpoints(run):
    return sorted(path.name for path in run.glob("checkpoint-*"))


def while_preparing_data(monkeypatch, act):
    prepare_data = running.prepare_data

    def prepare(*args):
        monkeypatch.setattr(running, "prepare_data", prepare_data)
        act()
        return prepare_data(*args)

    monkeypatch.setattr(running, "prepare_data", prepare)


@pytest.mark.parametrize(("name", "after"), [*(("manifest.json", count) for count in range(4)), ("optimizer.pt", 0)])
def test_one_failed_read_costs_no_checkpoint(run, capsys, name, after):
    with failing_reads(run / "checkpoint-4" / name, times=1, calls=["open"], after=after) as failed:
        assert main(resuming(run)) == 0
    assert failed
    assert f"Resuming from {run / 'checkpoint-4'}" in capsys.readouterr().err


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EACCES])
@pytest.mark.parametrize("name", ["checkpoint-4/manifest.json", "checkpoint-4/optimizer.pt", "metrics.jsonl", "."])
def test_a_read_that_keeps_failing_is_named_and_nothing_is_lost(run, refusal, name, code):
    before = snapshot(run)
    with failing_reads(run / name, times=999, code=code, calls=["open", "listdir"]):
        assert f"{os.strerror(code)}: '{run / name}'" in refusal(*resuming(run))
    assert snapshot(run) == before


@pytest.mark.parametrize("name", ["trainer_state.json", "optimizer.pt"])
def test_a_run_does_not_go_on_without_a_file_that_trainer_failed_to_see(run, refusal, monkeypatch, name):
    before, isfile = snapshot(run), os.path.isfile  # isfile returns False on any error.
    monkeypatch.setattr(os.path, "isfile", lambda path: isfile(path) and not str(path).endswith(name))
    assert f"Trainer did not load all of {run / 'checkpoint-4'}" in refusal(*resuming(run, "--max-steps", 5))
    assert snapshot(run) == before


def test_a_checkpoint_that_seemed_missing_for_a_moment_is_not_removed(run, refusal):
    before = snapshot(run)
    with failing_reads(run / "checkpoint-4/manifest.json", times=1, code=errno.ENOENT):
        assert "changed while this job was starting" in refusal(*resuming(run))
    assert snapshot(run) == before


@pytest.mark.parametrize("damage", [lambda path: path.write_text("{"), lambda path: path.unlink()])
def test_a_run_does_not_start_again_over_checkpoints_whose_manifests_are_lost(run, refusal, damage):
    (run / "config.json").unlink()
    for path in run.glob("*/manifest.json"):
        damage(path)
    before = snapshot(run)
    assert "has no complete checkpoint" in refusal(*resuming(run))
    assert snapshot(run) == before


def test_a_second_job_is_refused_while_the_first_prepares_its_data(run, refusal, monkeypatch):
    messages = []
    while_preparing_data(monkeypatch, lambda: messages.append(refusal(*resuming(run, "--max-steps", 9))))
    assert main(resuming(run, "--max-steps", 5)) == 0
    assert messages == [f"mhc train: error: Another run is writing to {run} right now."]
    assert checkpoints(run) == ["checkpoint-4", "checkpoint-5"]


@pytest.mark.parametrize("moment", ["before the lock", "with no locks"])
@pytest.mark.parametrize("flag", ["--resume", "--overwrite"])
def test_a_job_that_was_overtaken_changes_nothing(run, tmp_path, refusal, monkeypatch, moment, flag):
    check_shared, after_the_other = running.check_shared, {}

    def other_job(*_):
        monkeypatch.setattr(running, "check_shared", check_shared)
        assert main(resuming(run, "--max-steps", 6)) == 0
        after_the_other.update(snapshot(run))

    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    if moment == "before the lock":
        monkeypatch.setattr(running, "check_shared", other_job)
    else:
        monkeypatch.setattr("fcntl.flock", flock)
        while_preparing_data(monkeypatch, other_job)
    shutil.copy(record(run)["settings"]["data"], tmp_path)
    assert "changed while this job was starting" in refusal(
        *train_command(tmp_path, **SETTINGS | {"max_steps": 5}), flag
    )
    assert checkpoints(run) == ["checkpoint-5", "checkpoint-6"]
    assert snapshot(run) == after_the_other


@pytest.mark.parametrize("mine", [{}, {"checkpoint-1/shards/notes.txt": b"mine"}])
def test_the_next_run_finishes_a_removal_that_was_killed_at_any_step(tmp_path, mine):
    (run := tmp_path / "run").mkdir()
    for step in (1, 2):
        RunFolder(run).claim(f"checkpoint-{step}")
        (run / f"checkpoint-{step}/shards").mkdir(parents=True)
        for name in ("config.json", "shards/0", "weights"):
            (run / f"checkpoint-{step}" / name).write_text(name)
        seal(run / f"checkpoint-{step}", is_writer=True)
    for name, content in mine.items():
        (run / name).write_bytes(content)
    before = visible_files(run) | {"metrics.jsonl": b""}
    after = {name: content for name, content in before.items() if not name.startswith("checkpoint-1")} | mine

    states = states_during(lambda: RunFolder(run).keep_last(1, up_to=2, spared=()), run, tmp_path / "states")
    assert len(states) > 8
    for state in states:
        had_begun = not (state / "checkpoint-1/manifest.json").exists()
        # Rewinding alone must finish the removal, with no save_total_limit.
        (folder := RunFolder(state)).rewind(state / "checkpoint-2")
        assert visible_files(state) == (after if had_begun else before)
        if had_begun:
            assert checkpoints(state) == ["checkpoint-1"] * bool(mine) + ["checkpoint-2"]
            assert "checkpoint-1" not in folder.files
        folder.clear()
        assert visible_files(state) == mine


def test_what_an_earlier_release_left_of_an_old_checkpoint_goes(run):
    shutil.copytree(run / "checkpoint-3", run / "checkpoint-2")
    (run / "checkpoint-2/config.json").unlink()
    assert main(resuming(run)) == 0
    assert checkpoints(run) == ["checkpoint-3", "checkpoint-4"]


def test_resuming_a_finished_run_leaves_its_model_and_replaces_only_a_broken_one(run):
    weights, outcome = (run / "model.safetensors").read_bytes(), record(run)["outcome"]
    (run / "generation_config.json").write_text(edited := '{"do_sample": true, "top_k": 20}')
    before = visible_files(run)
    assert main(resuming(run)) == 0
    assert visible_files(run) | {"run.json": b""} == before | {"run.json": b""}
    assert record(run)["outcome"] == outcome

    (run / "model.safetensors").write_bytes(weights[:-10])
    assert main(resuming(run)) == 0
    assert (run / "model.safetensors").read_bytes() == weights
    assert [path.read_text() for path in run.glob("generation_config.edited-*.json")] == [edited]


def test_the_best_checkpoint_stays_when_a_better_step_was_not_saved(tmp_path, monkeypatch):
    evaluation_loop, losses = "mhc_training.loop.trainer.RecipeTrainer.evaluation_loop", [3, 2, 1, 4, 5, 6]
    original = running.RecipeTrainer.evaluation_loop

    def evaluate(trainer, *args, **kwargs):
        output = original(trainer, *args, **kwargs)
        output.metrics["eval_loss"] = float(losses[trainer.state.global_step - 1])
        return output

    monkeypatch.setattr(evaluation_loop, evaluate)
    best = {"max_steps": 6, "save_steps": 2, "eval_steps": 1, "save_total_limit": 1, "load_best_model_at_end": True}
    run = train(tmp_path, **SETTINGS | best)
    assert checkpoints(run) == ["checkpoint-2", "checkpoint-6"]
    assert (run / "model.safetensors").read_bytes() == (run / "checkpoint-2/model.safetensors").read_bytes()
    assert record(run)["outcome"] == {"step": 2, "eval_loss": 2.0}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_full_disk_under_a_checkpoint_in_shards_is_named(run, refusal, monkeypatch):
    def fsync(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def save_in_shards(trainer, output_dir):
        monkeypatch.setattr(os, "fsync", fsync)  # The disk stays full, so the record cannot be written either.
        save(trainer.model.state_dict(), checkpoint_id=f"{output_dir}/optimizer_0", no_dist=True)

    monkeypatch.setattr(Trainer, "_save_optimizer_and_scheduler", save_in_shards)
    message = refusal(*resuming(run, "--max-steps", 5))
    assert f"Could not write to {run / 'checkpoint-5'}/" in message
    assert "(No space left on device)" in message
    assert checkpoints(run) == ["checkpoint-3", "checkpoint-4"]


def test_a_failed_read_does_not_replace_a_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    assert cache.cached_json(lambda: "first", "key") == "first"
    [path] = tmp_path.rglob("*.json")
    with failing_reads(path, times=1, calls=["open"]):
        assert cache.cached_json(lambda: "second", "key") == "first"
    with failing_reads(path, times=99, calls=["open"]), pytest.raises(OSError, match="Stale file handle"):
        cache.cached_json(lambda: "third", "key")
    assert json.loads(path.read_text()) == "first"


def test_a_full_disk_under_the_metrics_is_named(run, refusal, monkeypatch):
    def fsync(descriptor):
        if os.fstat(descriptor).st_ino == (run / "metrics.jsonl").stat().st_ino:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    message = refusal(*resuming(run, "--max-steps", 5))
    assert f"Could not write to {run / 'metrics.jsonl'} (No space left on device)" in message
    assert f"The last complete checkpoint is {run / 'checkpoint-4'}" in message
