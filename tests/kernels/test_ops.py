"""The fused backends as torch operators: opcheck, torch.compile and repeatability."""

from functools import partial

import pytest
import torch

from mhc_kernels import hyper_connect, launching, ops
from mhc_kernels.arguments import NormBackwardInputs, NormInputs
from mhc_kernels.reference import Settings
from support.kernel_cases import FUSED, assert_identical, device_for, evaluate, make_case
from support.step_cases import launches_for

pytestmark = pytest.mark.parametrize("backend", FUSED)
SETTINGS = Settings(2, 1e-6, 1e-6)


def test_opcheck(backend):
    calls = list(launches_for(torch.randn(2, 3, 4, 16, device=device_for(backend)), SETTINGS))
    if backend == "cpu":
        stream, weight = torch.randn(2, 3, 1, 16), torch.randn(16)
        calls.append((ops.normalise, NormInputs(stream, weight, input_norm_eps=1e-6, input_dtype=stream.dtype)))
        calls.append(
            (ops.normalise_backward, NormBackwardInputs(stream, torch.randn(2, 3, 16), weight, torch.rand(2, 3)))
        )
    for launch, inputs in calls:
        report = torch.library.opcheck(launch.operator, (backend, *launching.operator_arguments(inputs)))
        assert set(report.values()) == {"SUCCESS"}


def test_an_operator_gets_each_input_and_setting_under_its_name(backend):
    settings = Settings(3, 1e-2, 1e-1, rows_first=True, eps_everywhere=False, clamp_min=-1.0, clamp_max=2.0)
    for launch, inputs in launches_for(torch.randn(3, 2, 16, device=device_for(backend)), settings):
        by_name = inputs._asdict()
        if "settings" in by_name:
            by_name |= by_name.pop("settings")._asdict()
        expected = launch.directly(backend, inputs)
        torch.testing.assert_close(launch.operator(backend=backend, **by_name), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_one_compiled_graph_serves_every_token_count(backend):
    torch.compiler.reset()
    compiled = torch.compile(hyper_connect, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (37, "fail_on_recompile")):
        case = make_case((tokens,))
        with torch.compiler.set_stance(stance):
            assert_identical(evaluate(backend, case, connect=compiled, iters=2), evaluate(backend, case, iters=2))


def test_a_graph_break_in_the_branch(backend):
    torch.compiler.reset()
    case, branch = make_case((5,)), torch.compiler.disable(lambda h: h.tanh())
    compiled = torch.compile(hyper_connect, backend="aot_eager")
    assert_identical(evaluate(backend, case, branch, compiled, iters=2), evaluate(backend, case, iters=2))


@pytest.mark.usefixtures("two_threads")
def test_the_same_bits_in_every_run(backend):
    case = make_case((600,) if backend == "cpu" else (70,))
    assert_identical(evaluate(backend, case, iters=2), evaluate(backend, case, iters=2))


def test_a_tensor_that_was_resized_or_freed_never_reaches_a_kernel(backend):
    streams, fn, base, scale, _ = make_case((20_000 if backend == "cpu" else 5,), width=16).to(device_for(backend))
    connect = partial(hyper_connect, fn=fn.requires_grad_(), base=base, scale=scale, iters=1, backend=backend)
    with torch.no_grad(), pytest.raises(ValueError, match="branch must return the shape"):
        connect(streams, lambda hidden: hidden.resize_(1, 16))
    with torch.no_grad(), pytest.raises(ValueError, match="has been resized"):
        connect(shrinking := streams.clone(), lambda hidden: (shrinking.resize_(1, 4, 16), hidden[:1])[1])
    output = connect(streams, torch.tanh)
    fn.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="memory of fn has been freed"):
        output.sum().backward()
