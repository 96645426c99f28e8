"""Multi-token prediction in the commands."""

import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from mhc_training.config.cost.estimates import estimate
from mhc_training.config.plan import make_plan
from mhc_training.loop.mtp import MtpSchedule
from support.runs import assert_same_run, record, rows, sentences, train, train_command, weights, write_json_lines
from support.xing import write_xing

SHORT = {"max_steps": 2, "logging_steps": 1, "eval_on_start": True, "eval_steps": 2}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("trained"), num_mtp_layers=1, max_steps=40, save_steps=40)


def test_loss_and_held_out_loss_are_the_next_tokens_alone_and_accumulation_changes_nothing(tmp_path):
    without, run = train(tmp_path, "without", **SHORT), train(tmp_path, "run", "--num-mtp-layers", 1, **SHORT)
    (start, first, last), (plain_start, plain_first, plain_last) = rows(run), rows(without)
    assert (start["eval_loss"], first["loss"]) == pytest.approx((plain_start["eval_loss"], plain_first["loss"]))
    assert last["eval_loss"] != plain_last["eval_loss"]
    assert {"mtp_loss", "eval_mtp_loss"} == last.keys() - plain_last.keys()
    assert first["mtp_loss"] == pytest.approx(start["eval_mtp_loss"], rel=0.05)
    in_parts = train(tmp_path, "parts", num_mtp_layers=1, per_device_train_batch_size=1, **SHORT)
    assert_same_run(in_parts, run, inert=("_hc.",))


@pytest.mark.parametrize(("given", "expected"), [(None, [0.3] * 3 + [0.1]), (0.2, [0.2] * 4)])
def test_its_weight_falls_with_the_rate_unless_it_is_given(tmp_path, monkeypatch, given, expected):
    seen, take_out = [], MtpSchedule.take_out
    monkeypatch.setattr(MtpSchedule, "take_out", lambda self, *args: seen.append(self.weight) or take_out(self, *args))
    run = train(tmp_path, num_mtp_layers=1, mtp_loss_weight=given, max_steps=4)
    assert seen == pytest.approx(expected)
    assert json.loads((run / "config.json").read_text())["mtp_loss_weight"] == expected[0]


def test_a_block_is_added_later_and_trained_alone(tmp_path, refusal):
    base = train(tmp_path, "base")
    tuning = {"model": str(base), "initializer_range": None, "num_mtp_layers": 1, "eval_on_start": True}
    run = train(tmp_path, "run", "--mtp-only", **tuning)
    own = {name: tensor for name, tensor in weights(run).items() if not name.startswith("mtp.")}
    torch.testing.assert_close(own, weights(base), rtol=0, atol=0)
    assert rows(run)[-1]["eval_mtp_loss"] < rows(run)[0]["eval_mtp_loss"] - 0.3
    assert record(run)["outcome"]["eval_loss"] == rows(run)[0]["eval_loss"]
    for flag in ("--lora", "--connections-only"):
        assert "would stay random" in refusal(*train_command(tmp_path, "other", **tuning), flag)
    for settings, cause in (
        (tuning | {"num_mtp_layers": None, "mtp_only": True}, "--mtp-only needs --num-mtp-layers 1"),
        ({"num_mtp_layers": 1, "mtp_only": True}, "prediction block and nothing else. It needs --model"),
        ({"num_mtp_layers": 1, "label_smoothing_factor": 0.1}, "loss of multi-token"),
        ({"num_mtp_layers": 1, "model_type": "llama"}, "is not a field of MHCLlamaConfig"),
    ):
        assert cause in refusal(*train_command(tmp_path, "other", **settings))
    assert "no multi-token prediction block" in refusal("generate", base, "--prompt", "In", "--use-mtp")


@pytest.mark.parametrize("flags", [[], ["--mtp-loss-weight", 0], ["--lora"], ["--num-mtp-layers", 0]], ids=str)
def test_tuning_xing(tmp_path, flags):
    xing, data = write_xing(tmp_path / "xing"), write_json_lines(tmp_path / "text.jsonl", sentences(100))
    command = ["train", "--model", xing, "--data", data, "--max-steps", 2, "--sequence-length", 16, *flags]
    run = tmp_path / "run"
    assert main(list(map(str, [*command, "--output-dir", run]))) == 0
    before = {key.replace("model.layers.3", "mtp.0"): each for key, each in weights(xing).items() if "s.3." in key[:15]}
    after = {key: each for key, each in weights(run).items() if "mtp.0" in key}
    if "--lora" in flags:
        assert any(each.any() for key, each in after.items() if "lora_B" in key)
        assert main(["generate", str(run), "--prompt", "the", "--use-mtp", "--max-new-tokens", "4"]) == 0
    elif "--num-mtp-layers" in flags:
        assert not after
    else:
        assert after.keys() == before.keys()
        assert all(torch.equal(after[key], before[key]) for key in before) == bool(flags)


@pytest.mark.usefixtures("quick_reports")
def test_the_commands_take_it(trained, tmp_path, capsys):
    texts = []
    for flags in ([], ["--use-mtp"]):
        assert main(["generate", str(trained), "--prompt", "In 1850", "--temperature", "0", *flags]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1]
    data = str(trained.parent / "corpus.jsonl")
    assert main(["inspect", str(trained), "--data", data, "--max-tokens", "32", "--output-dir", str(tmp_path)]) == 0
    assert main(["push", str(trained), "me/model", "--dry-run"]) == 0
    assert "| Multi-token prediction | depth 1" in capsys.readouterr().out
    assert AutoModelForCausalLM.from_pretrained(trained).mtp is not None


def test_the_dry_run_counts_it(tmp_path, capsys):
    plain, deeper, ahead = (
        estimate(make_plan(settings, tmp_path)) for settings in ({}, {"num_hidden_layers": 5}, {"num_mtp_layers": 1})
    )
    joining, head = 2 * 128**2 + 3 * 128, 4096 * 128
    assert ahead.parameters == deeper.parameters + joining
    assert ahead.active_parameters == plain.active_parameters
    assert ahead.flops == deeper.flops + 6 * (joining + head) * plain.tokens
    peaks = []
    for blocks in (0, 1):
        flags = ["--preset", "small", "--num-hidden-layers", "2", "--device-memory", "80", "--dry-run"]
        assert main(["train", *flags, "--num-mtp-layers", str(blocks)]) == 0
        peaks.append(float(re.search(r"about ([\d.]+) GiB at the peak", capsys.readouterr().out)[1]))
    assert peaks[1] > peaks[0]
