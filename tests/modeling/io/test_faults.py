"""An output folder under a kill at every step, failed reads and failed writes."""

import errno
import os
import resource
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from modeling_mhc.io.output_folder import RECORD, OutputFolder
from support.disks import failing_reads, states_during, visible_files
from support.exports import saved_model
from support.runs import byte_tokenizer

OLD = {"config.json": b"old config", "model.safetensors": b"old weights", "stale.txt": b"old", "same.txt": b"same"}
NEW = {"config.json": b"new config", "model.safetensors": b"new weights", "same.txt": b"same", "a/b/c.txt": b"new"}


def saving(files):
    def save(folder):
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    return save


def publish(path, files, **options):
    folder = OutputFolder(path, "model")
    with folder.locked():
        folder.publish(saving(files), replacing=folder.files, **options)


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        with mock.patch("sys.dont_write_bytecode", True):  # Python would cache a truncated .pyc file.
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_an_edited_file_is_there_at_every_moment_of_its_replacement(tmp_path):
    (path := tmp_path / "study").mkdir()
    OutputFolder(path, "study").write("study.json", "old")
    (path / "study.json").write_text("edited")
    states = states_during(lambda: OutputFolder(path, "study").write("study.json", "new"), path, tmp_path / "states")
    assert {(state / "study.json").read_text() for state in states} == {"edited", "new"}
    for state in states:
        OutputFolder(state, "study").write("study.json", "new")
        assert sorted(visible_files(state).values()) == [b"edited", b"new"]


def test_a_kill_at_any_step_of_publishing_mixes_no_models_and_loses_no_edit(tmp_path):
    publish(path := tmp_path / "model", OLD)
    (path / "model.safetensors").write_bytes(b"my weights")
    before = visible_files(path)
    for state in states_during(lambda: publish(path, NEW), path, tmp_path / "states"):
        files = visible_files(state)
        assert b"my weights" in files.values()
        if "config.json" in files:
            assert {name: files[name] for name in files if "edited" not in name} in (before, NEW)
        publish(state, NEW)
        # The digest is `printf "my weights" | sha256sum`. No loader treats a file with this suffix as weights.
        assert visible_files(state) == NEW | {"model.safetensors.edited-aa88371d": b"my weights"}
        assert not (state / ".mhc-draft").exists()


def test_publishing_the_same_files_again_touches_none(tmp_path):
    publish(path := tmp_path / "model", OLD)
    states = states_during(lambda: publish(path, OLD), path, tmp_path / "states")
    assert [visible_files(state) for state in states] == [OLD] * len(states)


def test_an_edited_file_is_not_removed_and_its_copy_is_not_replaced(tmp_path):
    folder = OutputFolder(tmp_path, "inspect")
    for _ in range(2):
        folder.write("gains.svg", "ours")
        (tmp_path / "gains.svg").write_text("edited")
        folder.remove("gains.svg")
        [copy] = [path for path in tmp_path.glob("gains.edited-*.svg") if path.read_text() == "edited"]
        copy.write_text("edited twice")
    assert list(visible_files(tmp_path).values()) == [b"edited twice"] * 2


def test_the_only_copy_of_a_model_is_kept_if_it_cannot_be_moved_in(tmp_path):
    (tmp_path / "same.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"holds same\.txt.* are in .*\.mhc-draft\. The next"):
        publish(tmp_path, NEW, is_only_copy=True)
    assert visible_files(tmp_path / ".mhc-draft") == NEW
    assert visible_files(tmp_path) == {"same.txt": b"mine"}


@pytest.mark.parametrize("name", ["results.md", RECORD])
@pytest.mark.parametrize(("times", "error"), [(2, "which this command did not write"), (99, "Stale file handle")])
def test_a_failed_read_does_not_pass_for_a_missing_file(tmp_path, name, times, error):
    OutputFolder(tmp_path, "inspect").write("report.html", "ours")
    (tmp_path / "results.md").write_text("mine")
    with failing_reads(tmp_path / name, times) as failed, pytest.raises(OSError, match=error):
        OutputFolder(tmp_path, "eval").write("results.md", "ours")
    assert failed
    assert (tmp_path / "results.md").read_text() == "mine"


WRITERS = {
    "numpy": lambda folder: np.zeros(10_000).tofile(folder / "large.gguf"),
    "safetensors": lambda folder: save_file({"a": torch.zeros(10_000)}, folder / "large.safetensors"),
    "torch": lambda folder: torch.save(torch.zeros(10_000), folder / "large.pt"),
    "python": lambda folder: (folder / "large.txt").write_text("a" * 10_000),
    "tokenizers": lambda folder: byte_tokenizer().backend_tokenizer.save(str(folder / "large.json")),
}


@pytest.mark.parametrize("library", WRITERS)
def test_a_failed_write_names_its_file_and_its_cause(tmp_path, library):
    def save(folder):
        saving({"small.txt": b"small"})(folder)
        os.utime(folder / "small.txt", (0, 0))
        WRITERS[library](folder)

    publish(tmp_path, OLD)
    expected = rf"^Could not write to {tmp_path}/large\.\w+ \(File too large\); its disk had [\d,]+ MiB free\.$"
    with pytest.raises(OSError, match=expected), files_limited_to(2000):
        OutputFolder(tmp_path, "model").publish(save, replacing=OLD)
    assert visible_files(tmp_path) == OLD
    assert not (tmp_path / ".mhc-draft").exists()


def test_a_failed_write_of_a_report_names_it_and_keeps_the_old_one(tmp_path):
    (folder := OutputFolder(tmp_path, "eval")).write("results.md", "old")
    with pytest.raises(OSError, match=rf"write to {tmp_path}/results\.md \(File too large\)"), files_limited_to(2000):
        folder.write("results.md", "a" * 3000)
    assert visible_files(tmp_path) == {"results.md": b"old"}


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error", "/source/a"), RuntimeError("NCCL error")])
def test_another_failure_is_not_called_a_failed_write(tmp_path, error):
    def save(folder):
        saving(NEW)(folder)
        raise error

    with pytest.raises(type(error)) as caught:
        OutputFolder(tmp_path, "model").publish(save)
    assert caught.value is error


@pytest.mark.parametrize(("target", "name"), [("gguf", "model-F32.gguf"), ("xing4_0", "model.safetensors")])
def test_an_export_names_the_file_that_did_not_fit(tmp_path, refusal, monkeypatch, target, name):
    monkeypatch.setattr(OutputFolder, "publish", files_limited_to(50_000)(OutputFolder.publish))
    model, output = saved_model(tmp_path / "model"), tmp_path / "new/export"
    command = "export", model, "--format", target, "--allow-drift", "--output-dir", output
    assert f"error: Could not write to {output / name} (File too large)" in refusal(*command)
    assert not (tmp_path / "new").exists()
