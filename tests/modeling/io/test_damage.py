"""Each command names the file of a model that is missing or damaged."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

from support.adapters import saved_adapter
from support.exports import saved_model
from support.stock_models import saved, stock

DAMAGES = {
    "missing": lambda path: path.unlink(),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "a list": lambda path: path.write_text("[]"),
    "empty": lambda path: path.write_text("{}"),
    "mistyped": lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_size": "x"})),
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sound")
    saved_adapter(saved_model(folder / "ours"), folder / "adapter", LoraConfig(target_modules=["o_proj"]))
    saved(stock("llama"), folder / "stock")
    return folder


def commands(folder, out):
    ours = folder / "ours"
    return [
        ["generate", ours, "--prompt", "In"],
        ["push", ours, "me/model", "--dry-run"],
        ["export", ours, "--format", "gguf", "--output-dir", out],
        ["train", "--model", ours, "--output-dir", out],
        ["upgrade", folder / "stock", "--output-dir", out],
    ]


@pytest.mark.parametrize(
    ("file", "damages"),
    [
        ("config.json", DAMAGES),
        ("tokenizer.json", ["missing", "cut short", "a list", "empty"]),
        ("tokenizer_config.json", ["missing", "cut short", "a list", "empty"]),
        ("generation_config.json", ["cut short", "a list"]),
        ("model.safetensors", ["missing", "cut short"]),
    ],
)
def test_a_models_file_is_named(tmp_path, sound, refusal, file, damages):
    for damage in damages:
        folder = shutil.copytree(sound, tmp_path / damage)
        for model in ("ours", "stock"):
            DAMAGES[damage](folder / model / file)
        for command in commands(folder, tmp_path / "out"):
            assert file in refusal(*command), (damage, command[0])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "cut short", "a list"])
def test_an_adapters_file_is_named(tmp_path, sound, refusal, file, damage):
    DAMAGES[damage](shutil.copytree(sound / "adapter", tmp_path / "adapter") / file)
    assert file in refusal("generate", tmp_path / "adapter", "--prompt", "In")


@pytest.mark.parametrize("tokenizer_class", ["LlamaTokenizer", "Qwen2Tokenizer"])
def test_a_class_that_would_make_up_an_empty_vocabulary(tmp_path, sound, refusal, tokenizer_class):
    folder = shutil.copytree(sound / "ours", tmp_path / "ours")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    assert "lacks tokenizer.json" in refusal("push", folder, "me/model", "--dry-run")


def test_a_pickle_that_was_cut_short(tmp_path, sound, refusal):
    folder = shutil.copytree(sound / "ours", tmp_path / "ours")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    DAMAGES["cut short"](folder / "pytorch_model.bin")
    assert "pytorch_model.bin is damaged" in refusal("generate", folder, "--prompt", "In")
