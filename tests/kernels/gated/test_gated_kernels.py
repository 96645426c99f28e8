"""The fused backends of the gated residual, against its formula in float64."""

from functools import partial

import pytest
import torch

import gated_residuals
from mhc_kernels.gated.variants import gated_step_variant
from mhc_kernels.launching import launcher
from mhc_kernels.self_check import find_disagreement
from support.gated_cases import THICK, THIN, assert_matches_float64, make_inputs, on_backend, results
from support.kernel_cases import FUSED, device_for

pytestmark = pytest.mark.parametrize("backend", FUSED)
WAYS = pytest.mark.parametrize(("rank", "as_modules"), [(THIN, False), (THICK, False), (THIN, True)])
CPU = torch.device("cpu")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@WAYS
def test_float32(backend, rank, as_modules):
    inputs = make_inputs(rank=rank, device=device_for(backend))
    assert_matches_float64(partial(on_backend, backend, as_modules=as_modules), inputs)


@pytest.mark.parametrize(
    ("n", "width", "rank", "dtype", "weight_dtype", "as_modules"),
    [
        slow(3, 23, 17, torch.float32, torch.float32, False),
        slow(8, 37, THICK, torch.float16, torch.float32, False),
        slow(1, 300, THICK, torch.bfloat16, torch.bfloat16, False),
        slow(1, 300, THICK, torch.bfloat16, torch.bfloat16, True),
    ],
)
def test_other_sizes_and_dtypes(backend, n, width, rank, dtype, weight_dtype, as_modules):
    tokens = 90 if backend == "cpu" else 9  # With these counts both backends use the BLAS, unless the rank is thin.
    inputs = make_inputs((tokens,), n, width, rank, dtype, weight_dtype, device_for(backend))
    assert_matches_float64(partial(on_backend, backend, as_modules=as_modules), inputs)


@pytest.mark.parametrize(("rank", "tokens"), [(THIN, ()), (THICK, ()), slow(THICK, (70,)), slow(THICK, (150,))])
def test_one_token_and_enough_for_the_blas_and_to_join_the_weights(backend, rank, tokens):
    assert_matches_float64(partial(on_backend, backend), make_inputs(tokens, rank=rank, device=device_for(backend)))


@WAYS
def test_no_tokens(backend, rank, as_modules):
    inputs = make_inputs((2, 0), rank=rank, device=device_for(backend))
    found = results(partial(on_backend, backend, as_modules=as_modules), inputs)
    assert (found["streams"].shape, found["head"].shape) == ((2, 0, 4, 32), (2, 0, 32))
    assert not any(each.any() for each in found.values())


@pytest.mark.parametrize("rank", [THIN, THICK])
def test_frozen_projections_and_strided_streams(backend, rank):
    inputs = make_inputs((5,), rank=rank, device=device_for(backend))
    inputs["streams"] = inputs["streams"][:, :1].expand(-1, 4, -1)
    assert_matches_float64(partial(on_backend, backend), inputs, frozen=("down", "up", "inject"))


@pytest.mark.slow
def test_under_autocast_the_products_are_in_16_bits(backend):
    device = device_for(backend)

    def under_autocast(inputs):
        with torch.autocast(device.type, torch.bfloat16):
            return on_backend(backend, inputs)

    inputs = make_inputs((70,), rank=THICK, device=device)
    assert_matches_float64(under_autocast, inputs, precision=torch.bfloat16)
    with torch.profiler.profile(record_shapes=True) as recording:
        results(under_autocast, inputs)
    products = [event for event in recording.events() if event.name in ("aten::mm", "aten::addmm_")]
    assert {event.input_dtypes[0] for event in products} == {"c10::BFloat16"}


@pytest.mark.parametrize("rank", [THIN, THICK])
def test_decoding_casts_and_joins_no_weight(backend, rank):
    inputs = make_inputs((2,), rank=rank, device=device_for(backend))
    with torch.no_grad(), torch.autocast(inputs["streams"].device.type, torch.bfloat16):
        on_backend(backend, inputs)  # On a GPU, the self-check comes first.
        with torch.profiler.profile(record_shapes=True) as recording:
            on_backend(backend, inputs)
    copies = [event for event in recording.events() if event.name in ("aten::copy_", "aten::mm", "aten::tanh")]
    shapes = {tuple(shape) for event in copies for shape in event.input_shapes}
    assert (2, 32) in shapes  # This is the shape of the branch's input.
    assert not shapes & {(rank, 128), (128, rank), (4, 128)}


@pytest.mark.parametrize("rank", [THIN, THICK])
@pytest.mark.usefixtures("two_threads")
def test_many_tokens_repeat_bit_for_bit(backend, rank):
    if backend == "triton" and device_for(backend) == CPU:
        pytest.skip("The interpreter runs one program at a time.")
    inputs = make_inputs((1100,), rank=rank, device=device_for(backend))
    first, second = (results(partial(on_backend, backend), inputs) for _ in range(2))
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert_matches_float64(partial(on_backend, backend), inputs)


@pytest.mark.parametrize(
    ("rank", "as_modules", "compiler"),
    [(THICK, False, "inductor"), (THIN, True, "aot_eager")],
)
@pytest.mark.slow
def test_one_graph_for_every_token_count(backend, rank, as_modules, compiler):
    if backend == "triton" and device_for(backend) == CPU:
        pytest.skip("The graph is that of the cpu backend, and the interpreter is slow.")
    torch.compiler.reset()
    compiled = torch.compile(partial(on_backend, backend, as_modules=as_modules), fullgraph=True, backend=compiler)
    for tokens, stance in ((5, "default"), (70, "fail_on_recompile")):
        inputs = make_inputs((tokens,), rank=rank, device=device_for(backend))

        def run(inputs):
            torch._dynamo.mark_dynamic(inputs["streams"], 0)
            return compiled(inputs)

        with torch.compiler.set_stance(stance):
            assert_matches_float64(run, inputs)


def test_the_self_check_passes_and_finds_a_wrong_kernel(backend, monkeypatch):
    f32 = torch.float32
    variant = gated_step_variant(device_for(backend), f32, 4, 32, True, "step", f32, f32, f32, f32, THICK, True)
    assert find_disagreement(backend, variant, elements=1) is None
    sound = launcher(backend).gated_step_backward

    def wrong(inputs, gradients):
        sound(inputs, gradients)
        gradients.d_up.mul_(1.001)

    monkeypatch.setattr(launcher(backend), "gated_step_backward", wrong)
    assert "in the gradient of up" in find_disagreement(backend, variant, elements=1)


def test_each_launch_passes_its_check(backend):
    errors = gated_residuals.errors_against_float64(backend, device_for(backend), torch.float32, width=32, rank=THIN)
    assert {name.partition(":")[0] for name in errors} == {"write", "normalise", "mix", "step"}
    assert max(errors.values()) < 1e-5, errors


def test_a_layer_keeps_under_half_of_what_eager_does(backend):
    pytest.importorskip("transformers.models.qwen4")
    streams = gated_residuals.random_streams(6, 32, torch.float32, device_for(backend))
    ours = gated_residuals.kept_activations(gated_residuals.our_stack(streams, backend, THICK, 2), streams, 2)
    # Saved are the first streams, and each sublayer's logits, output, products with down and inject, 1 / rms and post.
    assert ours == (4 + 2 * (4 + 1 + (80 + 4 + 4) / 32)) / 2
    eager = gated_residuals.transformers_stack(streams, rank=THICK, depth=2)
    assert ours < gated_residuals.kept_activations(eager, streams, 2) / 2
