"""Every backend against the float64 reference, on the inputs that have caught other implementations out."""

import pytest
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from mhc_kernels import hyper_connect
from mhc_kernels.connect import connect
from mhc_kernels.reference import Settings, Weights
from support.kernel_cases import (
    BACKENDS,
    assert_identical,
    assert_matches_float64,
    device_for,
    evaluate,
    float32_can_resolve,
    make_case,
    relative_error,
)

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])

LAYOUTS = {
    "packed": lambda x: x,
    "expanded streams": lambda x: x[..., :1, :].expand_as(x),
    "expanded tokens": lambda x: x[:1].expand_as(x),
    "sliced": lambda x: torch.stack([x, x], -1)[..., 1],
    "offset": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view_as(x),
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
}


@both_dtypes
@pytest.mark.parametrize("logit_std", [3, 10])
def test_wide_logits(backend, dtype, logit_std):
    actual, expected = assert_matches_float64(backend, make_case(dtype=dtype, logit_std=logit_std))
    # Check Sinkhorn's rows separately, since the larger gradients of pre and post could hide an error there.
    if dtype == torch.float32:
        assert relative_error(actual["d_fn"][8:], expected["d_fn"][8:]) < 1e-5


def test_float16(backend):
    assert_matches_float64(backend, make_case(dtype=torch.float16, logit_std=3))


@pytest.mark.parametrize(("tokens", "iters"), [(1, 20), (3, 1), (127, 2)])
def test_token_counts_and_rounds(backend, tokens, iters):
    assert_matches_float64(backend, make_case((tokens,), logit_std=3), iters=iters)


@pytest.mark.parametrize(
    ("n", "width", "dtype"),
    [
        (4, 100, torch.float32),
        (4, 100, torch.bfloat16),
        (4, 1280, torch.float32),
        (1, 7, torch.float32),
        (2, 33, torch.float32),
        (3, 1, torch.float32),
        (8, 20, torch.float32),
    ],
    ids=str,
)
def test_stream_counts_and_widths(backend, n, width, dtype):
    assert_matches_float64(backend, make_case((2, 5), n, width, dtype, logit_std=3))


@pytest.mark.parametrize("n", [pytest.param(n, marks=[pytest.mark.slow] * (n > 4)) for n in range(1, 9)])
def test_any_shape_strides_and_scale(backend, n):
    # The interpreter takes a second per example. A width of whole SIMD vectors uses another build of the CPU kernels.
    @settings(max_examples=4 if backend == "triton" else 30, phases=[Phase.generate])
    @given(
        tokens=st.lists(st.integers(1, 5), max_size=3),
        width=st.integers(8, 150).filter(lambda width: n == 4 or width % 8),
        layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2),
        stream_scale=st.sampled_from([1e-4, 0.1, 1, 1e3]),
        logit_std=st.floats(0.1, 10),
        iters=st.integers(1, 8),
        seed=st.integers(0, 2**16),
    )
    def check(tokens, width, layouts, stream_scale, logit_std, iters, seed):
        torch.manual_seed(seed)
        case = make_case(tokens, n, width, logit_std=logit_std)
        streams, upstream = LAYOUTS[layouts[0]](case.streams * stream_scale), LAYOUTS[layouts[1]](case.upstream)
        case = case._replace(streams=streams, upstream=upstream)
        options = {"iters": iters, "branch": lambda h: h.flip(-1)}
        assume(float32_can_resolve(case, **options))
        assert_matches_float64(backend, case, **options)

    check()


@pytest.mark.parametrize("layout", ["expanded streams", "sliced", "transposed"])
@both_dtypes
def test_strided_inputs_weights_and_gradients(backend, dtype, layout):
    case, arrange = make_case((2, 5), dtype=dtype), LAYOUTS[layout]
    case = case._replace(streams=arrange(case.streams), upstream=arrange(case.upstream), fn=case.fn.T.contiguous().T)
    assert_matches_float64(backend, case, iters=3, branch=lambda h: LAYOUTS["sliced"](h.tanh()))


def test_no_tokens(backend):
    results = evaluate(backend, make_case((2, 0)))
    assert results["output"].shape == results["d_streams"].shape == (2, 0, 4, 64)
    assert all(torch.equal(results[name], torch.zeros_like(results[name])) for name in ("d_fn", "d_base", "d_scale"))


def test_comb_is_applied_transposed(backend):
    # comb[i, i + 1] = 1, so stream i must move to stream i + 1.
    case = make_case((3,)).to(device_for(backend))
    case.base[8:] = 40 * torch.eye(4).roll(1, dims=1).flatten()
    output = hyper_connect(case.streams, torch.zeros_like, 0 * case.fn, case.base, case.scale, backend=backend)
    torch.testing.assert_close(output, case.streams.roll(1, dims=-2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("logit_std", [100, 1e4])
def test_extreme_logits_stay_finite(backend, logit_std):
    for name, result in evaluate(backend, make_case((9,), logit_std=logit_std)).items():
        assert result.isfinite().all(), name


@both_dtypes
@pytest.mark.parametrize("norm_eps", [1e-6, 1e-20])
def test_an_all_zero_token(backend, dtype, norm_eps):
    case = make_case((5,), dtype=dtype)
    case.streams[2] = 0
    assert_matches_float64(backend, case, norm_eps=norm_eps, iters=3)


def test_zero_eps(backend):
    assert_matches_float64(backend, make_case((5,), n=3, width=9), eps=0, norm_eps=0, iters=3)


def test_a_nan_spoils_its_own_token_only(backend):
    case = make_case((5,), dtype=torch.bfloat16)
    case.streams[2, 1, 3] = torch.nan
    output = evaluate(backend, case, iters=2)["output"]
    assert output[2].isnan().all()
    assert output[[0, 1, 3, 4]].isfinite().all()


def test_bf16_streams_get_float32_maps_and_one_rounding(backend):
    case = make_case(dtype=torch.bfloat16, logit_std=10)

    def run(inputs, backend):
        weights = Weights(*inputs[1:4], Settings(20, 1e-6, 1e-6))
        return connect(inputs.streams, lambda h: inputs.upstream[:, 0], weights, backend)

    output, maps = run(case.to(device_for(backend)), backend)
    exact_output, exact_maps = run(case.to(torch.float64), "reference")
    assert relative_error(maps.cpu(), exact_maps) < 1e-4
    assert (output.cpu() != exact_output.bfloat16()).float().mean() < 0.01


def test_autocast_lowers_only_the_branch(backend):
    case, seen = make_case((9,), logit_std=10).to(device_for(backend)), []

    def branch(hidden):
        seen.append((hidden.dtype, torch.is_autocast_enabled(hidden.device.type)))
        return hidden.bfloat16()

    def under_autocast(*args, **kwargs):
        with torch.autocast(case.streams.device.type, torch.bfloat16):
            return hyper_connect(*args, **kwargs)

    results = evaluate(backend, case, branch, connect=under_autocast)
    assert seen == [(torch.float32, True)]
    assert_identical(results, evaluate(backend, case, branch))
    for name, exact in evaluate("reference", case.to(torch.float64), lambda h: h).items():
        assert relative_error(results[name], exact) < 1e-2, name


def test_gradients_flow_through_the_maps(backend):
    def with_maps(streams, branch, *weights, backend):
        output, maps = connect(streams, branch, Weights(*weights, Settings(3, 1e-6, 1e-6)), backend)
        return output + (maps * torch.arange(24).to(maps)).sum(-1)[..., None, None]

    assert_matches_float64(backend, make_case((5,)), connect=with_maps)


def test_inference_gives_the_training_output(backend):
    case = make_case((5,))
    with torch.inference_mode():
        streams, *weights, _ = case.to(device_for(backend))
        output = hyper_connect(streams, torch.tanh, *weights, iters=3, backend=backend)
    assert torch.equal(output.cpu(), evaluate(backend, case, iters=3)["output"])
