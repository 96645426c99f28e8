"""A comparison changes one thing: its baselines, its arms' names, and what its runs share."""

import json
import shutil

import pytest

from mhc_cli.main import main
from mhc_eval.reports.comparison_figures import _sizes
from mhc_training.config.settings import read_settings
from mhc_training.study.arms import read_arms, read_sweeps, varied
from mhc_training.study.baselines import choose_baselines
from mhc_training.study.running import Study
from support.runs import record, rows, snapshot, train_command
from support.small_models import small_config

pytestmark = pytest.mark.usefixtures("quick_reports")
RESIDUAL, MHC, HC = ({"hc_kind": kind} for kind in ("residual", "mhc", "hc"))
PAIR = ["residual", "mhc"]


@pytest.fixture
def compare(tmp_path):
    def command(*flags, **settings):
        shared = train_command(tmp_path, "study", **{"max_steps": 2, "num_hidden_layers": 1} | settings)
        return ["compare", *shared[1:], "--seeds", "1", *map(str, flags)]

    return command


@pytest.fixture
def study(compare, tmp_path):
    def open_study(settings=(), **grid):
        compare(**dict(settings))
        return Study(tmp_path / "study", read_settings(tmp_path / "study.yaml"), **{"seeds": 1} | grid)

    return open_study


def summary_of(folder):
    return json.loads((folder / "study/summary.json").read_text())


def final_loss(folder, arm):
    return rows(folder / f"study/runs/tiny-{arm}-seed0")[-1]["eval_loss"]


def test_each_width_is_set_against_the_residual_of_that_width(compare, tmp_path, capsys):
    assert main(compare("--kinds", "residual,mhc", "--vary", "hidden_size=16,128")) == 0
    summary, printed = summary_of(tmp_path), capsys.readouterr().out
    arms = summary["presets"]["tiny"]["kinds"]
    for width in (16, 128):
        mhc, residual = (f"{kind}+hidden_size={width}" for kind in ("mhc", "residual"))
        assert arms[mhc]["gap_at_equal_tokens"]["mean"] == final_loss(tmp_path, mhc) - final_loss(tmp_path, residual)
        assert f"{mhc} against {residual}: " in printed
    assert printed.count(" against ") == 2
    for axes in _sizes(summary).axes:
        low, high = axes.get_xlim()
        assert all(low < arm["flops"] < high for arm in arms.values())


@pytest.mark.parametrize(
    ("arms", "expected"),
    [
        ({"a": MHC, "b": HC, "c": RESIDUAL}, "ccc"),
        ({"a": MHC, "b": HC | {"hc_pre": "fixed"}, "c": HC}, "aaa"),
        (
            {name: kind | {"hc_mult": n} for name, kind, n in zip("abcd", [MHC, MHC, HC, HC], [2, 4] * 2, strict=True)},
            "aaab",
        ),
        ({"a": MHC | {"optim": "muon"}, "b": RESIDUAL, "c": MHC}, "cbb"),
        ({"a": MHC | {"hidden_size": 8}, "b": MHC | {"hidden_size": 16}}, "aa"),
        ({"a": RESIDUAL, "b": MHC, "c": MHC | {"hc_stream_dtype": "bfloat16"}}, "aab"),
        ({"a": RESIDUAL | {"learning_rate": 1}, "b": HC | {"learning_rate": 2}}, "aa"),
        ({"a": RESIDUAL, "b": HC, "c": MHC | {"hidden_size": 16}}, ["a", "a", None]),
    ],
)
def test_a_baseline_differs_in_one_thing(arms, expected):
    assert list(choose_baselines(arms, dict.fromkeys(arms)).values()) == list(expected)


def test_arms_on_other_tokens_are_not_compared():
    arms = {"a": MHC | {"sequence_length": 8}, "b": MHC | {"sequence_length": 16}}
    assert choose_baselines(arms, {"a": 8, "b": 16}) == {"a": None, "b": None}


def test_an_arms_file(compare, tmp_path, capsys):
    width = small_config().hidden_size
    lines = (
        "residual:",
        "mhc:",
        f"hc: {{hidden_size: {width}}}",
        "odd: {hc_kind: hc, hidden_size: 16, optim: sgd, hc_eps: 0.5}",
    )
    (tmp_path / "arms.yaml").write_text("\n".join(lines))
    assert main(compare("--arms", tmp_path / "arms.yaml", max_steps=1)) == 0
    for kind in ("residual", "mhc", "hc"):
        assert record(tmp_path / f"study/runs/tiny-{kind}-seed0")["model"]["hc_kind"] == kind
    arms, printed = summary_of(tmp_path)["presets"]["tiny"]["kinds"], capsys.readouterr()
    assert [arm["baseline"] for arm in arms.values()] == ["residual", "residual", "residual", None]
    assert arms["odd"]["gap_at_equal_tokens"] is None
    assert "odd has hc_kind=hc, hidden_size=16, optim=sgd, hc_eps=0.5." in printed.out
    assert "The arm odd will have no gap" in printed.err


def test_a_name_tells_the_kind(tmp_path):
    (tmp_path / "arms.yaml").write_text("Residual:\nhc+deep: {num_hidden_layers: 9}\nhc_like:")
    arms = read_arms(tmp_path / "arms.yaml")
    assert [arm["hc_kind"] for arm in arms.values()] == ["residual", "hc", "mhc"]
    assert list(varied({"hc+deep": arms["hc+deep"]}, read_sweeps(["hc_kind=hc,mhc"]), {})) == ["hc+deep", "mhc+deep"]


def test_a_residual_is_repeated_for_the_dtype_of_its_stream():
    sweeps = read_sweeps(["hc_stream_dtype=float32,bfloat16", "hc_mult=2,3"])
    assert list(varied({"residual": RESIDUAL}, sweeps, {})) == [
        "residual+hc_stream_dtype=float32",
        "residual+hc_stream_dtype=bfloat16",
    ]


def test_paths_get_short_names_that_last(compare, tmp_path, capsys):
    paths = [tmp_path / "secret/a/wide", tmp_path / "secret/b/wide"]
    for path, width in zip(paths, (16, 32), strict=True):
        small_config(intermediate_size=width).save_pretrained(path)
    flags = "--kinds", "mhc", "--vary"
    assert main(compare(*flags, f"model_config={paths[0]},{paths[1] / 'config.json'}", max_steps=1)) == 0
    first, second = summary_of(tmp_path)["kinds"]
    assert (first, second[:-6]) == ("mhc+model_config=wide", "mhc+model_config=wide-")
    for name in ("summary.json", "report.html"):
        assert "secret" not in (tmp_path / "study" / name).read_text().split("base64")[0]
    assert main(compare(*flags, f"model_config={paths[1] / 'config.json'},{paths[0]}", "--dry-run", max_steps=1)) == 0
    assert "0 to go, of 2" in capsys.readouterr().out


def test_a_config_may_not_bring_another_tokenizer(study, tmp_path):
    for size in (280, 290):
        small_config(vocab_size=size).save_pretrained(tmp_path / str(size))
    with pytest.raises(ValueError, match=r"vocabulary of 290, .* vocabulary of 280"):
        study({"vocab_size": None}, vary=[f"model_config={tmp_path / '280'},{tmp_path / '290'}"])


@pytest.mark.parametrize(
    ("settings", "sweep"),
    [
        ({"sequence_length": None}, "max_position_embeddings=16,32"),
        ({"global_batch_size": None, "per_device_train_batch_size": 2}, "gradient_accumulation_steps=1,2"),
    ],
)
def test_an_implied_batch_or_length_may_not_change_the_tokens(study, settings, sweep):
    with pytest.raises(ValueError, match=r"would read \d+ tokens"):
        study(settings, vary=[sweep])


@pytest.mark.parametrize(("given", "warmups"), [(None, [30, 120]), (10, [10, 40]), (0.1, [0.1, 0.1])])
def test_another_batch_warms_up_over_the_same_tokens(study, given, warmups):
    settings = {"max_steps": 150, "warmup_steps": given}
    planner = study(settings, kinds=["mhc"], vary=["global_batch_size=4,1"])._planner
    recipes = [planner.plan(variant).recipe for variant in planner.variants]
    assert [(recipe.max_steps, recipe.warmup_steps) for recipe in recipes] == list(
        zip([150, 600], warmups, strict=True)
    )


def test_a_schedule_that_always_falls_gives_no_figure_at_equal_time(study):
    planner = study(kinds=["mhc"], vary=["lr_scheduler_type=cosine,constant_with_warmup"])._planner
    assert [planner.facts(variant)["full_rate_share"] for variant in planner.variants] == [0, 1]


@pytest.fixture
def finished(study, tmp_path):
    study(kinds=PAIR).train()
    return tmp_path / "study"


def test_a_study_from_a_gpu_keeps_its_precision_and_times_one_machine(finished, compare, tmp_path, capsys):
    for run in finished.glob("runs/*"):
        stored = record(run) | {"device": "H100", "hc_stream_dtype": "bfloat16"}
        stored["training_arguments"] |= {"bf16": True, "use_cpu": False}
        (run / "run.json").write_text(json.dumps(stored))
    assert main(compare("--kinds", "residual,mhc,hc")) == 0
    added = record(finished / "runs/tiny-hc-seed0")
    assert (added["training_arguments"]["bf16"], added["hc_stream_dtype"]) == (True, "bfloat16")
    entry = summary_of(tmp_path)["presets"]["tiny"]["kinds"]["hc"]
    assert entry["seconds_per_step"] is entry["gap_at_equal_time"] is None
    assert "Times are from 1 x H100. They leave out 1 of the runs" in capsys.readouterr().out


def test_a_damaged_or_foreign_run_is_named_before_any_training(finished, compare, refusal):
    metrics, command = finished / "runs/tiny-mhc-seed0/metrics.jsonl", compare("--seeds", 2)
    whole = metrics.read_text()
    for text, state in ((whole[:-20], "cut short"), ("", "cut short"), ("{}\n", "damaged")):
        metrics.write_text(text)
        assert f"{metrics} is {state}" in refusal(*command)
    metrics.write_text(whole)
    shutil.copytree(finished / "runs/tiny-residual-seed0", copy := finished / "runs/tiny-hc-seed0")
    assert "has hc_kind = 'residual', but its study has 'hc'" in refusal(*command, "--kinds", "residual,hc")
    shutil.rmtree(copy)
    (finished / "study.json").unlink()
    assert "has weight_decay = None, but its study has 0.5" in refusal(*command, "--weight-decay", 0.5)
    assert len(list(finished.glob("runs/*"))) == 2


def test_a_job_that_waited_sees_what_another_did(study, tmp_path):
    late, conflicting = study(kinds=["residual", "hc"]), study({"weight_decay": 0.5}, kinds=PAIR)
    study(kinds=PAIR).train()
    before = snapshot(tmp_path / "study")
    with pytest.raises(ValueError, match=r"has the default weight_decay, not 0\.5"):
        conflicting.train()
    assert snapshot(tmp_path / "study") == before
    late.train()
    stored = json.loads((tmp_path / "study/study.json").read_text())
    assert [row["arm"] for row in stored["runs"]] == list(stored["arms"]) == ["residual", "mhc", "hc"]
