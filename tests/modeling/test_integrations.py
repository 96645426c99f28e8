"""What our entries in PEFT and Liger do beyond the stock model's."""

import copy
import json
import shutil
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from mhc_training import lora_config
from modeling_mhc import add_hyper_connections
from modeling_mhc.io.formats.adapter_config import read_adapter_config
from support.kernel_cases import needs_triton
from support.processes import ROOT, run_python
from support.small_models import assert_same, is_connection, random_ids, stirred_model
from support.stock_models import stir, stock


@pytest.mark.parametrize(
    "make",
    [
        lambda: stirred_model(first_k_dense_replace=3, hc_collapse="learned"),
        lambda: stir(add_hyper_connections(stock("llama"), hc_kind="hc")),
    ],
)
@torch.no_grad()
def test_each_row_of_a_mixed_batch_gets_its_adapters_connections(make):
    base, ids = make(), random_ids(batch=4)
    plain, with_connections = LoraConfig(target_modules=["o_proj"]), lora_config(base)
    model = get_peft_model(base, with_connections, "first").eval()
    model.add_adapter("second", with_connections)
    model.add_adapter("plain", plain)
    for name, weight in model.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            weight.add_(0.1 * torch.randn_like(weight))
    with model.disable_adapter():
        expected = {"__base__": model(ids).logits}
    for name in ("second", "first", "plain"):
        model.set_adapter(name)
        expected[name] = model.eval()(ids).logits
    for active in ("plain", "first"):
        model.set_adapter(active)
        mixed = model.eval()(ids, adapter_names=list(expected), output_hc_maps=True).logits
        assert_same(mixed, torch.stack([logits[row] for row, logits in enumerate(expected.values())]))


FORMAT_1_ADAPTERS = ROOT / "tests/data/moe_adapters_format_1"


def format_1_model():
    return AutoModelForCausalLM.from_pretrained(ROOT / "tests/data/format_1")


def with_parents_in_its_targets(name, folder):
    """The step that the changelog gives for PEFT's own loader."""
    shutil.copytree(FORMAT_1_ADAPTERS / name, folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    of_mlps = {"gate_proj", "up_proj", "down_proj"} & set(config["target_modules"])
    config["target_modules"] = [target for target in config["target_modules"] if target not in of_mlps]
    config["target_modules"] += [f"{parent}.{target}" for target in of_mlps for parent in ("mlp", "shared_experts")]
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return PeftModel.from_pretrained(format_1_model(), folder)


def as_our_commands_load_it(name, folder):
    adapter = str(FORMAT_1_ADAPTERS / name)
    return PeftModel.from_pretrained(format_1_model(), adapter, config=read_adapter_config(adapter))


@pytest.mark.parametrize("load", [with_parents_in_its_targets, as_our_commands_load_it])
@pytest.mark.parametrize("name", ["lora_config", "own_targets"])
def test_adapters_of_experts_from_format_1_give_their_logits(tmp_path, name, load):
    expected = json.loads((FORMAT_1_ADAPTERS / "logits.json").read_text())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        model = load(name, tmp_path / "adapter")
    assert_same(model(torch.tensor(expected["input_ids"])).logits[0, -1], torch.tensor(expected[name]))


@pytest.mark.parametrize("name", ["lora_config", "own_targets"])
def test_without_that_step_peft_refuses_them(name):
    with pytest.raises((RuntimeError, ValueError), match=r"size mismatch|Cannot convert PEFT target"):
        PeftModel.from_pretrained(format_1_model(), FORMAT_1_ADAPTERS / name)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
@pytest.mark.parametrize(
    "loader", [PeftModel.from_pretrained, lambda model, path: [model.load_adapter(path), model][1]]
)
def test_an_adapter_with_a_lora_for_each_expert_gives_the_stock_models_logits(tmp_path, family, loader):
    mlp, targets = "mlp", ["gate_proj", "up_proj", "down_proj"]
    if family == "mixtral":
        mlp, targets = "block_sparse_moe", ["w1", "w3", "w2"]
    base, ids, tensors = stock(family, num_hidden_layers=1), random_ids(), {}
    merged, width = copy.deepcopy(base), base.model.layers[0].mlp.experts.down_proj.shape[-1]
    experts = merged.model.layers[0].mlp.experts.requires_grad_(False)
    for index, (gate_up, down) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
        for target, weight in zip(targets, (gate_up[:width], gate_up[width:], down), strict=True):
            a, b = 0.3 * torch.randn(2, weight.shape[1]), 0.3 * torch.randn(len(weight), 2)
            weight += b @ a
            name = f"base_model.model.model.layers.0.{mlp}.experts.{index}.{target}"
            tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
    LoraConfig(r=2, lora_alpha=2, target_modules=targets).save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert_same(loader(add_hyper_connections(base), str(tmp_path))(ids).logits, merged(ids).logits)


def test_lora_config_still_gives_format_1s_shapes():
    base, stored = format_1_model(), as_our_commands_load_it("lora_config", None)
    new = get_peft_model(base, lora_config(base, 1))
    assert [(name, each.shape) for name, each in new.named_parameters()] == [
        (name, each.shape) for name, each in stored.named_parameters()
    ]


@pytest.mark.parametrize("model_type", ["deepseek_v4", "mixtral"])
def test_lora_config_covers_experts_and_connections(tmp_path, model_type):
    def make():
        torch.manual_seed(0)
        return stir(stock(model_type) if "v4" in model_type else add_hyper_connections(stock(model_type)))

    model, ids = get_peft_model(base := make(), lora_config(base, 2)), random_ids()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0)
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    model.save_pretrained(tmp_path)
    merged, before = PeftModel.from_pretrained(make(), tmp_path).merge_and_unload(), make().state_dict()
    assert_same(merged(ids).logits, model(ids).logits)
    for name, weight in merged.named_parameters():
        if ".experts." in name or (is_connection(name) and name.endswith("fn")):
            assert not torch.equal(weight, before[name]), name


@needs_triton
@pytest.mark.slow
def test_liger_reaches_norms_mlps_and_the_loss():
    """In a process of its own, since Liger changes Transformers' modules."""
    run_python("import support.liger_checks")
