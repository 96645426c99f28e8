"""What earlier releases stored. The samples are never written again."""

import errno
import json
import re
import shlex
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from mhc_eval.benchmarks.results import Results
from mhc_training.config.plan import make_plan
from mhc_training.recipe import Recipe
from mhc_training.study.running import Study
from modeling_mhc.io.adapters import find_base
from modeling_mhc.io.formats import STUDY
from support.faults import signal_at
from support.processes import ROOT, two_ranks
from support.runs import in_children, record, rows, sentences, snapshot
from support.small_models import assert_same

UPGRADED = ROOT / "tests/data/upgraded_format_1"


def test_an_upgraded_model_and_its_adapter_give_their_logits():
    expected = {key: torch.tensor(value) for key, value in json.loads((UPGRADED / "logits.json").read_text()).items()}
    model, report = AutoModelForCausalLM.from_pretrained(UPGRADED, output_loading_info=True)
    assert not any(report.values())
    assert_same(model(expected["input_ids"]).logits[0, -1], expected["logits"])
    adapted = PeftModel.from_pretrained(model, UPGRADED / "adapter")
    assert_same(adapted(expected["input_ids"]).logits[0, -1], expected["adapted_logits"])


def test_an_inspection_is_still_known_as_its_models(capsys):
    assert main(["push", str(UPGRADED), "me/model", "--dry-run", "--stability", str(UPGRADED)]) == 0
    assert "Measured on 8 tokens" in capsys.readouterr().out


def test_a_study_keeps_its_grid_and_settings(tmp_path):
    study = Study(shutil.copytree(ROOT / "tests/data/study_format_1", tmp_path / "study"), {})
    runs = [(path.name, study._planner.steps(run.variant)) for run, path in study._runs.items()]
    assert (len(runs), runs[-1]) == (18, ("deep-mhc-seed2", 300))


def test_a_study_of_format_1_keeps_the_recipe_of_its_runs(tmp_path, monkeypatch):
    recipes = []

    def plan_only(settings, path, preset_recipe, **_):
        recipes.append((plan := make_plan(settings, path, preset_recipe=preset_recipe)).recipe)
        assert (plan.config.hc_sinkhorn_order, plan.settings["special_tokens"]) == ("columns_first", "parse")
        raise KeyboardInterrupt

    monkeypatch.setattr("mhc_training.study.job.train", plan_only)
    folder = shutil.copytree(ROOT / "tests/data/study_format_1", tmp_path / "study")
    shutil.copytree(ROOT / "tests/data/run_format_1/run", begun := folder / "runs/tiny-lite-seed0")
    edit(folder / "study.json", data=str(ROOT / "tests/data/run_format_1/corpus.jsonl"), pretraining_tp=2)
    for _ in range(2):  # The second reads the file as the first wrote it anew.
        with pytest.raises(KeyboardInterrupt):
            Study(folder, {}).train()
    assert recipes == [Recipe(**record(begun)["recipe"] | {"max_steps": 300})] * 2


def edit(path, **settings):
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"settings": stored["settings"] | settings}))


@pytest.fixture
def old_run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/run_format_1", tmp_path / "copy"))
    return tmp_path / "copy/run"


@pytest.mark.parametrize("marks", [None, {"began_in_format": 1}], ids=["format 1", "resumed by format 2"])
def test_an_old_run_goes_on_under_todays_settings_and_says_so_once(old_run, capsys, marks):
    lines = (old_run.parent / "corpus.jsonl").read_text().splitlines(keepends=True)
    (texts := old_run.parent / "texts").mkdir()
    for name, part in (("test.jsonl", lines[:5]), ("train.jsonl", lines[5:])):  # It read every split.
        (texts / name).write_text("".join(part))
    edit(old_run / "run.json", data=str(texts), gradient_checkpointing=True, pretraining_tp=2, **marks or {})
    (old_run / "run.json").write_text(json.dumps(record(old_run) | {"format_version": 2 if marks else 1}))
    for steps, notices in ((4, 1), (5, 0)):
        edited = record(old_run)
        (old_run / "run.json").write_text(json.dumps(edited | {"model": edited["model"] | {"pretraining_tp": 2}}))
        assert main(["train", "--output-dir", "run", "--resume", "--max-steps", str(steps)]) == 0
        assert capsys.readouterr().err.count("is from an earlier release") == notices
    settings = record(old_run)["settings"]
    assert (settings["split"], settings["special_tokens"], settings["activation_checkpointing"]) == (
        "all",
        "parse",
        True,
    )


@pytest.mark.parametrize("cause", ["tokens at the start of a document", "order of the sequences", "no field"])
def test_a_run_that_cannot_go_on_gives_a_line_that_carries_on(old_run, refusal, monkeypatch, cause):
    corpus = old_run.parent / "corpus.jsonl"
    clean = corpus.read_text()
    if cause == "no field":
        rows = [{"body": json.loads(line)["text"], "more": [99 * "a "]} for line in clean.splitlines()]
        corpus.write_text("\n".join(map(json.dumps, rows)))
    elif "order" in cause:
        monkeypatch.setattr("mhc_training.data.sampling.order.MAX_LISTED", 0)
    else:
        monkeypatch.setattr("mhc_training.data.corpus.opening_tokens", lambda tokenizer: [5])
    before, message = snapshot(old_run), refusal("train", "--output-dir", "run", "--resume")
    assert cause in message
    assert snapshot(old_run) == before
    corpus.write_text(clean)
    line = shlex.split(message.partition("from its weights: mhc ")[2])
    assert main([*line, "--max-steps", "1", "--sequence-length", "16"]) == 0
    assert record(old_run.with_name("run-continued"))["settings"]["model"] == str(old_run / "checkpoint-2")


@pytest.mark.parametrize("sample", ["results_format_1", "run_format_2/scores", "results_format_3"])
def test_results_open_whole(sample):
    stored = json.loads((ROOT / "tests/data" / sample / "results.json").read_text())["results"]
    opened = Results(ROOT / "tests/data" / sample).entries
    assert [[entry["score"] for entry in tasks.values()] for tasks in opened.values()] == [
        [entry["score"] for entry in tasks.values()] for tasks in stored.values()
    ]


def test_only_the_migrations_know_of_an_earlier_format():
    knows = re.compile(r"format[ _]?[12]\b|began_in|format_version.\]\s*(<|==)", re.IGNORECASE)
    sources = [path for marker in ROOT.glob("[!.]*/**/py.typed") for path in marker.parent.rglob("*.py")]
    assert {path.parent for path in sources if knows.search(path.read_text())} == {ROOT / "modeling_mhc/io/formats"}


def test_an_adapter_of_format_2_finds_its_base_and_its_results_are_its_own():
    sample = ROOT / "tests/data/run_format_2"
    assert find_base(sample / "adapter", "gone") == str((sample / "run/checkpoint-2").resolve())
    results = Results(sample / "scores")
    results.check_room({"model": ["text"]})
    assert results.entries["model"]["text"]["samples"] == 1


@pytest.mark.parametrize(
    ("version", "form", "special_tokens"), [(2, "columns_first", "parse"), (3, "rows_first", "text")]
)
@pytest.mark.usefixtures("quick_reports")
def test_a_stopped_study_goes_on_as_it_began(tmp_path, monkeypatch, version, form, special_tokens):
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/data/study_format_{version}", tmp_path / "sample"))
    assert main(["compare", "--output-dir", "study"]) == 0
    stopped, added = (tmp_path / f"sample/study/runs/tiny-{kind}-seed0" for kind in ("mhc", "residual"))
    for run in (stopped, added):
        assert record(run)["model"]["hc_sinkhorn_order"] == form
        assert record(run)["settings"].get("special_tokens", "text") == special_tokens
    assert [row["step"] for row in rows(stopped)] == [1, 2]


STUDIES = ["stopped_study_format_1", "grown_study_format_2", "grown_study_format_3"]
RESUME_STUDY = ["compare", "--output-dir", "study"]
RESUME_RUN = ["train", "--output-dir", "run", "--resume"]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    def enter_a_copy(sample):
        monkeypatch.chdir(copy := shutil.copytree(ROOT / "tests/data" / sample, tmp_path / "sample"))
        return copy

    return enter_a_copy


def losses(run):
    return [row[key] for row in rows(run) for key in ("loss", "eval_loss") if key in row]


def assert_finished_as_before(sample):
    """`expected.json` has the runs as they were when an earlier release had finished the study."""
    expected = json.loads((sample / "expected.json").read_text())
    assert {run.name for run in (sample / "study/runs").iterdir()} == expected.keys()
    for name, facts in expected.items():
        run = sample / "study/runs" / name
        assert (run / "config.json").is_file()
        if expected_losses := facts.pop("losses", None):  # Those of a stopped run in float32.
            assert losses(run) == pytest.approx(expected_losses, rel=1e-5)
        assert {key: record(run)[key] for key in facts} == facts


@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.usefixtures("quick_reports")
def test_a_study_keeps_its_folders_recipes_and_streams_and_drops_what_did_nothing(enter, name):
    sample = enter(name)
    before = snapshot(sample)
    assert main([*RESUME_STUDY, "--dry-run"]) == 0
    assert snapshot(sample) == before
    finished = {path.parent: snapshot(path.parent) for path in sample.glob("study/runs/*/config.json")}
    assert finished
    assert main(RESUME_STUDY) == 0
    assert_finished_as_before(sample)
    assert {run: snapshot(run) for run in finished} == finished

    after = snapshot(sample / "study/runs")
    assert json.loads((sample / "study/study.json").read_text())["format_version"] == 4
    assert main(RESUME_STUDY) == 0
    assert snapshot(sample / "study/runs") == after


@pytest.mark.usefixtures("quick_reports", "only_built_in_kinds")
def test_a_study_keeps_its_options_its_learning_rate_scales_and_its_shared_hardware(enter):
    sample = enter("study_format_4")
    assert main([*RESUME_STUDY, "--plugin", "low_rank.py"]) == 0
    assert_finished_as_before(sample)
    assert record(sample / "study/runs/tiny-low_rank-seed0")["model"]["hc_options"] == {"rank": 2}
    assert json.loads((sample / "study/summary.json").read_text())["runs_on_shared_hardware"] == 2


@pytest.mark.parametrize(
    ("target", "call", "version"),
    [
        ("mhc_training.study.running.write_json", 1, 2),
        ("mhc_training.study.running.Study._log_notices", 1, 4),
        ("transformers.Trainer.training_step", 2, 4),
    ],
    ids=["before study.json is replaced", "just after", "before a new checkpoint"],
)
@pytest.mark.usefixtures("quick_reports")
def test_a_study_that_is_killed_as_it_is_migrated_goes_on(enter, target, call, version):
    sample = enter("grown_study_format_2")
    edit(sample / "study/study.json")  # Its digest is no longer the one in the folder's list.
    assert in_children(RESUME_STUDY, partial(signal_at, signal.SIGKILL, target, call))[0] == [-signal.SIGKILL]
    assert json.loads((sample / "study/study.json").read_text())["format_version"] == version
    assert main(RESUME_STUDY) == 0
    assert_finished_as_before(sample)
    assert not list(sample.glob("study/study.edited*"))


@pytest.mark.usefixtures("quick_reports")
def test_a_study_whose_file_was_left_renamed_as_edited_goes_on(enter):
    sample = enter("grown_study_format_3")
    (sample / "study/study.json").rename(sample / "study/study.edited-0123abcd.json")
    assert main(RESUME_STUDY) == 0
    assert_finished_as_before(sample)
    assert (sample / "study/study.json").is_file()


def test_a_failed_read_does_not_drop_a_run_from_an_old_study(enter, refusal, monkeypatch):
    sample, read = enter("grown_study_format_2"), Path.read_bytes
    before = snapshot(sample)

    def stale(path):
        if path.match("tiny-mhc-seed0/run.json"):
            raise OSError(errno.ESTALE, "Stale file handle", str(path))
        return read(path)

    with monkeypatch.context() as on_a_network_disk:
        on_a_network_disk.setattr(Path, "read_bytes", stale)
        assert "Stale file handle" in refusal(*RESUME_STUDY)
    assert snapshot(sample) == before


def test_old_arms_lose_a_false_kind_and_a_path_from_their_names_and_keep_their_runs(enter):
    study = enter("study_format_3") / "study"
    arms = {
        "residual": {"hc_kind": "mhc"},
        "mhc+model_config=_home_me_a_wide": {"hc_kind": "mhc", "model_config": "/home/me/a/wide"},
        "mhc+model_config=_home_me_b_wide": {"hc_kind": "mhc", "model_config": "/home/me/b/wide"},
    }
    (study / "runs/tiny-mhc-seed0").rename(study / "runs/tiny-residual-seed0")
    stored = json.loads((study / "study.json").read_text())
    (study / "study.json").write_text(json.dumps(stored | {"kinds": list(arms), "arms": arms}))
    opened = STUDY.read(study / "study.json")
    names = ["mhc+named=residual", "mhc+model_config=wide", "mhc+model_config=wide-3"]
    assert (opened["kinds"], opened["arms"]) == (names, dict(zip(names, arms.values(), strict=True)))

    (study / "study.json").write_text(
        json.dumps(stored | {"kinds": ["residual"], "arms": {"residual": arms["residual"]}})
    )
    folders = {run.variant.arm: path.name for run, path in Study(study, {}, kinds=[names[0], "residual"])._runs.items()}
    assert folders == {"mhc+named=residual": "tiny-residual-seed0", "residual": "tiny-residual-seed0.2"}


def test_a_damaged_run_of_an_old_study_is_named_and_nothing_is_stored(enter, refusal):
    sample = enter("grown_study_format_2")
    (sample / "study/runs/tiny-mhc-seed0/run.json").write_text("{}")
    before = snapshot(sample)
    assert "tiny-mhc-seed0/run.json is damaged" in refusal(*RESUME_STUDY)
    assert snapshot(sample) == before


def test_a_setting_that_did_nothing_is_refused_only_if_it_is_given_again(enter, refusal):
    enter("stopped_study_format_1")
    run, flag = ["train", "--output-dir", "study/runs/tiny-mhc-seed0", "--resume"], ["--hub-model-id", "me/model"]
    for command in (RESUME_STUDY, run):
        assert "hub_model_id would have no effect" in refusal(*command, *flag)
    assert main(run) == 0


@pytest.mark.parametrize(
    ("saved_as", "processes"),
    [
        ("whole", 1),
        ("shards", 1),
        pytest.param("whole", 2, marks=pytest.mark.slow),
        pytest.param("shards", 2, marks=pytest.mark.slow),
    ],
)
def test_muons_state_of_format_3_resumes_to_the_same_losses(enter, saved_as, processes):
    sample = enter("muon_run_format_3")
    if saved_as == "shards":
        shutil.rmtree(sample / "run/checkpoint-2")
        (sample / "shards").rename(sample / "run/checkpoint-2")
    if processes == 1:
        assert main(RESUME_RUN) == 0
    else:
        statuses, log = in_children([*RESUME_RUN, "--fsdp", "true"], environments=two_ranks())
        assert not any(statuses), log
    assert losses(sample / "run") == pytest.approx(losses(sample), rel=1e-5)


def test_muons_state_is_still_migrated_once_the_runs_record_has_been(enter):
    sample = enter("muon_run_format_3")
    kill = partial(signal_at, signal.SIGKILL, "transformers.Trainer.training_step", call=3)
    assert in_children(RESUME_RUN, kill)[0] == [-signal.SIGKILL]
    assert record(sample / "run")["format_version"] == 4
    assert [path.name for path in sample.glob("run/checkpoint-*")] == ["checkpoint-2"]
    assert main(RESUME_RUN) == 0
    assert losses(sample / "run") == pytest.approx(losses(sample), rel=1e-5)


@pytest.mark.usefixtures("quick_reports")
def test_a_study_keeps_the_rates_that_it_found(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/tuned_study_format_3", tmp_path / "sample"))
    before = set((runs := tmp_path / "sample/study/runs").iterdir())
    assert main(["compare", "--output-dir", "study"]) == 0
    assert {run.name for run in set(runs.iterdir()) - before} == {"tiny-residual-lr0.4-seed0", "tiny-mhc-lr0.4-seed0"}


@pytest.mark.parametrize("version", [1, 2])
def test_shards_give_their_text(capsys, version):
    assert main(["data", str(ROOT / f"tests/data/shards_format_{version}"), "--show", "99"]) == 0
    assert sorted(map(json.loads, capsys.readouterr().out.splitlines())) == sentences(30)
