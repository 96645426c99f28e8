import json
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mhc_cli.main import build_parser, main
from mhc_configuration.checks import HC_KINDS
from mhc_configuration.presets import PRESETS
from support.processes import run
from support.runs import byte_tokenizer
from support.small_models import stirred_model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    stirred_model(vocab_size=257).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def test_help_loads_no_torch():
    result = run(sys.executable, "-X", "importtime", "-m", "mhc_cli", "--help")
    assert "generate" in result.stdout
    assert "mhc_cli.train" in result.stderr
    assert "torch" not in result.stderr


def test_help_names_every_preset_and_kind(capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["train", "--help"])
    text = capsys.readouterr().out
    assert all(name in text for name in (*PRESETS, *HC_KINDS))


def test_generate_streams_the_greedy_text(checkpoint, monkeypatch):
    tokenizer, writes = AutoTokenizer.from_pretrained(checkpoint), []
    ids = AutoModelForCausalLM.from_pretrained(checkpoint).generate(
        **tokenizer("We the", return_tensors="pt"), max_new_tokens=9
    )
    monkeypatch.setattr("builtins.print", lambda text, end, flush: writes.append(text))
    assert main(["generate", str(checkpoint), "--prompt", "We the", "--temperature", "0", "--max-new-tokens", "9"]) == 0
    assert "".join(writes) == tokenizer.decode(ids[0], skip_special_tokens=True)
    assert len(writes) > 9


def test_sampling_follows_the_seed_even_with_no_prompt(checkpoint, capsys):
    def sample(seed):
        assert main(["generate", str(checkpoint), "--prompt", "", "--max-new-tokens", "9", "--seed", seed]) == 0
        return capsys.readouterr().out

    assert sample("1") == sample("1") != sample("2")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "is not a model folder"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "has no tokenizer"),
        (lambda folder: edit_config(folder, mhc_format_version=2), "Upgrade mhc-transformers"),
        (lambda folder: edit_config(folder, hc_collapse="learned"), "lacks 3 of the model's weights"),
        (lambda folder: edit_config(folder, hc_mult=2), "another shape"),
    ],
)
def test_generate_names_what_is_wrong_with_a_checkpoint(refusal, checkpoint, tmp_path, damage, cause):
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    damage(copy)
    assert cause in refusal("generate", copy, "--prompt", "We")


def test_only_train_takes_other_flags(refusal):
    assert "unrecognized arguments: --shw" in refusal("data", "--shw")
