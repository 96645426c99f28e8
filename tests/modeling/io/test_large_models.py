"""The commands' loading: `--device auto`, and no second copy of the weights."""

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from modeling_mhc.io.sources import ModelSource
from support.small_models import random_ids, stirred_model
from support.stock_models import saved, stir, stock


@pytest.mark.parametrize("model_type", ["deepseek_v4", "ours"])
@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_command_gets_the_model_of_from_pretrained_and_never_maps_its_file(tmp_path, monkeypatch, model_type, dtype):
    original = stirred_model(vocab_size=257) if model_type == "ours" else stir(stock(model_type))
    folder, mapped = saved(original.bfloat16(), tmp_path, max_shard_size="50KB"), []
    stack = torch.stack

    def watched_stack(*args, **kwargs):  # Transformers stacks the experts while it loads.
        mapped.append([each.path for each in psutil.Process().memory_maps() if str(folder) in each.path])
        return stack(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "stack", watched_stack)
        model, _ = ModelSource.find(str(folder), adapter=None).load(torch.device("cpu"), dtype)
    assert mapped
    assert not any(mapped)
    expected, ids = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype), random_ids()
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model.float()(ids).logits, expected.float()(ids).logits, rtol=0, atol=0)


def test_device_auto_is_accelerates_device_map(tmp_path, monkeypatch, capsys):
    folder, asked = saved(stirred_model(vocab_size=257), tmp_path), []
    command = ["generate", str(folder), "--prompt", "Hi", "--temperature", "0", "--max-new-tokens", "8"]
    assert main(command) == 0
    expected = capsys.readouterr().out
    monkeypatch.setattr(
        "transformers.integrations.accelerate.infer_auto_device_map", lambda *_, **__: asked.append(1) or {"": "cpu"}
    )
    assert main([*command, "--device", "auto"]) == 0
    assert (capsys.readouterr().out, asked) == (expected, [1])
