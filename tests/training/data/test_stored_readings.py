"""Work that earlier releases began on files whose encoding, field or header they guessed.

Each sample was stopped after its first step or shard, and holds the digest that its release computed.
"""

import json
import shutil
from pathlib import Path

import pytest

from mhc_cli.main import main
from support.processes import ROOT
from support.runs import record, rows, snapshot, write_json_lines

RESUME = ["train", "--output-dir", "run", "--resume"]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/data/guessed_readings", samples := tmp_path / "samples")
    return lambda name: monkeypatch.chdir(samples / name)


def assert_resumes(*flags):
    """The flags are needed once, and the run then keeps them."""
    digest = record(Path("run"))["data"]["digest"]
    assert main([*RESUME, *flags]) == 0
    assert main([*RESUME, "--max-steps", "3"]) == 0
    assert record(Path("run"))["data"]["digest"] == digest
    assert [row["step"] for row in rows(Path("run")) if "loss" in row][-2:] == [2, 3]


@pytest.mark.parametrize(
    ("sample", "causes_and_flags"),
    [
        (
            "run_format_1",  # A table in Windows-1252, with a title and semicolons.
            [("--encoding cp1252", ["--encoding", "cp1252"]), ("'No', 'Speech'", ["--text-field", "Speech"])],
        ),
        (
            "run_format_2",  # Three files with three fields, one of them the first row of a table with no header.
            [
                ("'question', 'answer'", ["--text-field", "question"]),
                ("'Good film'", ["--text-field", "Good film"]),
                ("The fields are 'text'", ["--text-field", "text"]),
            ],
        ),
        (
            "run_format_3",  # UTF-8 with one stray byte, all of which was read as Windows-1252.
            [("--encoding cp1252", ["--encoding", "cp1252"])],
        ),
    ],
)
def test_a_run_is_told_each_flag_that_it_needs_and_resumes_with_them(enter, refusal, sample, causes_and_flags):
    enter(sample)
    before, flags = snapshot(Path()), []
    for cause, more in causes_and_flags:
        message = refusal(*RESUME, *flags)
        for part in (cause, more[0], "Add the flag to --resume"):
            assert part in message
        flags += more
    assert snapshot(Path()) == before
    assert_resumes(*flags)


def test_a_flag_that_gives_other_documents_does_not_resume_a_run(enter, refusal):
    enter("run_format_1")
    for encoding, field in (("cp1251", "Speech"), ("cp1252", "No")):
        message = refusal(*RESUME, "--encoding", encoding, "--text-field", field)
        assert "the corpus differs from the one that the run began with" in message


def test_a_run_on_a_json_file_past_the_limit_resumes_on_a_copy_in_json_lines(enter, refusal, monkeypatch):
    enter("run_format_3")
    monkeypatch.setattr("mhc_training.data.readers.records.MAX_JSON", 100)
    message = refusal(*RESUME, "--encoding", "cp1252")
    assert "Save it as JSON Lines" in message
    assert "name a converted copy with --data" in message
    documents = [each["text"] for each in json.loads(Path("corpus.json").read_text(encoding="cp1252"))]
    assert_resumes("--data", str(write_json_lines(Path("copy.jsonl"), documents)))


@pytest.mark.usefixtures("quick_reports")
@pytest.mark.parametrize("has_copy", [False, True], ids=["flags", "converted copy"])
def test_a_study_goes_on_with_the_same_documents_and_no_others(enter, refusal, has_copy):
    enter("study_format_3")
    command, flags = ["compare", "--output-dir", "study"], ["--encoding", "cp1252", "--text-field", "content"]
    stopped, added = (Path(f"study/runs/tiny-{kind}-seed0") for kind in ("mhc", "residual"))
    before, digest = snapshot(Path()), record(stopped)["data"]["digest"]
    assert "--encoding cp1252" in refusal(*command)
    assert "'id', 'content'. Name the one that holds the text with --text-field" in refusal(*command, *flags[:2])
    assert "The corpus has changed" in refusal(*command, "--encoding", "cp1251", *flags[2:])
    assert snapshot(Path()) == before

    if has_copy:
        lines = Path("corpus.jsonl").read_text(encoding="cp1252").splitlines()
        flags = ["--data", str(write_json_lines(Path("copy.jsonl"), [json.loads(line)["content"] for line in lines]))]
    assert main([*command, *flags]) == 0
    assert [record(run)["data"]["digest"] for run in (stopped, added)] == [digest, digest]
    assert [row["step"] for row in rows(stopped)] == [1, 2]
    assert main(command) == 0  # The study has stored the flags.


def test_unfinished_shards_keep_what_they_have(enter, refusal, capsys):
    enter("shards_format_2")
    command = ["tokenize", "corpus.tsv", "--tokenizer", "../run_format_3/run", "--output-dir", "shards"]
    assert "--encoding utf-16-le" in refusal(*command)
    command += ["--encoding", "utf-16-le"]
    assert "The fields are 'id', 'review'" in refusal(*command)
    assert "the shards of another corpus" in refusal(*command, "--text-field", "id")
    assert main([*command, "--text-field", "review"]) == 0
    assert "in 2 shards, 1 of them kept from before" in capsys.readouterr().err

    assert main(["data", "shards", "--show", "99"]) == 0
    lines = Path("corpus.tsv").read_text(encoding="utf-16-le").splitlines()[1:]
    assert sorted(map(json.loads, capsys.readouterr().out.splitlines())) == [line.split("\t")[1] for line in lines]
