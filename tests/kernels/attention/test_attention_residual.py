"""Attention residuals on every backend, against their definition in float64 and against Transformers."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mhc_kernels import attention_residual
from support.attention_cases import (
    INKLING,
    AttentionCase,
    assert_attention_matches_float64,
    attention_results,
    on_backend,
)
from support.kernel_cases import BACKENDS, FUSED, TOLERANCE, assert_identical, device_for, relative_error

CASES = {
    "plain": AttentionCase(),
    "one source": AttentionCase(blocks=0),
    "one token": AttentionCase(tokens=()),
    "more sources than slots": AttentionCase(blocks=17, tokens=(2,)),
    "several tiles": AttentionCase(tokens=(2, 19), width=101, output_dtype=torch.float32),
    "a stack and blocks": AttentionCase(depth=2, normalises_values=True),
    "an empty stack": AttentionCase(depth=0, blocks=1),
    "a head": AttentionCase(has_norm=False, is_read_later=False),
    "inkling": INKLING,
    "float16": AttentionCase(width=64, queries=2, dtype=torch.float16, output_dtype=torch.float32),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CASES)
def test_it_matches_float64(backend, name):
    assert_attention_matches_float64(backend, CASES[name])


@pytest.mark.parametrize("backend", FUSED)
def test_queries_that_do_not_fit_in_a_gpus_registers_together(backend):
    assert_attention_matches_float64(backend, INKLING._replace(tokens=(2,), width=4100, depth=1))


@pytest.mark.parametrize("backend", FUSED)
def test_scores_far_beyond_the_range_of_exp(backend):
    first, second = torch.randn(2, 24, device=device_for(backend))
    for sources in ([first, second], [second, first]):
        hidden, _ = attention_residual(sources, 100 * first, backend=backend)
        assert torch.equal(hidden, first)


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_is_transformers_module(backend):
    inkling = pytest.importorskip("transformers.models.inkling2.modeling_inkling2")
    config = inkling.Inkling2TextConfig(hidden_size=24, attn_implementation="eager")
    module, norm = inkling.Inkling2BlockAttentionResidual(config), inkling.Inkling2RMSNorm(24, eps=0.1)
    torch.nn.ModuleList([module, norm]).to(device := device_for(backend))
    weights = torch.nn.init.normal_(module.query), torch.nn.init.normal_(norm.weight)
    sources = [torch.randn(2, 3, *shape, device=device, requires_grad=True) for shape in ((4, 24), (24,))]
    expected = norm(module(*sources)[0])
    actual, _ = attention_residual(
        sources, *weights, norm_eps=0.1, scale=24**-0.5, normalise_values=True, backend=backend
    )
    upstream = torch.randn_like(expected)
    results = [(each, *torch.autograd.grad(each, [*sources, *weights], upstream)) for each in (actual, expected)]
    assert max(map(relative_error, *results)) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_tokens(backend):
    inputs = AttentionCase(tokens=(2, 0), output_dtype=torch.float32).inputs()
    inputs = {name: each.to(device_for(backend)).requires_grad_() for name, each in inputs.items()}
    (hidden,), sources = on_backend(backend, AttentionCase(), inputs)
    hidden.sum().backward()
    assert [each.shape for each in (hidden, *sources)] == [(2, 0, 24)] * 4
    assert not inputs["queries"].grad.any()
    assert not inputs["norm weights"].grad.any()


@pytest.mark.parametrize("backend", FUSED)
def test_any_strides(backend):
    def strided(backend, case, inputs):
        return on_backend(backend, case, {name: each.mT.contiguous().mT for name, each in inputs.items()})

    case = AttentionCase(depth=2, output_dtype=torch.float32)
    assert_identical(attention_results(backend, case, strided), attention_results(backend, case))


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.usefixtures("two_threads")
def test_the_same_bits_in_every_run(backend):
    case = AttentionCase(tokens=(1001 if backend == "cpu" else 20,), width=101)
    assert_identical(attention_results(backend, case), attention_results(backend, case))
    assert_attention_matches_float64(backend, case)


@pytest.mark.parametrize("backend", FUSED)
def test_autograd_sums_no_gradients_and_none_that_it_was_given_changes(backend):
    class Additions(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            self.count += operator.overloadpacket.__name__ in ("add", "add_")
            return operator(*args, **kwargs or {})

    def gradients(backend):
        sources, additions = leaves[:3], Additions()
        hidden, sources = attention_residual(sources, leaves[3], backend=backend)
        hidden, sources = attention_residual(sources, leaves[4], branch_output=hidden, backend=backend)
        with additions:  # The second source has no later gradient.
            results = torch.autograd.grad([hidden, sources[0]], leaves, [upstream, upstream])
        return results, additions.count

    shapes, device = [(5, 24)] * 3 + [(24,)] * 2, device_for(backend)
    leaves = [(torch.randn(shape, device=device) / 4).requires_grad_() for shape in shapes]
    before = (upstream := torch.randn(5, 24, device=device)).clone()
    (actual, fused_additions), (expected, plain_additions) = gradients(backend), gradients("reference")
    assert fused_additions == 0 < plain_additions
    assert torch.equal(upstream, before)
    assert max(map(relative_error, actual, expected)) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("backend", FUSED)
def test_it_keeps_only_its_inputs_and_a_few_numbers_for_each_token(backend):
    inputs = {name: each.to(device_for(backend)).requires_grad_() for name, each in INKLING.inputs().items()}
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor), lambda _: None):
        _, sources = on_backend(backend, INKLING, inputs)
    given = {each.untyped_storage().data_ptr() for each in (*inputs.values(), *sources)}
    assert [each.shape for each in kept if each.untyped_storage().data_ptr() not in given] == [(5, 3 + 2 * 4, 3)]


@pytest.mark.parametrize("backend", FUSED)
def test_finished_sources_of_two_dtypes_come_back_in_float32(backend):
    embedding, block, running, query = torch.randn(4, 24, device=device_for(backend))
    actual, sources = attention_residual([embedding, block.bfloat16(), running], query, backend=backend)
    assert torch.equal(sources[1], block.bfloat16().float())
    assert torch.equal(actual, attention_residual(sources, query, backend=backend)[0])


X, QUERY = torch.ones(5, 8), torch.ones(8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sources": []}, "at least one tensor"),
        ({"sources": X}, "a list or a tuple"),
        ({"sources": [X[:4], X]}, r"source 0 is \[4, 8\]"),
        ({"sources": [X, X[:, None], X]}, "only the first may be a stack"),
        ({"sources": [X.long(), X]}, "source 0 is torch.int64"),
        ({"sources": [X.to("meta"), X]}, "on meta"),
        ({"sources": [X[:, :0]]}, "C at least 1"),
        ({"query": QUERY[:7]}, r"query must be \[8\] or \[Q, 8\]"),
        ({"query": X, "norm_weight": QUERY}, "each of the 5 queries; got 1"),
        ({"norm_weight": QUERY[:7]}, r"weight must be \[8\]"),
        ({"branch_output": X[:1]}, "branch_output must have the shape and device of the last source"),
        ({"eps": -1.0}, "at least 0"),
        ({"dtype": torch.int32}, "dtype must be floating point"),
        ({"backend": "gpu"}, "backend must be one of"),
        ({"backend": "cpu", "dtype": torch.float64}, "not torch.float64"),
        ({"backend": "cpu", "query": torch.ones(17, 8)}, "at most 16 queries"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        attention_residual(**{"sources": [X, X], "query": QUERY} | arguments)
