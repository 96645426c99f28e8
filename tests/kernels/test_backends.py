"""Argument checks, and the choice of a backend."""

import sys
from functools import partial
from unittest import mock

import pytest
import torch

from mhc_kernels import backends, hyper_connect, launching
from mhc_kernels.variants import StepVariant, WriteVariant
from support.checks import with_no_verdicts
from support.kernel_cases import (
    BACKENDS,
    assert_matches_float64,
    evaluate,
    make_case,
    needs_triton,
    relative_error,
)
from support.processes import run_python
from support.step_cases import make_inputs, results

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _forget_choices():
    with with_no_verdicts():
        yield
    launching.launcher.cache_clear()


def call(**changes):
    arguments = make_case((3,))._asdict() | {"branch": torch.tanh}
    del arguments["upstream"]
    return hyper_connect(**arguments | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"streams": torch.zeros(64)}, "streams must have shape"),
        ({"streams": torch.zeros(3, 4, 0)}, "streams must have shape"),
        ({"streams": torch.zeros(3, 4, 64, dtype=torch.long)}, "floating point"),
        ({"fn": torch.zeros(256, 24)}, r"fn must have shape \[24, 256\]"),
        ({"base": torch.zeros(16)}, "base must have shape"),
        ({"scale": torch.zeros(())}, "scale must have shape"),
        ({"fn": torch.zeros(24, 256, device="meta")}, "fn is on meta"),
        ({"iters": 0}, "iters"),
        ({"eps": -1e-6}, "eps"),
        ({"norm_eps": float("nan")}, "norm_eps"),
        ({"backend": "cuda"}, "backend must be one of auto, reference, cpu, triton"),
        ({"branch": lambda h: h[..., :8]}, "branch must return the shape"),
        ({"branch": lambda h: h.double()}, "branch returned torch.float64"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        call(**changes)


def test_a_branch_that_returns_a_tuple():
    with pytest.raises(TypeError, match="one tensor; got tuple"):
        call(branch=lambda h: (h, None))


def test_auto_takes_the_cpu_backend_on_a_cpu(caplog):
    assert backends.choose_backend("auto", CPU, torch.float32, 4, 64) == "cpu"
    assert not caplog.records


@pytest.mark.parametrize(
    ("device", "dtype", "n", "reason"),
    [(CPU, torch.float64, 4, "float64"), (CPU, torch.float32, 9, "at most 8"), (GPU, torch.float32, 4, "on cuda")],
)
def test_a_named_backend_never_falls_back(device, dtype, n, reason):
    with pytest.raises(RuntimeError, match=f"'cpu' cannot run: .*{reason}"):
        backends.choose_backend("cpu", device, dtype, n, 64)


def test_auto_falls_back_and_says_so_once(caplog):
    for width in (64, 64, 32):
        assert backends.choose_backend("auto", CPU, torch.float64, 4, width) == "reference"
    assert ["float64" in message for message in caplog.messages] == [True]


def test_without_triton(monkeypatch, caplog):
    launching.launcher.cache_clear()
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in [name for name in sys.modules if name.startswith("mhc_kernels.gpu")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr("mhc_kernels.gpu", raising=False)
    with pytest.raises(RuntimeError, match=r"failed to import.*triton"):
        backends.choose_backend("triton", GPU, torch.float32, 4, 64)
    assert backends.choose_backend("auto", GPU, torch.float32, 4, 64) == "reference"
    assert "triton" in caplog.text


@needs_triton
def test_triton_on_a_cpu_points_to_the_interpreter():
    code = "import torch, mhc_kernels.gpu.launch as gpu; print(gpu.obstacle(torch.device('cpu'), torch.float32))"
    assert "TRITON_INTERPRET=1" in run_python(code, TRITON_INTERPRET=None).stdout


def test_the_self_check_runs_the_connections_own_form_of_sinkhorn(monkeypatch):
    cpu = launching.launcher("cpu")
    monkeypatch.setattr(cpu, "IS_TESTED", False)  # The CPU backend then runs the self-check, as a GPU does.
    monkeypatch.setattr(cpu, "step", step := mock.Mock(wraps=cpu.step))
    call(iters=3, **XING)
    assert step.call_count > 1
    forms = {inputs.settings for (inputs, _), _ in step.call_args_list}
    assert [(form.iters, form.rows_first, form.clamp_min) for form in forms] == [(3, True, -2)]


@pytest.fixture
def verdicts(monkeypatch):
    """Stands in for the self-check on a GPU. Set its `side_effect`."""
    monkeypatch.setattr(backends, "_obstacle", lambda *_: None)
    monkeypatch.setattr(backends, "find_disagreement", check := mock.Mock(return_value=None))
    return check


def test_a_write_that_fails_after_its_read_is_an_error(verdicts, monkeypatch):
    monkeypatch.setattr(backends, "_is_gpu", lambda device: True)
    verdicts.side_effect = lambda backend, variant: "it was off" if variant.output_dtype == torch.bfloat16 else None
    call()
    with pytest.raises(RuntimeError, match=r"returns torch.bfloat16: it was off.*reference"):
        call(branch=torch.Tensor.bfloat16)


@pytest.mark.parametrize("fails", ["the step", "the write", "the backward pass", "a fused write"])
def test_auto_falls_back_from_whatever_fails_and_stays_right(verdicts, monkeypatch, caplog, fails):
    is_failing = {
        "the step": lambda variant: isinstance(variant, StepVariant),
        "the write": lambda variant: isinstance(variant, WriteVariant),
        "the backward pass": lambda variant: variant.has_backward,
        "a fused write": lambda variant: isinstance(variant, StepVariant) and variant.output_dtype,
    }[fails]
    monkeypatch.setattr(backends, "_is_gpu", lambda device: True)
    verdicts.side_effect = lambda backend, variant: "it was off" if is_failing(variant) else None
    inputs = make_inputs("mhc", 5, 4, 40, torch.float32)
    actual, expected = (results(way, "mhc", *inputs) for way in ("auto", "float64"))
    assert "it was off" in caplog.text
    assert max(relative_error(actual[name], expected[name]) for name in expected) < 2e-5


def test_nothing_is_checked_during_a_graph_capture(verdicts, monkeypatch):
    choose = partial(backends.choose_backend, "auto", GPU, torch.bfloat16, 4)
    assert choose(96, has_backward=True) == "triton"
    verdicts.reset_mock()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert choose(96, has_backward=True) == choose(96, has_backward=False) == "triton"
    with pytest.raises(RuntimeError, match="Run the same step once before the capture"):
        choose(64)
    verdicts.assert_not_called()


def test_with_numbas_compiler_switched_off_auto_says_why_it_uses_the_reference():
    code = "import torch, mhc_kernels as k; r = torch.randn; k.hyper_connect(r(3, 2, 8), abs, r(8, 16), r(8), r(3))"
    assert "NUMBA_DISABLE_JIT is set" in run_python(code, NUMBA_DISABLE_JIT=1).stderr


def test_on_a_gpu_the_self_check_guards_a_named_backend(verdicts):
    verdicts.return_value = "it was off"
    with pytest.raises(RuntimeError, match="'triton' cannot run: it was off"):
        backends.choose_backend("triton", GPU, torch.bfloat16, 4, 96)


@pytest.mark.parametrize(("verdict", "path"), [(None, "triton"), ("it was off", "reference")])
def test_on_a_gpu_auto_checks_once_and_obeys(verdicts, caplog, verdict, path):
    verdicts.return_value = verdict
    assert [backends.choose_backend("auto", GPU, torch.bfloat16, 4, 96) for _ in range(2)] == [path, path]
    variants = StepVariant(GPU, torch.bfloat16, 4, 96), WriteVariant(GPU, torch.bfloat16, 4, 96, torch.bfloat16)
    assert verdicts.call_args_list == [mock.call("triton", each) for each in variants[: 1 if verdict else 2]]
    assert ("it was off" in caplog.text) == (verdict is not None)


def test_an_old_numba_is_tried_before_it_is_trusted(monkeypatch, caplog):
    monkeypatch.setattr(launching.launcher("cpu"), "IS_TESTED", False)
    assert backends.choose_backend("auto", CPU, torch.float32, 4, 32) == "cpu"
    monkeypatch.setattr(launching.launcher("cpu"), "gather", mock.Mock(side_effect=TypeError("no such argument")))
    assert backends.choose_backend("auto", CPU, torch.float32, 4, 48) == "reference"
    assert "this Numba is older than 0.68, and its self-check raised TypeError" in caplog.text


XING = {"sinkhorn_order": "rows_first", "eps_placement": "divisors", "clamp_min": -2, "clamp_max": 1.5}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("form", [*({key: value} for key, value in XING.items()), XING], ids="+".join)
def test_each_form_of_sinkhorn(backend, form):
    case, unconverged = make_case(n=3, logit_std=2.0), {"iters": 2, "eps": 1e-2}
    actual, _ = assert_matches_float64(backend, case, **unconverged, **form)
    usual = evaluate("reference", case, **unconverged)
    assert relative_error(actual["output"], usual["output"]) > 1e-3
