"""No command changes a file that it did not write."""

import errno
import os
import random
import shutil

import pytest

from mhc_cli.main import main
from modeling_mhc.io.output_folder import RECORD, OutputFolder
from support.processes import ROOT
from support.runs import snapshot, train, train_command
from support.stock_models import saved, stock

AWKWARD = [
    *("model_backup.safetensors", "model-best.safetensors", "model.safetensors.bak", "tokenizer_old.json", "README.md"),
    *(
        ".draft/a",
        ".lock",
        ".run.json.draft",
        "checkpoint-best/model.safetensors",
        "checkpoint-007/a",
        "checkpoint-99/a",
    ),
    *(
        "checkpoint-2/notes.txt",
        "samples/mine.jsonl",
        "results.old.md",
        "plot.png",
        "runs/mine/run.json",
        "* é [1].txt",
    ),
]
TAKEN = [
    "results.md",
    "report.html",
    "gains.png",
    "config.json",
    "tokenizer.json",
    "metrics.jsonl",
    "checkpoint-3/a",
    "samples",
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    saved(stock("llama"), folder / "stock")
    train(folder, "model", max_steps=1)
    return folder


def commands(kind, inputs):
    model, data = inputs / "model", inputs / "corpus.jsonl"
    config = train_command(inputs, "small", num_hidden_layers=1, max_steps=2, save_steps=1, save_total_limit=1)[1:3]
    training = ["train", *config]
    scoring = ["eval", model, "--text", data, "--limit", 1]
    inspecting = ["inspect", model, "--data", data, "--max-tokens", 8]
    return {
        "run": [training, [*training, "--resume", "--max-steps", 4], [*training, "--overwrite", "--max-steps", 1]],
        "results": [scoring, [*scoring, "--overwrite"]],
        "inspection": [inspecting, inspecting],
        "study": [["compare", *config, "--kinds", "residual,mhc", "--seeds", 1], ["compare"]],
        "upgrade": [["upgrade", inputs / "stock"], [*training, "--overwrite"]],
    }[kind]


def plant(folder, names):
    planted = {}
    for path in (folder / name for name in names):
        if not path.exists() and not any(parent.is_file() for parent in path.parents):
            path.parent.mkdir(parents=True, exist_ok=True)
            planted[path] = path.name.encode() + b" is mine"
            path.write_bytes(planted[path])
    return planted


@pytest.mark.parametrize("kind", ["run", "results", "inspection", "study", "upgrade"])
@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.usefixtures("quick_reports")
def test_a_users_files_come_through_every_command(tmp_path, inputs, capsys, kind, seed):
    """With seed 0 none is in the way and every command must work. Otherwise one may refuse, and names the file."""
    pick, mine = random.Random(f"{kind}{seed}"), {}
    for index, command in enumerate(commands(kind, inputs)):
        names = [name for name in AWKWARD if index or (kind != "upgrade" and not name.startswith("checkpoint-2"))]
        mine |= plant(tmp_path, pick.sample(names, len(names) // (1 + seed)) + pick.sample(TAKEN, 4 * seed))
        status = main([*map(str, command), "--output-dir", str(tmp_path)])
        said = capsys.readouterr().err
        assert {path: path.read_bytes() for path in mine} == mine
        if status:
            assert seed or "checkpoint-2" in said
            assert (
                any(f"holds {path.relative_to(tmp_path).parts[0]}" in said for path in mine) or "already holds" in said
            )


def test_a_file_in_the_way_is_refused_before_any_work(tmp_path, inputs, refusal):
    before = plant(tmp_path, ["results.md", "gains.png", "config.json"])
    for kind, name in {
        "results": "results.md",
        "inspection": "gains.png",
        "study": "gains.png",
        "run": "config.json",
    }.items():
        assert f"holds {name}, which this" in refusal(*commands(kind, inputs)[0], "--output-dir", tmp_path)
    assert "holds config.json" in refusal(*commands("run", inputs)[2], "--output-dir", tmp_path)
    assert snapshot(tmp_path) == before


def test_a_run_with_no_record_of_its_files_keeps_a_backup_too(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/data/run_format_1", tmp_path / "copy"))
    mine = plant(tmp_path / "copy/run", ["model_backup.safetensors", "checkpoint-2/notes.txt", "checkpoint-1/a"])
    assert main(["train", "--output-dir", "run", "--resume", "--save-total-limit", "1"]) == 0
    assert {path: path.read_bytes() for path in mine} == mine
    assert os.listdir("run/checkpoint-2") == ["notes.txt"]  # noqa: PTH208


def test_a_report_that_was_edited_is_kept_beside_the_new_one(tmp_path):
    folder = OutputFolder(tmp_path, "eval")
    for content in ("first", "second"):
        folder.write("results.md", content)
    (tmp_path / "results.md").write_text("second, with my notes")
    folder.write("results.md", "third")
    assert sorted(path.read_text() for path in tmp_path.glob("*.md")) == ["second, with my notes", "third"]


def test_a_record_cannot_claim_a_file_outside_its_folder(tmp_path):
    (tmp_path / RECORD).write_text('{"format_version": 1, "files": {"model": {"../mine": null}}}')
    with pytest.raises(ValueError, match="outside its folder"):
        OutputFolder(tmp_path, "model").remove("../mine")


def test_every_file_has_the_umasks_mode(tmp_path, inputs, request):
    earlier = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(earlier))
    assert main(["upgrade", str(inputs / "stock"), "--output-dir", str(tmp_path / "up")]) == 0
    files = [*snapshot(train(tmp_path, max_steps=1)), *snapshot(tmp_path / "up")]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o644}


def test_a_file_system_with_no_locks_gets_a_warning(tmp_path, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    assert (train(tmp_path, max_steps=1) / "model.safetensors").exists()
    assert "has no locks" in caplog.text
