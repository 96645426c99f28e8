"""On a GPU, a model launches only builds that were tuned and checked, and nothing else is built."""

import threading
from typing import NamedTuple

import pytest
import torch
from peft import LoraConfig, get_peft_model

from mhc_kernels import backends, comparison, hyper_connect, self_check
from modeling_mhc import Constraint, add_hyper_connections, register_constraint, use_fused_kernels
from modeling_mhc.hf_compat import enable_checkpointing
from modeling_mhc.layers.warm_up import prepare_inference
from support.checks import with_no_verdicts
from support.kernel_cases import evaluate, make_case, needs_triton
from support.small_models import fresh_model, random_ids
from support.stock_models import stock

pytestmark = needs_triton


class Builds(NamedTuple):
    """Each is a kernel's name, and all that Triton would compile into it."""

    tuned: set
    checked: set
    launched: set


@pytest.fixture
def builds(monkeypatch):
    """Takes the CPU for a GPU on which every check passes, and the tuner prefers no default. No kernel runs."""
    from triton.runtime.interpreter import GridExecutor

    from mhc_kernels.gpu import attention_starter, launch, starter, stream_starter

    seen = Builds(set(), set(), set())

    def record(executor, **arguments):
        compiled_in = {name: value for name, value in arguments.items() if name.isupper() or name.startswith("num_")}
        for name, tensor in arguments.items():
            if torch.is_tensor(tensor):
                compiled_in[name] = tensor.dtype, tensor.data_ptr() % 16 == 0
            elif isinstance(tensor, tuple):
                compiled_in[name] = tuple(each.dtype for each in tensor)
        is_the_model = threading.current_thread() is threading.main_thread()
        builds = seen.launched if is_the_model else seen.tuned if starter._is_tuning.get() else seen.checked
        builds.add((executor.fn.__name__.removesuffix("_kernel"), frozenset(compiled_in.items())))

    monkeypatch.setenv("MHC_BACKEND", "triton")
    monkeypatch.setattr(GridExecutor, "__call__", record)
    monkeypatch.setattr(backends, "_is_gpu", lambda device: True)
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "obstacle", lambda *_: None)
    monkeypatch.setattr(starter, "fastest", lambda form, grid, arguments, candidates: candidates[-1])
    monkeypatch.setattr(comparison, "_worst_error", lambda *_: 0.0)
    monkeypatch.setattr(self_check, "_TUNING_ELEMENTS", 1)
    monkeypatch.setattr(self_check, "_TRAINING_ELEMENTS", 1)
    stream_starter._starter.cache_clear()
    attention_starter.attention_starter.cache_clear()
    with with_no_verdicts():
        yield seen
    stream_starter._starter.cache_clear()
    attention_starter.attention_starter.cache_clear()


def names(builds):
    return {name for name, _ in builds}


def assert_exactly_those_launched(builds):
    assert builds.launched
    assert builds.launched == builds.checked == builds.tuned


def train(model, dtype=None):
    ids = random_ids()
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        loss = model.train()(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()


def as_under_bf16(**fields):
    """As `mhc train --bf16` has it: float32 weights, and bf16 streams."""
    model = fresh_model(num_hidden_layers=2, hc_sinkhorn_iters=2, **fields)
    model.set_hc_stream_dtype(torch.bfloat16)
    return model


def test_the_default_run_in_bf16(builds, caplog):
    train(as_under_bf16(), torch.bfloat16)
    assert_exactly_those_launched(builds)
    (fused,) = [
        dict(build) for name, build in builds.checked if name == "stream_gradient" and "d_output" in dict(build)
    ]
    assert [fused[name][0] for name in ("streams", "branch_output", "norm_weight", "d_input")] == [
        *2 * [torch.bfloat16],
        *2 * [torch.float32],
    ]
    assert ["building, tuning and checking" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize(
    "fields",
    [
        *({"hc_kind": kind} for kind in ("hc", "lite", "identity", "single_pass", "kronecker")),
        {"hc_kind": "lite", "hc_mult": 5},
        {"hc_res": "fixed"},
        {"hc_sinkhorn_order": "rows_first", "hc_clamp_min": -30.0, "hc_clamp_max": 30.0},
        {"num_mtp_layers": 1},
    ],
    ids=str,
)
def test_other_kinds_and_settings(builds, fields):
    train(as_under_bf16(**fields), torch.bfloat16)
    assert_exactly_those_launched(builds)


@pytest.mark.usefixtures("only_built_in_kinds")
def test_a_users_constraint(builds):
    @register_constraint("rows")
    class Rows(Constraint):
        def initial_logits(self):
            return 6 * torch.eye(self.n)

        def __call__(self, logits):
            return logits.softmax(-1)

    train(as_under_bf16(hc_kind="rows"), torch.bfloat16)
    assert_exactly_those_launched(builds)
    assert names(builds.launched) == {"gather", "gather_backward", "write", "write_backward"}


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.enable_stream_recompute(4),
        lambda model: enable_checkpointing(model, {"use_reentrant": True}),
        lambda model: model.set_hc_stream_dtype(None),
        lambda model: model.model.layers[1].input_layernorm.register_forward_hook(lambda *_: None),
    ],
    ids=["recomputation", "checkpointing", "float32 streams", "a hooked norm"],
)
def test_other_ways_to_train(builds, change):
    change(model := as_under_bf16())
    train(model, torch.bfloat16)
    assert_exactly_those_launched(builds)


def test_lora_builds_no_backward_pass_for_the_frozen_first_step(builds):
    train(get_peft_model(as_under_bf16(), LoraConfig(r=2, target_modules=["o_proj"])), torch.bfloat16)
    assert_exactly_those_launched(builds)
    assert [name for name, _ in builds.checked].count("stream_gradient") == 1


def test_transformers_own_model_on_our_kernels(builds):
    train(use_fused_kernels(stock("deepseek_v4")))
    assert_exactly_those_launched(builds)


def test_parameters_in_a_flat_buffer_take_the_aligned_builds(builds):
    model = as_under_bf16()
    for name, parameter in model.named_parameters():
        if "_hc." in name or "layernorm" in name:
            parameter.data = torch.cat([parameter.new_zeros(1), parameter.data.flatten()])[1:].view_as(parameter)
    train(model, torch.bfloat16)
    assert_exactly_those_launched(builds)


def test_under_torch_compile(builds, monkeypatch):
    # In torch 2.11, `is_exporting()` is also True while Dynamo traces.
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: torch.compiler.is_dynamo_compiling())
    monkeypatch.setattr(backends, "_fused_backend", lambda *_: "triton")
    monkeypatch.setenv("MHC_BACKEND", "auto")
    torch.compiler.reset()
    model = fresh_model(num_hidden_layers=1, hc_sinkhorn_iters=2)
    model.compile(backend="eager", fullgraph=True)
    train(model)
    assert_exactly_those_launched(builds)


@pytest.mark.parametrize("dynamic", [False, True])
def test_settings_that_are_made_while_torch_compile_traces(builds, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(hyper_connect, backend="eager", fullgraph=True, dynamic=dynamic)
    evaluate("triton", make_case((5,)), connect=compiled, iters=3, clamp_max=2.0)
    assert_exactly_those_launched(builds)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3_text"])
def test_generation_builds_no_backward_kernel_and_can_be_made_ready(builds, family):
    model = (fresh_model() if family == "deepseek_v3" else add_hyper_connections(stock(family))).bfloat16()
    assert prepare_inference(model.model.layers[0], torch.bfloat16) == "triton"
    ready = set(builds.checked)
    model.generate(random_ids(), max_new_tokens=2, do_sample=False)
    assert_exactly_those_launched(builds)
    assert builds.launched == ready
    assert names(ready) == {"project", "read", "write"}


def test_depth_attention_takes_three_checks_at_any_depth(builds):
    model = fresh_model(hc_kind="depth_attention", num_hidden_layers=8, first_k_dense_replace=8)
    model.set_hc_stream_dtype(torch.bfloat16)
    train(model, torch.bfloat16)
    assert_exactly_those_launched(builds)
    assert len(backends._faults) == 3  # The checks are a sublayer with and without a deferred write, and the head.
    assert len(builds.launched) == 7


def test_depth_attention_can_be_made_ready_to_generate(builds):
    model = fresh_model(hc_kind="depth_attention").bfloat16()
    assert prepare_inference(model.model.layers[0], torch.bfloat16) == "triton"
    ready = set(builds.checked)
    model.generate(random_ids(), max_new_tokens=2, do_sample=False)
    assert builds.launched == builds.checked == ready
    assert [name for name, _ in ready] == ["attend"] * 3


def test_gated_trains_on_what_was_checked(builds):
    model = fresh_model(hc_kind="gated")
    model.set_hc_stream_dtype(torch.bfloat16)
    train(model, torch.bfloat16)
    assert builds.launched < builds.checked  # Each check also decodes one token.
    assert {"gated_norm_gradient", "gated_write_gradient"} < names(builds.launched)
    # The checks are a step with and without a deferred write, the final write, and the head.
    assert len(backends._faults) == 4


def test_gated_can_be_made_ready_to_generate(builds):
    model = fresh_model(hc_kind="gated").bfloat16()
    assert prepare_inference(model.model.layers[0], torch.bfloat16) == "triton"
    ready = set(builds.checked)
    model.generate(random_ids(), max_new_tokens=2, do_sample=False)
    assert builds.launched <= builds.checked == ready
    assert names(builds.launched) == {"gated_down", "gated_up", "gated_write"}
