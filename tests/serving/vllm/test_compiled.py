"""The path that vLLM takes by default, as far as a CPU can follow it."""

import pytest
import torch
from torch._dynamo.convert_frame import register_bytecode_hook
from vllm.compilation.counter import compilation_counter
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationMode
from vllm.forward_context import is_forward_context_available
from vllm.platforms import current_platform

from mhc_configuration.kinds import KINDS
from mhc_kernels import backends
from support.checks import with_no_verdicts
from support.stock_models import FAMILIES, saved
from support.vllm_engines import (
    LATENT,
    ask,
    bf16_ratio,
    cases,
    engine_for,
    largest_error,
    model_inside,
    random_prompts,
    small_model,
)


@pytest.fixture(autouse=True)
def _nothing_traced_yet():
    torch.compiler.reset()


@pytest.fixture
def in_pieces(monkeypatch):
    """On a GPU vLLM cuts the graph at each attention, and compiles the pieces. On a CPU it would take it whole."""
    adapt = current_platform.check_and_update_config

    def keeping_the_mode(_, vllm_config):
        backend = vllm_config.compilation_config.backend
        adapt(vllm_config)
        vllm_config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        vllm_config.compilation_config.backend = backend
        vllm_config.compilation_config.compile_sizes = []

    monkeypatch.setattr(type(current_platform), "check_and_update_config", classmethod(keeping_the_mode))
    # This pass refers to operators that only vLLM's GPU build has.
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)


def compiled_replies(model, folder, backend, dtype):
    """One trace must serve any number of tokens."""
    traced, pieces = [], compilation_counter.num_piecewise_capturable_graphs_seen
    no_gpu = {"fuse_norm_quant": False, "fuse_act_quant": False}
    options = {"enforce_eager": False, "compilation_config": {"backend": backend, "pass_config": no_gpu}}
    with (
        register_bytecode_hook(lambda old, new: traced.append(new) if "mhc_serving" in old.co_filename else None),
        engine_for(saved(model, folder), dtype=dtype, **options) as engine,
    ):
        replies = ask(engine, random_prompts(1)) + ask(engine, random_prompts(2, 37, *range(100, 112)))
    if backend == "eager":  # For Inductor vLLM may trace ahead of time, which calls no hook.
        [code] = traced
        assert "update" not in code.co_names  # With CUDA graphs on, vLLM refuses such a model.
    assert compilation_counter.num_piecewise_capturable_graphs_seen - pieces == model.config.num_hidden_layers + 1
    return replies


@pytest.mark.usefixtures("in_pieces")
@cases(
    [("deepseek_v3", {"hc_kind": "single_pass"})],
    [
        *((family, {}) for family in FAMILIES),
        ("deepseek_v3", LATENT),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    ],
)
def test_it_is_traced_whole_and_cut_at_each_attention(family, fields, tmp_path):
    model = small_model(family, **fields)
    assert largest_error(model, compiled_replies(model, tmp_path, "eager", "float32")) < 1e-4


@pytest.mark.usefixtures("in_pieces")
@cases(
    [("deepseek_v3", LATENT | {"hc_kind": "gated", "num_hidden_layers": 2})],
    [*(("deepseek_v3", {"hc_kind": kind}) for kind in KINDS), ("gemma3_text", {}), ("qwen3_moe", {})],
)
def test_so_it_is_in_bf16(family, fields, tmp_path, record_property):
    model = small_model(family, **fields)
    record_property(
        "ratio", ratio := bf16_ratio(model, tmp_path, compiled_replies(model, tmp_path, "eager", "bfloat16"))
    )
    assert ratio < 1.5


@pytest.mark.usefixtures("in_pieces")
@cases([], [("deepseek_v3", LATENT), ("llama", {}), ("llama", {"hc_kind": "gated"})])
def test_inductor_compiles_the_pieces_in_bf16(family, fields, tmp_path, record_property):
    """The nearest that a CPU comes to what a user gets on a GPU."""
    model = small_model(family, **fields)
    replies = compiled_replies(model, tmp_path, "inductor", "bfloat16")
    record_property("ratio", ratio := bf16_ratio(model, tmp_path, replies))
    assert ratio < 1.5


@pytest.mark.parametrize("name", ["cpu", pytest.param("triton", marks=pytest.mark.slow)])
def test_the_kernels_are_made_ready_once_and_before_any_step(name, tmp_path, monkeypatch):
    """Triton's run in its interpreter, with the self-check that they get on a GPU."""
    model, checks, find_fault = small_model("llama"), [], backends._find_fault

    def checking(backend, variant):
        checks.append((backend, find_fault(backend, variant), is_forward_context_available()))

    monkeypatch.setenv("MHC_BACKEND", name)
    monkeypatch.setattr(backends, "_find_fault", checking)
    monkeypatch.setattr(backends, "_is_gpu", lambda device: name == "triton")
    with with_no_verdicts(), engine_for(saved(model, tmp_path), max_num_batched_tokens=32) as engine:
        replies = ask(engine, random_prompts(1, 20), new_tokens=2)
        # Without this key, vLLM could load a cached graph that was compiled for another backend.
        assert model_inside(engine).vllm_config.additional_config == {"mhc_backend": name}
    # There is one check each for the first step, the write and all later steps.
    assert checks == 3 * [(name, None, False)]
    assert largest_error(model, replies) < 1e-4
