"""`mhc compare` with --vary, --arms and --dry-run, and the manual's laboratory."""

import json
import re
import shlex
import shutil
import sys
from functools import partial

import pytest

from mhc_cli.main import main
from support.processes import ROOT, ranks
from support.reports import make_reports_quick
from support.runs import assert_same_run, in_children, record, snapshot, train_command

MANY = ",".join(map(str, range(1, 101)))
FOUR_SIZES = "hidden_size", "intermediate_size", "kv_lora_rank", "v_head_dim"


@pytest.fixture
def compare(tmp_path):
    def command(*flags, name="study"):
        return [
            "compare",
            *train_command(tmp_path, name, max_steps=4, num_hidden_layers=2)[1:],
            "--seeds",
            "1",
            *map(str, flags),
        ]

    return command


def arms_of(folder):
    return json.loads((folder / "summary.json").read_text())["presets"]["tiny"]["kinds"]


@pytest.mark.usefixtures("quick_reports")
def test_a_sweep_can_be_previewed_run_and_added_to(compare, tmp_path, capsys, refusal):
    study = tmp_path / "study"
    assert main(compare("--vary", "hc_mult=2", "--dry-run")) == 0
    assert re.search(r"tiny-mhc\+hc_mult=2-seed0 +4 +[\d,]+ +[\d.]+ min +[\d.]+ GiB", capsys.readouterr().out)
    assert not study.exists()
    assert main(compare("--vary", "hc_mult=2")) == 0
    before = snapshot(study / "runs")
    assert main(compare("--vary", "hc_mult=2,3", "--dry-run")) == 0
    assert "1 to go, of 3" in capsys.readouterr().out
    assert main(compare("--vary", "hc_mult=2,3")) == 0
    assert before.items() <= snapshot(study / "runs").items()
    assert record(study / "runs/tiny-mhc+hc_mult=3-seed0")["model"]["hc_mult"] == 3
    arms = arms_of(study)
    assert list(arms) == ["residual", "mhc+hc_mult=2", "mhc+hc_mult=3"]
    # Four connections, each with 2n + n^2 rows of nC + 1, and three scales.
    assert arms["mhc+hc_mult=2"]["parameters"] - arms["residual"]["parameters"] == 4 * (8 * 65 + 3)
    assert (study / "cost.png").is_file()
    (tmp_path / "arms.yaml").write_text("mhc+hc_mult=2: {hc_mult: 4}\nresidual: {hc_kind: residual}")
    assert "Give it another name" in refusal(*compare("--arms", tmp_path / "arms.yaml"))


@pytest.mark.usefixtures("quick_reports")
def test_arms_with_another_batch_and_with_no_maps(compare, tmp_path, capsys):
    (tmp_path / "arms.yaml").write_text(
        "plain:\n\nhalf batch".replace(" ", "_") + ":\n  global-batch-size: 2\nqwen: {hc_kind: gated}"
    )
    assert main(compare("--arms", tmp_path / "arms.yaml")) == 0
    assert record(tmp_path / "study/runs/tiny-half_batch-seed0")["recipe"]["max_steps"] == 8
    arms = arms_of(tmp_path / "study")
    assert arms["half_batch"]["flops"] == arms["plain"]["flops"]
    assert arms["half_batch"]["curves"]["eval_loss_gap"]["step"] == [1, 2, 3, 4]
    assert [arm["is_plain_pytorch"] for arm in arms.values()] == [False, False, False]

    # Up to format 3, `gated` had no kernels.
    path = tmp_path / "study/runs/tiny-qwen-seed0/run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    assert main(compare("--arms", tmp_path / "arms.yaml")) == 0
    assert [arm["is_plain_pytorch"] for arm in arms_of(tmp_path / "study").values()] == [False, False, True]
    assert re.search(r"\| qwen .*\(plain PyTorch\)", capsys.readouterr().out)


@pytest.mark.parametrize("is_added_later", [False, True])
@pytest.mark.usefixtures("quick_reports")
def test_a_shared_setting_reaches_the_arms_that_can_use_it(compare, tmp_path, capsys, is_added_later):
    shared = "--adam-beta2", 0.5, "--max-steps", 1
    if is_added_later:
        assert main(compare(*shared, "--kinds", "residual,mhc")) == 0
    (tmp_path / "arms.yaml").write_text("sgd: {optim: sgd}\nnarrow: {hc_mult: 2}")
    assert main(compare(*shared, "--arms", tmp_path / "arms.yaml")) == 0
    assert record(tmp_path / "study/runs/tiny-narrow-seed0")["training_arguments"]["adam_beta2"] == 0.5
    assert "adam_beta2" not in record(tmp_path / "study/runs/tiny-sgd-seed0")["settings"]
    assert re.findall(r"The arm (\w+) runs without (\w+)", capsys.readouterr().err) == [("sgd", "adam_beta2")]


@pytest.mark.parametrize(
    ("flags", "arms", "message"),
    [
        ("--vary hc_mult", None, "must be of the form SETTING=A,B"),
        ("--vary hc_mul=2", None, "hc_mul is not a setting. The nearest is hc_mult"),
        ("--vary hc_mult=2,9", None, "hc_mult must be from 1 to 8"),
        ("--vary hc_mult=2 --vary hc-mult=3", None, "has hc_mult twice"),
        ("--vary vocab_size=300,400", None, "the arms' losses must be of the same tokens"),
        ("--vary global_batch_size=3", None, "must read as many tokens"),
        ("", "a: {}\nb:\n  hc_mlt: 2", "arms.yaml, line 3: hc_mlt is not a setting"),
        ("", "a: {}\nA: {}", "line 2: the arm A is there twice"),
        ("", "a: 3", "must hold settings"),
        ("", "a: {}\n../b: {}", "An arm's name"),
        ("", "mhc:\nresidul:", "The arms mhc and residul have the same settings"),
        ("", "mhc:\nhc+plain: {hc_kind: residual}", "named after the kind hc, so it cannot be residual"),
        ("--seeds 100000000", None, "would have 300,000,000 runs"),
        ("--tuning-seeds 100000000", None, "would have 300,000,003 runs"),
        (" ".join(f"--vary {key}={MANY}" for key in FOUR_SIZES), None, "at least 100,000,000 combinations"),
        ("", "a: {}\nb: {seed: 1}", "seed cannot be set in the arm b"),
    ],
)
def test_bad_arms_are_named_before_any_run(compare, tmp_path, refusal, flags, arms, message):
    (tmp_path / "arms.yaml").write_text(arms or "")
    assert message in refusal(*compare(*flags.split() or ["--arms", tmp_path / "arms.yaml"]))
    assert not (tmp_path / "study").exists()


@pytest.mark.usefixtures("quick_reports")
@pytest.mark.slow
def test_a_study_on_two_processes_is_that_on_one(compare, tmp_path):
    flags = "--kinds", "residual,depth_attention", "--adam-epsilon", "1e-6"
    quick = partial(make_reports_quick, pytest.MonkeyPatch())
    statuses, log = in_children(compare(*flags), quick, quick, environments=ranks(2))
    assert not any(statuses), log
    assert main(compare(*flags, name="alone")) == 0
    run = "runs/tiny-depth_attention-seed0"
    assert_same_run(tmp_path / "study" / run, tmp_path / "alone" / run, inert=[])
    assert list(arms_of(tmp_path / "study")) == ["residual", "depth_attention"]


def test_a_dry_run_gives_gpu_hours_and_disk(capsys):
    flags = "--preset small --num-hidden-layers 2 --max-steps 6000000 --dry-run --mfu 0.5"
    assert main(["train", *flags.split()]) == 0
    rows = {
        name: value.strip() for name, _, value in (line.partition(":") for line in capsys.readouterr().out.splitlines())
    }
    hours = float(rows["FLOPs"].removeprefix("about ")) / (0.5 * 989e12) / 3600
    assert float(rows["GPU-hours"].split()[1]) == pytest.approx(hours, rel=0.05)
    assert rows["Shards"].startswith(f"{2 * 6_000_000 * 16 * 1024 / 2**30:.2f} GiB")
    weights = 4 * int(rows["Parameters"].split()[0].replace(",", "")) / 2**30
    assert float(rows["Disk"].split()[0]) == pytest.approx((1 + 2 * 3) * weights, rel=0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("only_built_in_kinds", "quick_reports")
def test_the_laboratory_page(compare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "momentum", raising=False)
    shutil.copytree(ROOT / "examples", "examples")
    blocks = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / "docs/laboratory.md").read_text(), re.DOTALL)
    (tmp_path / "momentum.py").write_text(blocks[0][1])
    for language, block in blocks[1:]:
        if language == "python":
            exec(block, {})
        for line in block.splitlines() if language == "sh" else ():
            assert main(compare(*shlex.split(line)[2:])) == 0, line
    assert list(arms_of(tmp_path / "runs/momentum")) == ["residual", "embedding_skip", "mhc", "momentum"]
    assert "low_rank+hc_options.rank=16" in arms_of(tmp_path / "runs/ranks")
    assert "momentum against residual" in (tmp_path / "runs/momentum/report.html").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("quick_reports")
def test_the_sweeps_and_fits_of_the_page_on_studies(compare, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    lines = re.findall(
        r"^mhc compare (.*runs/(?:streams|ablation|budgets|widths))$", (ROOT / "docs/studies.md").read_text(), re.M
    )
    for line in lines:
        assert main(compare(*shlex.split(line.replace("1000,2000,4000", "2,4,8")))) == 0, line
    assert len(arms_of(tmp_path / "runs/streams")) == len(arms_of(tmp_path / "runs/ablation")) == 4
    for study, along in {"budgets": "budgets", "widths": "sizes"}.items():
        (fit,) = json.loads((tmp_path / "runs" / study / "summary.json").read_text())["scaling"]
        assert (fit["along"], fit["kinds"]["mhc"]["baseline"], len(fit["kinds"]["mhc"]["points"])) == (
            along,
            "residual",
            3,
        )
