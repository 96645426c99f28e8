"""What a failed command prints."""

import re
import socket
from unittest import mock

import pytest
import torch

from mhc_cli.main import main
from support.runs import train_command

FAILURES = {
    "RuntimeError: The size of tensor": lambda *_, **__: torch.ones(2) + torch.ones(3),
    "ValueError: Default process group": lambda *_, **__: torch.distributed.get_rank(),
    "DistBackendError: NCCL error": torch.distributed.DistBackendError("NCCL error"),
    "ConnectionResetError: by peer": ConnectionResetError("by peer"),
}


@pytest.fixture
def as_rank_3(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "8"), monkeypatch.setenv("RANK", "3")
    return f"[rank 3 on {socket.gethostname()}] "


@pytest.mark.parametrize("cause", FAILURES)
def test_a_librarys_error_has_the_rank_and_the_traceback(capsys, as_rank_3, cause):
    with mock.patch("mhc_training.run.train", side_effect=FAILURES[cause]):
        assert main(["train", "--output-dir", "out"]) == 1
    lines = capsys.readouterr().err.splitlines()
    assert all(line.startswith(as_rank_3) for line in lines)
    assert "Traceback" in lines[0]
    assert any("mhc_cli/train.py" in line for line in lines)
    assert cause in lines[-1]


def test_our_refusal_is_one_line_with_the_rank(capsys, as_rank_3):
    assert main(["train"]) == 1
    assert capsys.readouterr().err == f"{as_rank_3}mhc train: error: --output-dir is required.\n"


def test_a_value_error_from_compiled_code_that_we_call_is_no_refusal(refusal, monkeypatch):
    monkeypatch.setattr("mhc_cli.main.run_plugins", max)  # It has no frame of its own, and fails on an empty list.
    assert "ValueError: max()" in refusal("train", has_traceback=True)


@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen3", "gemma3_text"])
def test_an_absurd_depth_is_refused_before_any_layer_is_made(refusal, model_type):
    message = refusal("train", "--dry-run", "--model-type", model_type, "--num-hidden-layers", "1e12")
    assert "num_hidden_layers must be at most 1024; got 1000000000000" in message


@pytest.mark.parametrize("setting", ["num_mtp_layers", "hidden_size", "global_batch_size", "sequence_length"])
def test_so_is_any_other_size_that_would_take_hours(refusal, tmp_path, setting):
    assert re.search(f"{setting} must be .*; got {10**12}", refusal(*train_command(tmp_path, **{setting: 10**12})))
