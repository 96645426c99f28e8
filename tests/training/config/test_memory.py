"""`--dry-run`'s peak against the allocator's own count in a real run, and running out of memory."""

import re
from unittest import mock

import pytest
import torch

from mhc_cli.main import main
from mhc_training.config.cost.holdings import holdings, tuned_skeleton
from mhc_training.config.cost.peak_memory import peak_tensor_bytes, step_on_fake_tensors
from mhc_training.config.plan import make_plan
from modeling_mhc import Constraint, register_constraint
from support.memory import peak_bytes
from support.runs import record, train, train_command
from support.small_models import fresh_model
from support.stock_models import saved

SIZES = {"sequence_length": 64, "max_steps": 2, "max_eval_sequences": 1, "vocab_size": 1024, "hidden_size": 64}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bf16": True, "stream_recompute": True},
        {"activation_checkpointing": True, "per_device_train_batch_size": 1, "hc_kind": "lite"},
        {"lora": True, "global_batch_size": 16, "per_device_train_batch_size": 16},
    ],
    ids=["plain", "bf16", "accumulated", "lora"],
)
def test_a_step_on_fake_tensors_finds_a_real_runs_peak(tmp_path, settings):
    if "lora" in settings:
        settings = settings | {"model": str(saved(fresh_model(vocab_size=1024, hidden_size=64), tmp_path / "base"))}
    measured, run = peak_bytes(lambda: train(tmp_path, **SIZES | settings)), tmp_path / "run"
    plan = make_plan(record(run)["settings"], run)
    held = holdings(tuned_skeleton(plan), plan.layout, plan.args.optim)
    assert peak_tensor_bytes(plan, step_on_fake_tensors(plan, on_a_gpu=False), held) == pytest.approx(measured, rel=0.1)


def test_on_a_gpu_attention_keeps_no_scores(tmp_path):
    def peak(length, device):
        plan = make_plan(
            {"sequence_length": length, "v_head_dim": 8, "num_hidden_layers": 1, "activation_checkpointing": True},
            tmp_path,
        )
        return step_on_fake_tensors(plan, on_a_gpu=device == "cuda").peak_bytes

    assert peak(8192, "cuda") < 2 * peak(4096, "cuda")
    assert peak(8192, "cpu") > 3 * peak(4096, "cpu")


@pytest.mark.usefixtures("only_built_in_kinds")
def test_a_model_that_reads_values_gets_the_lower_bound(capsys):
    @register_constraint("reads_values")
    class ReadsValues(Constraint):
        def initial_logits(self):
            return torch.eye(self.n)

        def __call__(self, logits):
            return logits if logits.sum() > 0 else -logits

    assert main(["train", "--hc-kind", "reads_values", "--dry-run"]) == 0
    report = capsys.readouterr().out
    assert "Memory:     at least" in report
    assert "Fits here:  not known" in report


@pytest.mark.parametrize("place", ["transformers.Trainer.training_step", "transformers.Trainer.__init__"])
def test_running_out_of_memory_names_the_settings(tmp_path, refusal, place):
    full_gpu = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.97 GiB. GPU 0 has a total capacity")
    with mock.patch(place, side_effect=full_gpu):
        message = refusal(*train_command(tmp_path))
    assert "CUDA out of memory: tried to allocate 1.97 GiB. Lower per_device_train_batch_size, or" in message
    assert main([*train_command(tmp_path), "--resume", "--per-device-train-batch-size", "1", "--stream-recompute"]) == 0


def test_a_corpus_that_is_far_too_small_is_the_first_thing_said(tmp_path, capsys):
    (tmp_path / "corpus.jsonl").write_text('"' + "word " * 80 + '"')  # 100 tokens, at 4 characters each.
    train(tmp_path, "run", "--dry-run", max_steps=5_000_000)
    assert re.match("Data: +too little: .*corpus.jsonl would be read about 3,200,000 times", capsys.readouterr().out)
    train(tmp_path, "run", "--dry-run")
    assert "too little" not in capsys.readouterr().out


@pytest.mark.slow
def test_it_names_the_largest_micro_batch_that_fits(tmp_path, capsys):
    def report(*flags):
        sizes = {"global_batch_size": 64, "max_micro_batch_size": 1, "sequence_length": 256}
        train(tmp_path, "run", "--dry-run", "--device-memory", 0.02, *flags, **sizes)
        return capsys.readouterr().out

    largest = int(re.search(r"Room for: +--per-device-train-batch-size (\d+)", report())[1])
    assert re.search(r"Fits: +yes[^\n]*\n$", report("--per-device-train-batch-size", largest))
    assert "Fits with:" in report("--per-device-train-batch-size", 2 * largest)
