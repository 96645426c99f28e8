"""Fused models under LoRA, checkpointing, FSDP2, `device_map`, hooks and `torch.compile`."""

import copy
import logging

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._pytree import tree_map_only

from modeling_mhc import use_fused_kernels
from modeling_mhc.hf_compat import enable_checkpointing
from support.fused_models import (
    DESIGN_OF,
    IS_OLD_TRANSFORMERS,
    READS,
    assert_same_step,
    connections_in,
    count_reads,
    every_design,
    for_types,
    logits_and_gradients,
    stock_and_fused,
    with_every_expert,
)
from support.kernel_cases import relative_error
from support.processes import ROOT, torchrun
from support.small_models import assert_same, random_ids
from support.stock_models import saved


def reads(launches, model_type):
    return launches["cpu", READS[DESIGN_OF[model_type]]]


def with_adapter(model, **options):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **options))


@every_design
@pytest.mark.parametrize("way", ["reentrant", "not reentrant", "wrapped"])
def test_gradient_checkpointing(model_type, way, launches):
    (original, fused), ids = stock_and_fused(model_type), random_ids(length=20)
    if way == "wrapped":
        layers = list(fused.get_decoder().layers)
        apply_activation_checkpointing(fused, check_fn=lambda module: module in layers)
    else:
        enable_checkpointing(fused, {"use_reentrant": way == "reentrant"})
    assert_same_step(original, fused, ids)
    once = count_reads(original, ids)
    assert once < reads(launches, model_type) < 2 * once  # The layers run again, and the head does not.


@every_design
@pytest.mark.parametrize("is_fused_first", [True, False])
def test_lora_on_all_linear_layers_with_dropout(model_type, is_fused_first, launches):
    (original, fused), ids = stock_and_fused(model_type), random_ids(length=20)
    # PEFT cannot wrap V4's grouped projection.
    linear = [name for name, each in original.get_decoder().named_modules() if type(each) is torch.nn.Linear]
    options = {"target_modules": "all-linear" if "qwen4" in model_type else linear, "lora_dropout": 0.3}
    fused = with_adapter(use_fused_kernels(fused, is_fused_first, backend="cpu"), **options)
    if not is_fused_first:
        use_fused_kernels(fused, backend="cpu")
    assert_same_step(with_adapter(original, **options), fused, ids)
    assert any("input_mix_weight_up.lora_A" in name for name in fused.state_dict()) == ("qwen4" in model_type)
    assert reads(launches, model_type) + launches["cpu", "gated_normalise"] == count_reads(original, ids)


@every_design
@pytest.mark.parametrize("saves", ["connections", "norms"])
def test_modules_to_save(model_type, saves, launches):
    (original, fused), ids = stock_and_fused(model_type), random_ids(length=20)
    expected_reads, base_logits = count_reads(original, ids), original(ids).logits
    names = sorted({name.rpartition(".")[2] for name in connections_in(original)})
    names = names if saves == "connections" else ["layernorm", "hc_norm", "input_norm"]
    original, fused = (
        with_adapter(each, target_modules=["lm_head"], modules_to_save=names) for each in (original, fused)
    )
    with torch.no_grad():
        for name, parameter in original.named_parameters():
            if "modules_to_save" in name:
                parameter.mul_(1.3)
    fused.load_state_dict(original.state_dict())
    assert_same_step(original, use_fused_kernels(fused, backend="cpu"), ids)
    assert reads(launches, model_type) == expected_reads
    with fused.disable_adapter():
        assert relative_error(fused.eval()(ids).logits, base_logits) < 1e-4


@every_design
@pytest.mark.parametrize("way", ["layers", "connections too", "before fusing"])
def test_fsdp2(model_type, way, one_process_group, launches):
    (original, fused), ids = stock_and_fused(model_type), random_ids(length=20)
    use_fused_kernels(fused, way != "before fusing", backend="cpu")
    with one_process_group():
        connections = connections_in(fused).values() if way == "connections too" else ()
        for module in (*connections, *fused.get_decoder().layers, fused):
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        if way == "before fusing":
            use_fused_kernels(fused, backend="cpu")
        assert_same_step(original, fused, ids)
        assert reads(launches, model_type) == count_reads(original, ids)
        launches.clear()
        assert_same_step(original, use_fused_kernels(fused, False), ids)
        assert not launches


@pytest.mark.slow
@for_types("deepseek_v4", "qwen4_exp", "inkling2")
def test_fsdp2_with_mixed_precision(model_type, one_process_group, launches):
    models, ids = stock_and_fused(model_type, **with_every_expert(model_type)), random_ids(length=20)
    expected = logits_and_gradients(models[0], ids)["logits"]
    policy, errors = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.bfloat16), []
    with one_process_group():
        for model in models:
            for module in (*connections_in(model).values(), *model.get_decoder().layers, model):
                fully_shard(module, mesh=init_device_mesh("cpu", (1,)), mp_policy=policy)
            logits = logits_and_gradients(model, ids, torch.autocast("cpu")(model))["logits"]
            errors.append(relative_error(logits, expected))
    assert launches
    assert errors[1] < 1.5 * errors[0]


@pytest.mark.slow
def test_fsdp2_on_two_processes():
    assert torchrun(ROOT / "tests/support/fused_on_two_processes.py").stdout.count("agreed") == 2


@every_design
def test_a_device_map_with_offloading(model_type, tmp_path, launches):
    (original, _), ids = stock_and_fused(model_type), random_ids()
    places = {f"model.{name}": "cpu" for name, _ in original.model.named_children() if name != "layers"}
    places |= {f"model.layers.{index}": "disk" if index % 2 else "cpu" for index in range(len(original.model.layers))}
    places |= {name: "disk" for name in connections_in(original) if "layers" not in name} | {"lm_head": "cpu"}
    folder = saved(original, tmp_path / "model")
    spread = type(original).from_pretrained(folder, device_map=places, offload_folder=tmp_path / "offload")
    offloaded = [name for name, each in spread.named_parameters() if each.is_meta]
    assert offloaded
    with torch.no_grad():
        assert relative_error(use_fused_kernels(spread, backend="cpu")(ids).logits, original(ids).logits) < 1e-4
        assert reads(launches, model_type) == count_reads(original, ids)
        assert [name for name, each in spread.named_parameters() if each.is_meta] == offloaded
        launches.clear()
        assert_same(use_fused_kernels(spread, False)(ids).logits, original(ids).logits)
        assert not launches


@for_types("deepseek_v4")
def test_after_accelerates_hooks_have_been_removed(model_type, launches):
    (original, _), ids = stock_and_fused(model_type), random_ids()
    model = copy.deepcopy(original)
    for module in model.modules():
        remove_hook_from_module(add_hook_to_module(module, AlignDevicesHook("cpu")))
    assert_same_step(original, use_fused_kernels(model), ids)
    assert reads(launches, model_type) == count_reads(original, ids)


@every_design
@pytest.mark.parametrize("place", ["layers", "sublayers", "norms", "connections", "their norms", "their projections"])
def test_hooks_see_and_change_what_they_do_in_the_stock_model(model_type, place, launches):
    models, ids = stock_and_fused(model_type), random_ids(length=20)
    connections = tuple(connections_in(models[0]))
    is_chosen = {
        "layers": lambda name: name.rpartition(".")[0].endswith("layers"),
        "sublayers": lambda name: name.endswith((".mlp", "_convolution")),
        "norms": lambda name: name.endswith(("layernorm", "model.norm")),
        "connections": lambda name: name in connections,
        "their norms": lambda name: name.rpartition(".")[0] in connections and name.endswith("norm"),
        "their projections": lambda name: "_weight" in name,
    }[place]
    seen, expected_reads = ([], []), count_reads(models[0], ids)
    for model, calls in zip(models, seen, strict=True):

        def hook(module, args, output, calls=calls):
            calls.append(tree_map_only(torch.Tensor, torch.Tensor.detach, (args, output)))
            return tree_map_only(torch.Tensor, lambda each: 0.9 * each if each.is_floating_point() else each, output)

        for name, module in model.named_modules():
            if is_chosen(name):
                module.register_forward_hook(hook)
    assert_same_step(*models, ids)
    torch.testing.assert_close(seen[1], seen[0], rtol=1e-4, atol=1e-4)
    if place in ("layers", "sublayers", "norms"):
        assert reads(launches, model_type) == expected_reads


def test_a_layer_that_falls_back_says_so(caplog):
    _, fused = stock_and_fused("deepseek_v4")
    logging.getLogger("modeling_mhc").warning_once.cache_clear()
    fused(random_ids())
    assert "slower code" not in caplog.text
    fused.model.layers[1].ffn_hc.register_forward_hook(lambda *_: None)
    fused(random_ids())
    assert "A DeepseekV4DecoderLayer runs Transformers' own slower code, because a hook" in caplog.text


@pytest.mark.slow
@for_types("deepseek_v4", "glm5_next", "hy_v4", "qwen4_moe", "inkling2_loop")
def test_it_compiles_as_one_graph(model_type, launches):
    (original, fused), ids = stock_and_fused(model_type), random_ids(length=20)
    if IS_OLD_TRANSFORMERS:  # That version cannot trace the default experts' backward pass on a CPU.
        fused.set_experts_implementation("batched_mm")
    torch.compiler.reset()
    assert_same_step(original, fused, ids, torch.compile(fused.train(), fullgraph=True, backend="aot_eager"))
    assert reads(launches, model_type) == count_reads(original, ids)
