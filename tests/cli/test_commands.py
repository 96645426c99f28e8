import json
import shutil
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mhc_cli.main import build_parser, main
from mhc_configuration.checks import HC_KINDS
from mhc_configuration.presets import PRESETS
from mhc_training.tokenizer import train_tokenizer
from support.processes import run
from support.small_models import stirred_model


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    stirred_model(vocab_size=257).save_pretrained(folder)
    train_tokenizer(["We"], 257, 256).save_pretrained(folder)
    return folder


@pytest.fixture
def refusal(capsys):
    def last_line(*argv):
        try:
            status = main(list(map(str, argv)))
        except SystemExit as stop:
            status = stop.code
        assert status in (1, 2)
        return capsys.readouterr().err.splitlines()[-1]

    return last_line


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


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--preset", "huge"], "preset must be one of tiny"),
        (["--hc-kind", "other"], "hc_kind must be one of mhc"),
        (["--max-steps", "0"], "--max-steps: must be a whole number, at least 1"),
        (["--seed", "-1"], "--seed: must be"),
    ],
)
def test_train_refuses(refusal, tmp_path, flags, cause):
    assert cause in refusal("train", "--output-dir", tmp_path / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_train_refuses_a_model_that_cannot_fit(refusal, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 2**34}))
    assert "27.05B parameters takes at least 403 GiB" in refusal("train", "--preset", "27b", "--output-dir", tmp_path)


def test_train_never_overwrites(refusal, checkpoint):
    before = (checkpoint / "model.safetensors").read_bytes()
    assert "already holds" in refusal("train", "--output-dir", checkpoint)
    assert "is a file" in refusal("train", "--output-dir", checkpoint / "model.safetensors")
    assert (checkpoint / "model.safetensors").read_bytes() == before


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
