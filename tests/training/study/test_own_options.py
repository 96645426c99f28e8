"""A kind's own options and learning-rate scales, through `mhc train` and `mhc compare`."""

import csv

import pytest
import torch

from mhc_cli.main import main
from support.own_kinds import write
from support.processes import ROOT
from support.runs import record, rows, train, train_command, weights
from support.stock_models import saved, stock
from support.studies import compare_command, summary_of

pytestmark = pytest.mark.usefixtures("only_built_in_kinds", "quick_reports")
PLUGIN = "--plugin", str(ROOT / "examples/low_rank.py")


def ranks_of(study):
    return {run.name: record(run)["model"]["hc_options"].get("rank") for run in (study / "runs").iterdir()}


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        (["--hc-options.rank", 2], {}),
        (["--hc-options", "{rank: 2}"], {}),
        ([], {"hc_options": {"rank": 2}}),
        ([], {"hc_options": {"rank": "2"}}),
        (["--hc_options.rank=2"], {"hc_options.rank": 8}),
    ],
)
def test_an_option_is_a_setting(tmp_path, refusal, flags, settings):
    run = train(tmp_path, "run", *PLUGIN, *flags, hc_kind="low_rank", max_steps=1, num_hidden_layers=1, **settings)
    assert weights(run)["model.layers.0.attn_hc.up"].shape == (2, 32)
    assert "has hc_options = {'rank': 2}" in refusal(
        "train", *PLUGIN, "--output-dir", run, "--resume", "--hc-options.rank", 3
    )


def test_a_sweep_repeats_only_the_kinds_that_have_the_option(tmp_path):
    assert main(compare_command(tmp_path, *PLUGIN, "--vary", "hc_options.rank=2,8", "--seeds", 1, max_steps=1)) == 0
    arms = {"residual": None, "low_rank+hc_options.rank=2": 2, "low_rank+hc_options.rank=8": 8}
    assert ranks_of(tmp_path / "study") == {f"tiny-{arm}-seed0": rank for arm, rank in arms.items()}
    assert {entry["baseline"] for entry in summary_of(tmp_path)["presets"]["tiny"]["kinds"].values()} == {"residual"}
    with (tmp_path / "study/results.csv").open(newline="") as file:
        assert [row["hc_options.rank"] for row in csv.DictReader(file)] == ["", "2", "8"]


def test_a_shared_option_reaches_the_kinds_that_have_it_also_in_an_upgrade(tmp_path):
    data = train_command(tmp_path) and tmp_path / "corpus.jsonl"
    flags = (
        "--model",
        saved(stock("llama"), tmp_path / "llama"),
        "--data",
        data,
        "--kinds",
        "mhc,low_rank",
        "--seeds",
        1,
    )
    flags += "--hc-options.rank", 2, "--max-steps", 1, "--learning-rate", 1e-3, "--sequence-length", 16
    assert main(["compare", *PLUGIN, *map(str, flags), "--output-dir", str(tmp_path / "study")]) == 0
    assert ranks_of(tmp_path / "study") == {"fine-tuning-mhc-seed0": None, "fine-tuning-low_rank-seed0": 2}


def test_a_study_refuses_a_default_that_has_changed(tmp_path, refusal):
    text, path = (ROOT / "examples/low_rank.py").read_text(), tmp_path / "low_rank.py"
    command = compare_command(tmp_path, "--plugin", write(path, text), "--kinds", "residual,low_rank", max_steps=1)
    assert main([*command, "--seeds", "1"]) == 0
    write(path, text, '{"rank": 4}', '{"rank": 8}')
    assert "their defaults now give {'rank': 8}" in refusal(*command, "--seeds", 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vary", "hc_options.rank=2,4"], "is not an option of any kind. A kind of your own needs --plugin"),
        ([*PLUGIN, "--vary", "hc_options.rnak=2,4"], "The registered kinds have hc_options.rank"),
        ([*PLUGIN, "--vary", "hc_options.rank=2,big"], "hc_options.rank must be of type int; got 'big'"),
        ([*PLUGIN, "--vary", "hc_options.rank=2,4", "--kinds", "residual,mhc"], "none of the study's kinds"),
        ([*PLUGIN, "--hc-options.rank", 2], "would have no effect: the kind residual has no such option"),
    ],
)
def test_mistakes_are_refused_before_any_run(tmp_path, refusal, flags, message):
    assert message in refusal(*compare_command(tmp_path, *flags))
    assert not (tmp_path / "study").exists()


def test_adams_first_step_moves_each_scalar_by_its_own_learning_rate(tmp_path):
    settings = {"max_steps": 1, "warmup_steps": 0, "decay_share": 0.0, "learning_rate": 1e-3, "hc_lr_scale": 2}
    found = weights(train(tmp_path, hc_kind="embedding_skip", **settings))
    moved = torch.cat([found["model.layers.1.ffn_hc.hidden_scale"] - 1, found["model.layers.1.ffn_hc.embedding_scale"]])
    assert moved.abs().tolist() == pytest.approx([2e-3, 0.2], rel=1e-3)


def test_the_peak_gradient_norm_is_that_of_any_step_since_the_last_row(tmp_path):
    every_step = [row["grad_norm"] for row in rows(train(tmp_path, "a", logging_steps=1, save_steps=6))]
    peaks = [row["peak_grad_norm"] for row in rows(train(tmp_path, "b", logging_steps=6, save_steps=6))]
    assert peaks == [every_step[0], max(every_step[1:])] != [every_step[0], every_step[-1]]
