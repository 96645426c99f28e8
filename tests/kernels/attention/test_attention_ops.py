"""The kernels of attention residuals under torch.compile and torch.func, and their check of themselves."""

import pytest
import torch

from mhc_kernels import attention_residual, backends, launching
from mhc_kernels.attention.variants import AttentionVariant
from mhc_kernels.comparison import relative_errors
from support.attention_cases import INKLING, AttentionCase, attention_results, on_backend
from support.checks import with_no_verdicts
from support.kernel_cases import FUSED, TOLERANCE, assert_identical, device_for, relative_error


def variant_of(case, device):
    return AttentionVariant(
        device=device,
        dtype=case.dtype,
        width=case.width,
        queries=case.queries,
        block_slots=8,
        has_stack=case.depth is not None,
        running_dtype=case.dtype,
        output_dtype=case.output_dtype,
        sum_dtype=case.sum_dtype or case.dtype,
        norm_weight_dtype=case.dtype if case.has_norm else None,
        input_dtype=case.dtype,
        normalises_values=case.normalises_values,
        has_backward=True,
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize(
    "case",
    [AttentionCase(output_dtype=torch.float32), AttentionCase(has_norm=False, is_read_later=False), INKLING],
    ids=["a sublayer", "a head", "inkling"],
)
def test_one_compiled_graph_serves_every_token_count(backend, case):
    torch.compiler.reset()
    compiled = torch.compile(on_backend, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (7, "fail_on_recompile")):
        sized = case._replace(tokens=(tokens,))
        with torch.compiler.set_stance(stance):
            assert_identical(attention_results(backend, sized, compiled), attention_results(backend, sized))


def test_torch_compile_takes_one_tensor_as_two_sources():
    torch.compiler.reset()
    x, query = torch.randn(5, 24, requires_grad=True), torch.randn(24)
    hidden, _ = torch.compile(attention_residual, fullgraph=True, backend="aot_eager")([x, x], query)
    torch.testing.assert_close(hidden, x)
    torch.testing.assert_close(torch.autograd.grad(hidden.sum(), x)[0], torch.ones_like(x), atol=1e-4, rtol=0)


def test_torch_func_gets_the_reference_and_a_second_derivative_is_refused():
    def loss(query):
        return attention_residual(sources, query)[0].square().sum()

    sources, query = list(torch.randn(3, 5, 24)), (torch.randn(24) / 4).requires_grad_()
    (gradient,) = torch.autograd.grad(loss(query), query, create_graph=True)
    assert relative_error(gradient, torch.func.grad(loss)(query)) < TOLERANCE[torch.float32]
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.sum().backward()


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize(
    "case", [AttentionCase(), AttentionCase(has_norm=False), INKLING], ids=["norm", "head", "inkling"]
)
def test_the_self_check_passes_sound_kernels_with_room_to_spare(backend, case):
    errors = relative_errors(backend, variant_of(case, device_for(backend)), elements=1)
    assert max(errors.values()) < TOLERANCE[case.dtype]


def test_one_check_serves_every_number_of_sources_and_a_fault_falls_back(monkeypatch, caplog):
    def slightly_wrong(inputs, gradients):
        sound(inputs, gradients)
        checked.append(len(inputs.blocks))
        gradients.d_blocks[-1].mul_(1.001)

    cpu, checked = launching.launcher("cpu"), []
    sound = cpu.attend_backward
    monkeypatch.setattr(cpu, "attend_backward", slightly_wrong)
    monkeypatch.setattr(backends, "_is_gpu", lambda device: True)
    monkeypatch.setattr("mhc_kernels.self_check._TRAINING_ELEMENTS", 1)
    with with_no_verdicts():
        for blocks in (0, 3, 8):
            case = AttentionCase(blocks=blocks)
            assert_identical(attention_results("auto", case), attention_results("reference", case))
    assert checked == [8]
    assert "in the gradient of block 7" in caplog.text
