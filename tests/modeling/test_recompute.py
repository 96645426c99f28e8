"""`enable_stream_recompute`."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import models as benchmark_models
from mhc_kernels.connect import read
from mhc_kernels.recompute import RecomputationState, best_block_size
from mhc_kernels.reference import Settings, Weights
from modeling_mhc.hf_compat import enable_checkpointing
from support.kernel_cases import assert_identical, device_for, make_case, needs_triton
from support.processes import torchrun
from support.small_models import assert_same, gradients, random_ids, stirred_model


def assert_recompute_changes_nothing(model, block_size=None):
    ids = random_ids().to(model.device)
    expected = gradients(model.train(), ids)
    model.enable_stream_recompute(block_size)
    assert_identical(gradients(model, ids), expected)


@pytest.mark.parametrize("block_size", [None, 1, 3, 100])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_gradients_are_the_same_bit_for_bit(backend, dtype, block_size):
    model = stirred_model().to(dtype)
    model.set_hc_backend(backend)
    assert_recompute_changes_nothing(model, block_size)


@needs_triton
@pytest.mark.slow
def test_on_the_triton_path():
    model = stirred_model(num_hidden_layers=1, hc_sinkhorn_iters=2).to(device_for("triton"))
    model.set_hc_backend("triton")
    assert_recompute_changes_nothing(model, 2)


def test_no_attention_or_mlp_runs_twice():
    model, calls = stirred_model().train(), []
    branches = [branch for layer in model.model.layers for branch in (layer.self_attn, layer.mlp)]
    for branch in branches:
        branch.register_forward_pre_hook(lambda module, _: calls.append(module))
    model.enable_stream_recompute(4)
    gradients(model, random_ids())
    assert calls == branches


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("checkpointed", [(0, 1, 2), (1,)])
def test_beside_gradient_checkpointing(checkpointed, reentrant):
    model = stirred_model()
    enable_checkpointing(model, {"use_reentrant": reentrant})
    for index, layer in enumerate(model.model.layers):
        layer.gradient_checkpointing = index in checkpointed
    assert_recompute_changes_nothing(model, 6)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("wrapped", [(0, 1, 2), (1,)])
def test_beside_torchs_activation_checkpointing(wrapped, backend):
    model, ids, recomputed = stirred_model().train(), random_ids(), set()
    model.set_hc_backend(backend)
    layers = list(model.model.layers)
    for index, layer in enumerate(layers):
        layer.attn_hc.register_forward_pre_hook(lambda _, args, index=index: recomputed.add(args[2] and index))
    expected = gradients(model, ids)
    model.enable_stream_recompute(6)
    apply_activation_checkpointing(model, check_fn=lambda module: module in [layers[index] for index in wrapped])
    assert_identical(dict(zip(expected, gradients(model, ids).values(), strict=True)), expected)
    assert recomputed - {None} == {0, 1, 2} - set(wrapped)  # A wrapped layer keeps only its input.


def test_torchs_activation_checkpointing_with_its_defaults_and_the_models():
    """It then wraps every module, even the list of layers, and the model would make a cache."""
    model, ids = stirred_model().train(), random_ids()
    expected = gradients(model, ids)
    model.zero_grad()
    model.enable_stream_recompute()
    apply_activation_checkpointing(model)
    model(ids, labels=ids).loss.backward()
    assert_same(dict(zip(expected, (each.grad for each in model.parameters()), strict=True)), expected)


@pytest.mark.parametrize("edit", [torch.mul, torch.Tensor.mul_])
def test_a_hook_that_edits_the_streams_starts_a_new_block(edit):
    model = stirred_model()
    model.model.layers[0].register_forward_hook(lambda _, args, streams: edit(streams, 2))
    assert_recompute_changes_nothing(model, 6)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_block_of_400(backend):
    streams, *weights, upstream = make_case((2,), width=8)
    source, results = Weights(*(each.requires_grad_() for each in weights), Settings(1, 1e-6, 1e-6)), []
    for recomputation in (None, RecomputationState(400)):
        state = streams
        for _ in range(400):
            hidden, carry, writer = read(state, source, backend, recomputation=recomputation)
            state = writer, carry, hidden.tanh()
        results.append(torch.autograd.grad(writer(*state[1:]), weights, upstream))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_autocast_and_two_backward_passes():
    model, ids = stirred_model().train(), random_ids()

    def doubled_gradients():
        model.zero_grad()
        with torch.autocast("cpu"):
            loss = model(ids, labels=ids).loss
        loss.backward(retain_graph=True)
        loss.backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    expected = doubled_gradients()
    model.enable_stream_recompute(6)
    assert_identical(doubled_gradients(), expected)


@pytest.mark.slow
def test_under_torch_compile():
    torch.compiler.reset()
    model, ids = stirred_model(num_hidden_layers=1).train(), random_ids()
    expected = gradients(model, ids)
    model.enable_stream_recompute(2)
    model.compile(backend="aot_eager")
    assert_same(gradients(model, ids), expected)


@pytest.mark.slow
def test_with_ddp_on_two_processes():
    assert torchrun("-m", "support.two_processes").stdout.count("agreed") == 2


def test_activations_kept():
    sizes = {"num_hidden_layers": 12, "hidden_size": 256}
    pair = benchmark_models.build_models("tiny", torch.device("cpu"), torch.float32, **sizes)
    pair["mhc"].enable_stream_recompute()
    assert 0.5 < benchmark_models.extra_activations(pair, 64) <= 1.5
    pair["mhc"].disable_stream_recompute()
    assert 4 < benchmark_models.extra_activations(pair, 64) <= 4.5


def test_the_backward_pass_frees_everything_even_while_the_loss_is_held():
    model, ids = stirred_model().train(), random_ids(8, 64)
    model.enable_stream_recompute()
    gradients(model, ids)
    with torch.profiler.profile(profile_memory=True) as recording:
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
    assert sum(event.self_cpu_memory_usage for event in recording.events()) == loss.nbytes


def test_block_sizes():
    assert (best_block_size(60, 4), best_block_size(24, 4), best_block_size(2, 1)) == (6, 4, 1)
    for size in (0, 2.5, True):
        with pytest.raises(ValueError, match="block_size"):
            stirred_model().enable_stream_recompute(size)
