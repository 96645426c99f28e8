"""Which dtype each part computes in, under autocast and with `set_hc_stream_dtype`."""

import pytest
import torch
from peft import get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

from mhc_training import lora_config, shard_model
from modeling_mhc import add_hyper_connections
from modeling_mhc.hf_compat import CHECKPOINTING
from support.dtypes import BF16_RUN, watch_dtypes
from support.kernel_cases import relative_error
from support.small_models import fresh_model, random_ids, stirred_model
from support.stock_models import stock

BF16, FP32 = torch.bfloat16, torch.float32
MODELS = {
    "mhc": stirred_model,
    "hc": lambda: fresh_model(hc_kind="hc"),
    "residual": lambda: fresh_model(hc_kind="residual"),
    "learned collapse": lambda: stirred_model(hc_collapse="learned"),
    "upgraded": lambda: add_hyper_connections(stock("qwen3_moe")),
    "lora": lambda: get_peft_model(model := stirred_model(), lora_config(model, 2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_users_own_loop(name):
    model, ids = MODELS[name]().train(), random_ids()
    exact = model(ids, labels=ids).loss
    model.set_hc_stream_dtype(BF16)
    with watch_dtypes() as seen, torch.autocast("cpu", BF16):
        loss = model(ids, labels=ids).loss
    loss.backward()
    assert seen == BF16_RUN
    assert relative_error(loss, exact) < 1e-2
    assert {parameter.dtype for parameter in model.parameters()} == {FP32}
    assert all(parameter.grad.dtype == FP32 for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize("name", ["mhc", "upgraded"])
def test_autocast_changes_no_tokens_experts(name):
    router, hidden = MODELS[name]().model.layers[-1].mlp.gate, torch.randn(500, 32)
    with torch.autocast("cpu", BF16):
        lowered = router(hidden)
    assert all(map(torch.equal, lowered, router(hidden)))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_lowered_experts_match_float32_ones(implementation):
    model = fresh_model()
    model.set_experts_implementation(implementation)
    moe, hidden, upstream = model.model.layers[-1].mlp, torch.randn(1, 40, 32), torch.randn(1, 40, 32)

    def results(enabled):
        with torch.autocast("cpu", BF16, enabled):
            output = moe(hidden).float()
        return output, *torch.autograd.grad(output, list(moe.experts.parameters()), upstream)

    for lowered, exact in zip(results(True), results(False), strict=True):
        assert 1e-4 < relative_error(lowered, exact) < 1e-2


def test_experts_that_bf16_cannot_align_still_run(caplog):
    with watch_dtypes() as seen, torch.autocast("cpu", BF16):
        fresh_model(moe_intermediate_size=12)(random_ids())
    assert seen["experts"] == {FP32}
    assert "multiples of 8" in caplog.text


@pytest.mark.parametrize("name", ["mhc", "residual", "upgraded"])
@pytest.mark.parametrize(("weights", "streams"), [(FP32, BF16), (BF16, FP32)])
def test_any_streams_suit_any_weights(name, weights, streams):
    model, ids = MODELS[name]().to(weights), random_ids()
    expected = model(ids).logits
    model.set_hc_stream_dtype(streams)
    output = model(ids, output_hc_streams=True)
    assert {each.dtype for each in output.hc_streams} == {streams}
    assert output.logits.dtype == weights
    # Compare the median token, since rounding may route a few tokens to another expert.
    assert ((output.logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 3e-2

    model.set_hc_stream_dtype(None)
    assert torch.equal(model(ids).logits, expected)


@pytest.mark.parametrize("saving", ["enable_stream_recompute", f"{CHECKPOINTING}_enable"])
@pytest.mark.parametrize("name", ["mhc", "upgraded"])
def test_saving_memory_changes_no_gradient(name, saving):
    model, ids = MODELS[name]().train(), random_ids()
    model.set_hc_stream_dtype(BF16)

    def gradients():
        with torch.autocast("cpu", BF16):
            loss = model(ids, labels=ids, use_cache=False).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    expected = gradients()
    getattr(model, saving)()
    assert all(map(torch.equal, gradients(), expected))


def test_it_compiles_as_one_graph():
    model, ids = stirred_model(num_hidden_layers=2), random_ids()
    model.set_hc_stream_dtype(BF16)
    torch.compiler.reset()
    with torch.autocast("cpu", BF16):
        compiled = torch.compile(model, fullgraph=True, backend="eager")(ids, use_cache=False).logits
        assert relative_error(compiled, model(ids, use_cache=False).logits) < 1e-2


def test_the_choice_is_not_saved_and_the_router_loads_in_float32(tmp_path):
    model = MODELS["upgraded"]()
    model.set_hc_stream_dtype(torch.float64)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=BF16)
    assert loaded(random_ids(), output_hc_streams=True).hc_streams[-1].dtype == BF16
    assert torch.equal(loaded.model.layers[0].mlp.gate.weight, model.model.layers[0].mlp.gate.weight)


@pytest.mark.parametrize(
    ("dtype", "message"), [("bfloat16", "torch.bfloat16, .*got 'bfloat16'"), (torch.int8, "int8"), (torch.half, "eps")]
)
def test_a_dtype_that_cannot_work(dtype, message):
    with pytest.raises(ValueError, match=message):
        fresh_model().set_hc_stream_dtype(dtype)


@pytest.mark.parametrize("name", ["mhc", "residual", "gated", "upgraded"])
def test_fsdps_own_mixed_precision_is_refused_and_shard_model_keeps_float32(name, one_process_group):
    """Accelerate wraps a model so for `Trainer(fsdp=...)`. Of these models, only `residual` has routers."""
    ids = random_ids()

    def make():
        if name == "upgraded":
            return add_hyper_connections(stock("llama"))
        return fresh_model(hc_kind=name, first_k_dense_replace=1 if name == "residual" else 3)

    with one_process_group():
        model, mesh = make().train(), init_device_mesh("cpu", (1,))
        for module in (*model.get_decoder().layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=BF16))
        with pytest.raises(ValueError, match=r"trained in float32.*shard_model"):
            model(ids, labels=ids, use_cache=False)

        shard_model(model := make().train(), BF16, mesh=mesh)
        assert model(ids, labels=ids, use_cache=False).loss.isfinite()


def test_shard_model_refuses_weights_that_only_rank_0_has(tmp_path, monkeypatch, one_process_group):
    fresh_model().save_pretrained(tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true"), monkeypatch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "true")
    with one_process_group():
        shard_model(fresh_model(), BF16, mesh=init_device_mesh("cpu", (1,)))
        with pytest.raises(ValueError, match="fsdp_cpu_ram_efficient_loading"):
            shard_model(AutoModelForCausalLM.from_pretrained(tmp_path), BF16)
