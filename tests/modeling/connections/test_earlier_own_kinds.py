"""What earlier releases stored for a user's own kind, with the code that they cut out of the user's file."""

import json
import shlex
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from mhc_cli.plugins import run_plugins
from mhc_configuration.remote_code.files import COPIED_FILES
from modeling_mhc import MHCDeepseekV3ForCausalLM
from support.own_kinds import KEY, files_holding, write
from support.processes import ROOT
from support.runs import byte_tokenizer, rows
from support.small_models import assert_same

pytestmark = pytest.mark.usefixtures("only_built_in_kinds")
ENTRY = "modeling_mhc_deepseek_v3.py"
each_release = pytest.mark.parametrize(("version", "kind"), [(2, "row_stochastic"), (3, "momentum")])


def sample(version, folder):
    shutil.copytree(ROOT / f"tests/data/own_kind_format_{version}", folder)
    for name in COPIED_FILES:  # These files are too large to commit, and are never run when our package is installed.
        (folder / "model" / name).touch()
    return folder


def assert_its_logits(model, folder):
    stored = json.loads((folder / "model/logits.json").read_text())
    assert_same(model(torch.tensor(stored["input_ids"])).logits[0, -1], torch.tensor(stored["logits"]))


@each_release
def test_a_model_loads_with_its_class_and_is_saved_again_with_no_code(tmp_path, caplog, version, kind):
    folder = sample(version, tmp_path / "sample")
    assert ENTRY in files_holding(f'("{kind}")', folder / "model")
    run_plugins([str(folder / f"{kind}.py")])
    assert_its_logits(model := MHCDeepseekV3ForCausalLM.from_pretrained(folder / "model"), folder)
    model.save_pretrained(folder / "model")
    assert files_holding(f'("{kind}")', folder / "model") == files_holding(KEY, folder / "model") == []
    assert_its_logits(AutoModelForCausalLM.from_pretrained(folder / "model"), folder)
    assert caplog.text.count("the class cannot be checked") == 1


def test_two_trusted_models_each_run_their_own_code_and_leave_it_out_when_saved(tmp_path):
    first, second = (sample(3, tmp_path / name) for name in "ab")
    for path in (second / "model" / name for name in (ENTRY, "config.json")):
        write(path, path.read_text(), "self.keep.sigmoid()", "self.keep.tanh()")
    other = AutoModelForCausalLM.from_pretrained(second / "model", trust_remote_code=True)
    with pytest.raises(ValueError, match="came with another model"):
        MHCDeepseekV3ForCausalLM.from_pretrained(first / "model")
    model = AutoModelForCausalLM.from_pretrained(first / "model", trust_remote_code=True)
    assert_its_logits(model, first)
    with pytest.raises(AssertionError, match="not close"):
        assert_its_logits(other, first)
    model.save_pretrained(tmp_path / "again")
    assert files_holding(KEY, first / "model") == ["config.json", ENTRY]
    assert files_holding(KEY, tmp_path / "again") == []


def test_trusted_code_must_agree_with_a_class_that_is_registered(tmp_path):
    folder = sample(3, tmp_path / "sample")
    run_plugins([str(plugin := folder / "momentum.py")])
    assert_its_logits(AutoModelForCausalLM.from_pretrained(folder / "model", trust_remote_code=True), folder)
    run_plugins([write(plugin, plugin.read_text(), ".sigmoid()", ".tanh()")])
    with pytest.raises(ValueError, match=r"other results in write and hidden\. That release could miss a helper"):
        AutoModelForCausalLM.from_pretrained(folder / "model", trust_remote_code=True)


@each_release
def test_a_command_names_the_models_code_and_a_push_leaves_it_out(tmp_path, refusal, capsys, version, kind):
    model = sample(version, tmp_path / "sample") / "model"
    byte_tokenizer().save_pretrained(model)
    command = ["push", str(model), "me/model", "--dry-run"]
    flags = shlex.split(refusal(*command).partition("and pass ")[2])
    assert flags == ["--plugin", str(model / ENTRY)]
    assert main([*command, *flags]) == 0
    assert f"registers the connection `{kind}` first: its code is not here" in capsys.readouterr().out


@each_release
@pytest.mark.parametrize("command", ["train", "compare"])
@pytest.mark.usefixtures("quick_reports")
def test_a_stopped_run_or_study_goes_on_and_is_checked_from_then_on(
    tmp_path, monkeypatch, refusal, version, kind, command
):
    monkeypatch.chdir(folder := sample(version, tmp_path / "sample"))
    run, plugin = folder / f"study/runs/tiny-{kind}-seed0", folder / f"{kind}.py"
    flags = ["--output-dir", str(run), "--resume"] if command == "train" else ["--output-dir", "study"]
    assert main([command, *flags, "--plugin", str(plugin)]) == 0
    # `folder` holds the metrics that the earlier release gave for the same run, uninterrupted.
    losses, expected = ([row["loss"] for row in rows(each) if "loss" in row] for each in (run, folder))
    assert len(losses) == 3
    assert losses == pytest.approx(expected, rel=1e-5)
    assert files_holding(KEY, folder / "study") == []
    edit = {"momentum": (".sigmoid()", ".tanh()"), "row_stochastic": ("softmax(-1)", "softmax(-2)")}[kind]
    assert "gives other results" in refusal(command, *flags, "--plugin", write(plugin, plugin.read_text(), *edit))
