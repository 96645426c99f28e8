"""`--dry-run`'s peak against the allocator's own count in a real run, and running out of memory."""

from unittest import mock

import pytest
import torch

from mhc_cli.main import main
from mhc_training.config.holdings import holdings, tuned_skeleton
from mhc_training.config.peak_memory import peak_tensor_bytes, rehearse
from mhc_training.config.plan import make_plan
from modeling_mhc import Constraint, register_constraint
from support.memory import peak_bytes
from support.runs import record, train, train_command

SIZES = {"sequence_length": 64, "max_steps": 2, "max_eval_sequences": 1, "vocab_size": 1024, "hidden_size": 64}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"bf16": True, "stream_recompute": True},
        {"activation_checkpointing": True, "per_device_train_batch_size": 1, "hc_kind": "lite"},
    ],
    ids=["plain", "bf16", "accumulated"],
)
def test_the_rehearsal_finds_a_real_runs_peak(tmp_path, settings):
    measured, run = peak_bytes(lambda: train(tmp_path, **SIZES | settings)), tmp_path / "run"
    plan = make_plan(record(run)["settings"], run)
    held = holdings(tuned_skeleton(plan), plan.layout, plan.args.optim)
    assert peak_tensor_bytes(plan, rehearse(plan, on_a_card=False), held) == pytest.approx(measured, rel=0.1)


def test_on_a_card_attention_keeps_no_scores(tmp_path):
    def peak(length, device):
        plan = make_plan(
            {"sequence_length": length, "v_head_dim": 8, "num_hidden_layers": 1, "activation_checkpointing": True},
            tmp_path,
        )
        return rehearse(plan, on_a_card=device == "cuda").peak_bytes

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
    full_card = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 1.97 GiB. GPU 0 has a total capacity")
    with mock.patch(place, side_effect=full_card):
        message = refusal(*train_command(tmp_path))
    assert "Memory ran out when 1.97 GiB more were needed. Lower per_device_train_batch_size, or" in message
    assert main([*train_command(tmp_path), "--resume", "--per-device-train-batch-size", "1", "--stream-recompute"]) == 0
