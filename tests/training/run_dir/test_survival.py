"""Kills, signals, a full disk and divergence: nothing is lost, and a resumed run is the unbroken one."""

import json
import shutil
from functools import partial
from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1
from unittest import mock

import pytest
import torch
from filelock import FileLock
from transformers import Trainer

from mhc_cli.main import main
from mhc_training.run_dir.checkpoints import complete_checkpoints
from support.faults import limit_file_size, signal_at
from support.processes import ROOT
from support.runs import (
    byte_tokenizer,
    in_children,
    rows,
    sentences,
    snapshot,
    train,
    train_command,
    weights,
    write_json_lines,
)

# Dropout tests that the random state is restored. The 12 steps of 16 sequences run into a second epoch.
SETTINGS = {"max_steps": 12, "save_steps": 3, "attention_dropout": 0.1, "global_batch_size": 16}
SETTINGS |= {"gradient_accumulation_steps": 2, "logging_steps": 2, "eval_steps": 4}
MICRO_BATCH = "transformers.Trainer.training_step"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), **SETTINGS)


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def whole(run):
    return [path.name.removeprefix("checkpoint-") for path in complete_checkpoints(run)]


def resume(run, *flags):
    assert main(["train", "--output-dir", str(run), "--resume", *flags]) == 0


def assert_same_weights(run, unbroken):
    assert (run / "model.safetensors").read_bytes() == (unbroken / "model.safetensors").read_bytes()


def test_a_run_killed_at_many_moments_ends_as_the_unbroken_one(tmp_path, unbroken):
    run, command = tmp_path / "run", [*train_command(tmp_path, **SETTINGS), "--resume"]
    moments = [
        ("mhc_training.run_dir.folder.RunFolder.publish", 1, []),  # Before the tokenizer is saved.
        (MICRO_BATCH, 4, []),  # Before the first checkpoint.
        (MICRO_BATCH, 10, ["3"]),  # Within an accumulation, with rows logged since the checkpoint.
        ("torch.save", 2, ["3"]),  # Between the weights and the optimizer.
        ("mhc_training.run_dir.checkpoints.write_json", 1, ["3"]),  # With every file written but the last.
        ("pathlib.Path.rmdir", 1, ["6", "9"]),  # While an old checkpoint is being removed.
        ("modeling_mhc.io.output_folder.settle", 3, ["9", "12"]),  # As the final model is saved.
    ]
    for target, call, checkpoints in moments:
        statuses, log = in_children(command, partial(signal_at, SIGKILL, target, call))
        assert (statuses, whole(run)) == ([-SIGKILL], checkpoints), (target, log)
        assert not (run / "config.json").exists()
    resume(run)
    assert_same_weights(run, unbroken)
    assert rows(run) == rows(unbroken)
    assert {path.name for path in run.iterdir()} == {path.name for path in unbroken.iterdir()}


def test_signals_save_and_then_exit(tmp_path, unbroken):
    run, command = tmp_path / "run", [*train_command(tmp_path, **SETTINGS), "--resume"]
    for number, times, checkpoints in (
        (SIGINT, 1, ["2"]),
        (SIGTERM, 2, ["3", "4"]),
        (SIGINT, 2, ["3", "4"]),
        (SIGUSR1, 1, ["4", "6"]),
    ):
        statuses, log = in_children(command, partial(signal_at, number, MICRO_BATCH, call=3, times=times))
        assert (statuses, whole(run)) == ([128 + number], checkpoints), log
        assert "Traceback" not in log
    resume(run)
    assert_same_weights(run, unbroken)


@pytest.mark.parametrize("too_large", ["model.safetensors", "optimizer.pt"])
def test_a_full_disk_leaves_the_earlier_checkpoints(copy, unbroken, too_large):
    shutil.rmtree(copy / "checkpoint-12")
    before, limit = snapshot(copy / "checkpoint-9"), (copy / "checkpoint-9" / too_large).stat().st_size - 1000
    command = ["train", "--output-dir", str(copy), "--resume", "--save-total-limit", "1"]
    statuses, log = in_children(command, partial(limit_file_size, limit))
    assert statuses == [1]
    assert f"error: Could not write to {copy / 'checkpoint-12'}" in log
    assert f"The last complete checkpoint is {copy / 'checkpoint-9'}" in log
    assert "Traceback" not in log
    assert not (copy / "checkpoint-12").exists()
    assert snapshot(copy / "checkpoint-9") == before


def test_a_checkpoint_and_a_row_that_were_cut_short_are_ignored(copy, unbroken):
    (copy / "model.safetensors").unlink()
    (copy / "checkpoint-12/optimizer.pt").write_bytes(b"cut short")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')
    resume(copy)
    assert_same_weights(copy, unbroken)
    assert rows(copy) == rows(unbroken)


@pytest.mark.parametrize("fault", ["the loss", "the gradient", "a weight"])
def test_divergence_stops_at_its_step_and_replaces_nothing(copy, refusal, monkeypatch, fault):
    training_step = Trainer.training_step

    def faulty(trainer, model, *args):
        loss = training_step(trainer, model, *args)
        if trainer.state.global_step == 14:
            target = {"the loss": loss, "the gradient": model.lm_head.weight.grad}
            # Token 1 never occurs, so an infinite embedding there leaves the loss finite.
            target.get(fault, model.model.embed_tokens.weight.data[1]).fill_(torch.inf)
        return loss

    before = snapshot(copy / "checkpoint-12"), (copy / "model.safetensors").read_bytes()
    monkeypatch.setattr(Trainer, "training_step", faulty)
    message = refusal("train", "--output-dir", copy, "--resume", "--max-steps", 18)
    assert f"{fault} is not finite at step 15. The last complete checkpoint is {copy / 'checkpoint-12'}" in message
    assert (snapshot(copy / "checkpoint-12"), (copy / "model.safetensors").read_bytes()) == before
    assert whole(copy) == ["9", "12"]


def test_a_run_can_go_on_for_longer_at_another_rate(copy):
    resume(copy, "--max-steps", "20", "--learning-rate", "1e-3", "--logging-steps", "1", "--save-steps", "7")
    rates = [row["learning_rate"] for row in rows(copy) if row["step"] > 12]
    assert rates == pytest.approx([1e-3] * 2 + [1e-3 * left / 6 for left in range(6, 0, -1)])
    assert whole(copy) == ["14", "20"]


def test_another_model_corpus_or_order_is_refused(copy, refusal, tmp_path):
    other = write_json_lines(tmp_path / "other.jsonl", sentences(100, seed=1))
    byte_tokenizer().save_pretrained(tmp_path / "bytes")
    before = snapshot(copy)
    for flags, cause in [
        (["--hc-kind", "residual"], "the run has hc_kind = 'mhc', not 'residual'"),
        (["--hidden-size", 48], "hidden_size = 32"),
        (["--preset", "small"], "preset = 'tiny'"),
        (["--model", copy], "model = None"),
        (["--data", other], "the corpus differs from the one that the run began with"),
        (["--tokenizer", tmp_path / "bytes"], "the tokenizer differs from the one that the run began with"),
        (["--seed", 1], "seed = 0"),
        (["--global-batch-size", 8], "global_batch_size = 16"),
        (["--weight-decay", 0], "weight_decay = 0.02"),
        (["--max-steps", 5], "past max_steps"),
    ]:
        assert cause in refusal("train", "--output-dir", copy, "--resume", *flags)
    assert snapshot(copy) == before

    (tmp_path / "moved.csv").write_text("\n".join(["text", *sentences(100)]))
    resume(copy, "--data", str(tmp_path / "moved.csv"))  # The moved file has the same documents.


def test_what_cannot_be_resumed_is_left_alone(copy, refusal):
    def refused():
        before = weights(copy)
        message = refusal("train", "--output-dir", copy, "--resume")
        torch.testing.assert_close(weights(copy), before, rtol=0, atol=0)
        return message

    with FileLock(copy / ".mhc-lock"):
        assert "Another run is writing" in refused()
    for checkpoint in complete_checkpoints(copy):
        shutil.rmtree(checkpoint)
    assert "no complete checkpoint" in refused()
    (copy / "run.json").write_text(json.dumps({"format_version": 5}))
    assert "Upgrade mhc-transformers" in refused()
    (copy / "run.json").write_text("{")
    assert "run.json is damaged" in refused()
    (copy / "run.json").unlink()
    assert "no run.json to resume from" in refused()


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_still_resumes(tmp_path, monkeypatch, version):
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/data/run_format_{version}", tmp_path / "copy"))
    resume("run")
    newer = "gain_forward", "gain_backward", "peak_grad_norm"  # The stored runs predate these metrics.
    resumed = [{key: value for key, value in row.items() if key not in newer} for row in rows(tmp_path / "copy/run")]
    assert resumed == [pytest.approx(row, rel=1e-4) for row in rows(tmp_path / "copy")]


def test_a_checkpoint_with_zeroed_weights_is_named_and_passed_over(copy, unbroken, capsys):
    path = copy / "checkpoint-12/model.safetensors"
    path.write_bytes(path.read_bytes()[:-8192] + bytes(8192))
    resume(copy)
    said = capsys.readouterr().err
    assert f"Skipping {path.parent}: model.safetensors does not match its checksum" in said
    assert f"Resuming from {copy / 'checkpoint-9'}" in said
    assert_same_weights(copy, unbroken)


@pytest.mark.parametrize("action", ["--overwrite", "--resume"])
def test_the_old_run_stays_until_the_new_one_has_taken_a_step(copy, tmp_path, refusal, action):
    before = snapshot(copy)
    command = *train_command(tmp_path, **SETTINGS | {"max_steps": 13, "eval_on_start": True}), action
    with mock.patch(MICRO_BATCH, side_effect=ImportError("It needs bitsandbytes.")):
        assert refusal(*command) == "mhc train: error: It needs bitsandbytes."
    if action == "--overwrite":
        assert "bitsandbytes" in refusal(*command, "--optim", "adamw_bnb_8bit")
    assert snapshot(copy) == before


@pytest.mark.parametrize(
    ("setting", "cause"),
    [({"push_to_hub": True}, "push_to_hub cannot be set"), ({"seed": "a"}, "'seed'"), ({"sed": 1}, "sed is not a")],
)
def test_stored_settings_meet_the_refusals_of_typed_ones(copy, refusal, setting, cause):
    stored = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps(stored | {"settings": stored["settings"] | setting}))
    message = refusal("train", "--output-dir", copy, "--resume")
    assert "run.json: " in message
    assert cause in message
