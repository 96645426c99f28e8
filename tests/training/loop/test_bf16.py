"""`mhc train --bf16` and `--hc-stream-dtype`."""

import json
from functools import partial
from signal import SIGTERM

import pytest
import torch

from mhc_cli.main import main
from support.dtypes import BF16_RUN, describe, report_dtypes, watch_dtypes
from support.faults import signal_at
from support.kernel_cases import needs_triton
from support.processes import FSDP2, two_ranks
from support.runs import in_children, record, rows, train, train_command, weights


@pytest.mark.parametrize(
    ("environments", "settings"),
    [
        (lambda: [{}], {}),
        (lambda: [{}], {"hc_kind": "residual"}),
        (two_ranks, {}),
        (partial(two_ranks, **FSDP2), {}),
        (partial(two_ranks, **FSDP2), {"hc_stream_dtype": "float32"}),
    ],
    ids=["alone", "residual", "DDP", "FSDP2", "FSDP2 with float32 streams"],
)
def test_what_each_part_computes_in(tmp_path, environments, settings):
    command, environments = train_command(tmp_path, bf16=True, max_steps=2, **settings), environments()
    statuses, log = in_children(command, *[report_dtypes] * len(environments), environments=environments)
    assert not any(statuses), log
    streams = {getattr(torch, settings.get("hc_stream_dtype", "bfloat16"))}
    assert log.count(describe(BF16_RUN | {"streams": streams, "weights": {torch.float32}})) == len(environments), log
    assert {tensor.dtype for tensor in weights(tmp_path / "run").values()} == {torch.float32}


def test_a_resumed_run_is_the_same_bit_for_bit(tmp_path):
    whole, command = train(tmp_path, "whole", bf16=True), [*train_command(tmp_path, bf16=True), "--resume"]
    terminate = partial(signal_at, SIGTERM, "transformers.Trainer.training_step", call=3)
    assert in_children(command, terminate)[0] == [128 + SIGTERM]
    assert main(command) == 0
    assert all(torch.equal(tensor, weights(whole)[name]) for name, tensor in weights(tmp_path / "run").items())


def as_before_the_setting(run):
    earlier = record(run)
    del earlier["hc_stream_dtype"], earlier["settings"]["hc_stream_dtype"]
    (run / "run.json").write_text(json.dumps(earlier))


def test_a_run_that_recorded_no_dtype_keeps_its_float32_streams(tmp_path, refusal):
    as_before_the_setting(run := train(tmp_path, bf16=True, hc_stream_dtype="float32", max_steps=2))
    resume = ["train", "--output-dir", str(run), "--resume", "--max-steps", "3"]
    assert "hc_stream_dtype = 'float32', not 'bfloat16'" in refusal(*resume, "--hc-stream-dtype", "bfloat16")
    with watch_dtypes() as seen:
        assert main(resume) == 0
    assert seen["streams"] == {torch.float32}
    assert record(run)["hc_stream_dtype"] == "float32"


@pytest.mark.usefixtures("quick_reports")
def test_a_study_keeps_the_dtype_of_its_first_runs(tmp_path):
    config = train_command(tmp_path, bf16=True, max_steps=1, hc_stream_dtype="float32")[1:3]
    compare = ["compare", "--output-dir", str(study := tmp_path / "study"), "--kinds", "residual,mhc"]
    assert main([*compare, *config, "--seeds", "1"]) == 0
    for run in study.glob("runs/*"):
        as_before_the_setting(run)
    earlier = json.loads((study / "study.json").read_text())
    del earlier["settings"]["hc_stream_dtype"]
    (study / "study.json").write_text(json.dumps(earlier | {"format_version": 3}))
    assert main([*compare, "--seeds", "2"]) == 0
    assert [record(run)["hc_stream_dtype"] for run in study.glob("runs/*seed1")] == ["float32"] * 2


@pytest.mark.parametrize(("dtype", "message"), [("bf16", "one of bfloat16, "), ("float16", "needs --fp16")])
def test_a_dtype_that_cannot_work(tmp_path, refusal, dtype, message):
    assert message in refusal(*train_command(tmp_path), "--hc-stream-dtype", dtype)


@needs_triton
@pytest.mark.gpu
def test_training_and_generating_on_the_triton_path(tmp_path, monkeypatch, capsys):
    sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "hc_sinkhorn_iters": 2, "sequence_length": 8}
    settings = sizes | {"bf16": True, "global_batch_size": 1, "max_steps": 2, "max_eval_sequences": 1}
    monkeypatch.setenv("MHC_BACKEND", "reference")
    expected = rows(train(tmp_path, "reference", **settings))
    monkeypatch.setenv("MHC_BACKEND", "triton")
    with watch_dtypes() as seen:
        run = train(tmp_path, **settings)
    assert seen == BF16_RUN
    assert "backend: triton" in capsys.readouterr().err
    assert rows(run)[-1]["eval_loss"] == pytest.approx(expected[-1]["eval_loss"], rel=1e-2)

    with watch_dtypes() as seen:
        assert main(["generate", str(run), "--prompt", "In", "--max-new-tokens", "2", "--dtype", "bfloat16"]) == 0
    assert seen["streams"] == {torch.bfloat16}
    assert capsys.readouterr().out.startswith("In")
