"""`mhc upgrade`, and the same in memory."""

import json

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, GPT2Config

from mhc_cli.main import main
from modeling_mhc import MHCDeepseekV3ForCausalLM
from support.kernel_cases import relative_error
from support.runs import snapshot
from support.small_models import gradients, random_ids
from support.stock_models import FAMILIES, saved, stock


def upgraded(source, *flags):
    output = source.with_name("upgraded")
    assert main(["upgrade", str(source), "--output-dir", str(output), *map(str, flags)]) == 0
    model, report = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(report.values())
    return model


def assert_same_function(model, source):
    ids = random_ids()
    assert relative_error(model(ids).logits, source(ids).logits) < 1e-5


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


@pytest.mark.parametrize("model_type", ["deepseek_v3", *FAMILIES])
def test_a_sharded_checkpoint_keeps_its_function_and_is_not_touched(tmp_path, model_type):
    source = stock(model_type)
    folder = saved(source, tmp_path / "stock", max_shard_size="20KB")
    before = snapshot(folder)
    assert_same_function(model := upgraded(folder), source)
    assert model.config.model_type == f"mhc_{model_type}"
    assert snapshot(folder) == before
    assert len(AutoTokenizer.from_pretrained(tmp_path / "upgraded")) == 257


@pytest.mark.parametrize("layout", ["fused", "pickle", "renamed", "with a prediction layer"])
def test_other_layouts(tmp_path, layout, caplog):
    source = stock("deepseek_v3", q_lora_rank=8)
    folder = saved(source, tmp_path / "stock", save_original_format=layout != "fused")
    weights = load_file(file := folder / "model.safetensors")
    assert ("model.layers.1.mlp.experts.gate_up_proj" in weights) == (layout == "fused")
    if layout == "pickle":
        torch.save(weights, folder / "pytorch_model.bin")
        file.unlink()
    elif layout == "renamed":
        edit_config(folder, model_type="kimi_k2", auto_map={"AutoConfig": "absent.Config"})
    elif layout != "fused":
        save_file(weights | {"model.layers.3.eh_proj.weight": torch.ones(2)}, file)
    assert_same_function(upgraded(folder), source)
    assert ("Leaving out 1 weights" in caplog.text) == (layout == "with a prediction layer")


@pytest.mark.parametrize(("kind", "n"), [("mhc", 4), ("mhc", 1), ("hc", 4), ("lite", 3), ("identity", 2)])
def test_it_is_exact_where_the_norms_eps_matters(tmp_path, kind, n):
    source = stock("deepseek_v3", rms_norm_eps=1e-2, num_hidden_layers=8)
    folder = saved(source, tmp_path / "stock")
    assert_same_function(upgraded(folder, "--hc-kind", kind, "--hc-mult", n), source)


def test_in_memory_it_gets_the_same_weights_and_says_so(tmp_path, caplog):
    folder = saved(stock("deepseek_v3"), tmp_path / "stock")
    model = MHCDeepseekV3ForCausalLM.from_pretrained(folder)
    assert "upgraded in memory" in caplog.text
    torch.testing.assert_close(model.state_dict(), upgraded(folder).state_dict(), rtol=0, atol=0)
    pre = model(random_ids(), output_hc_maps=True).hc_maps[1].pre[0, 0]
    assert (pre.sum().item(), pre.argmax()) == (pytest.approx(1 / (1 - 1e-6), abs=5e-7), 1)


def test_the_streams_differ_after_20_steps(tmp_path):
    model, ids = upgraded(saved(stock("deepseek_v3"), tmp_path / "stock")).train(), random_ids()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(20):
        gradients(model, ids)
        optimizer.step()
    streams = model(ids, output_hc_streams=True).hc_streams[-1].detach().movedim(-2, 0).flatten(1)
    assert torch.pdist(streams).min() > 1e-3 * streams[0].norm()


def last_shard(folder):
    return max(folder.glob("*.safetensors"))


def truncate(folder):
    last_shard(folder).write_bytes(last_shard(folder).read_bytes()[:-10])


def change_weights(folder, change):
    save_file({key: change(value) for key, value in load_file(last_shard(folder)).items()}, last_shard(folder))


FAULTS = {
    "cut short": truncate,
    "lacks the shard": lambda folder: last_shard(folder).unlink(),
    "another architecture: gpt2": GPT2Config().save_pretrained,
    "quantised with fp8": lambda folder: edit_config(folder, quantization_config={"quant_method": "fp8"}),
    "is torch.float8_e4m3fn": lambda folder: change_weights(folder, lambda weight: weight.to(torch.float8_e4m3fn)),
    "another shape": lambda folder: edit_config(folder, moe_intermediate_size=8),
    "of the model's weights": lambda folder: edit_config(folder, n_routed_experts=8),
    "already has": lambda folder: edit_config(folder, hc_mult=4),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_source_is_refused_by_its_cause(tmp_path, refusal, message):
    FAULTS[message](folder := saved(stock("deepseek_v3"), tmp_path / "stock", max_shard_size="50KB"))
    assert message in refusal("upgrade", folder, "--output-dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut short", r"of-\d+.safetensors cannot be read, and may be truncated"),
        ("lacks the shard", r"No such file.*of-\d+.safetensors"),
        ("another architecture: gpt2", "another architecture: gpt2"),
    ],
)
def test_from_pretrained_names_the_cause_too(tmp_path, fault, message):
    FAULTS[fault](folder := saved(stock("deepseek_v3"), tmp_path, max_shard_size="50KB"))
    with pytest.raises((SafetensorError, OSError, ValueError), match=message):
        MHCDeepseekV3ForCausalLM.from_pretrained(folder)


def test_no_folder_is_overwritten(tmp_path, refusal):
    folder = saved(stock("llama"), tmp_path / "stock")
    assert "never touches" in refusal("upgrade", folder, "--output-dir", folder / "inner")
    assert "already holds" in refusal("upgrade", folder, "--output-dir", tmp_path)


def test_from_pretrained_refuses_when_it_cannot_be_exact(tmp_path):
    with pytest.raises(ValueError, match="cannot keep"):
        MHCDeepseekV3ForCausalLM.from_pretrained(saved(stock("deepseek_v3"), tmp_path), hc_eps=0.1)


def test_in_memory_fp8_weights_come_through_as_in_the_stock_model(tmp_path):
    weights = load_file(file := saved(stock("deepseek_v3"), tmp_path) / "model.safetensors")
    for key in [key for key in weights if "_proj" in key]:
        weights[f"{key}_scale_inv"] = torch.full([size // 8 for size in weights[key].shape], 0.5)
        weights[key] = (2 * weights[key]).to(torch.float8_e4m3fn)
    save_file(weights, file)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8], "dequantize": True})
    assert_same_function(
        MHCDeepseekV3ForCausalLM.from_pretrained(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)
    )


def test_a_tokenizer_that_cannot_be_read_is_not_left_behind_in_silence(tmp_path, refusal):
    (saved(stock("llama"), tmp_path / "stock") / "tokenizer.json").write_text("{")
    assert "tokenizer.json is damaged" in refusal("upgrade", tmp_path / "stock", "--output-dir", tmp_path / "out")


def test_a_task_head_is_kept(tmp_path):
    source, ids = stock("llama", AutoModelForSequenceClassification, pad_token_id=1), random_ids()
    assert main(["upgrade", str(saved(source, tmp_path / "stock")), "--output-dir", str(tmp_path / "up")]) == 0
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "up")
    assert relative_error(model(ids).logits, source(ids).logits) < 1e-5


@pytest.mark.parametrize(("model_type", "is_lost"), [("llama", True), ("deepseek_v3", False)])
def test_it_says_before_the_weights_are_read_if_gguf_is_lost(tmp_path, capsys, model_type, is_lost):
    source = saved(stock(model_type), tmp_path / "stock")
    (source / "model.safetensors").unlink()
    assert main(["upgrade", str(source), "--output-dir", str(tmp_path / "out")]) == 1
    assert ("will not run in llama.cpp or Ollama, since it cannot become GGUF" in capsys.readouterr().err) == is_lost
