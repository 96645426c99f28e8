"""Argument checks, the choice of a backend, and the self-check that `auto` runs on a GPU."""

import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from mhc_kernels import backends, hyper_connect, ops
from mhc_kernels.self_check import find_disagreement, relative_errors
from support.kernel_cases import (
    BACKENDS,
    FUSED,
    assert_matches_float64,
    device_for,
    evaluate,
    make_case,
    needs_triton,
    relative_error,
)
from support.processes import run_python

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _forget_choices():
    backends._choose.cache_clear()
    yield
    for cached in (backends._choose, backends._warn_once, ops.launcher):
        cached.cache_clear()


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
    ops.launcher.cache_clear()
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


@pytest.mark.parametrize("backend", FUSED)
def test_the_self_check_passes_sound_kernels(backend, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert find_disagreement(backend, device_for(backend), torch.float32, 2, 32) is None


def test_tf32_does_not_reach_the_self_check():
    class TF32(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "mm" in operator.__name__ and args[0].dtype == torch.float32:
                args = [(arg.view(torch.int32) & ~0x1FFF).view(torch.float32) for arg in args]
            return operator(*args, **kwargs or {})

    with TF32():
        assert max(relative_errors("cpu", CPU, torch.float32, 4, 32, elements=1).values()) < 1e-5
        assert max(relative_errors("reference", CPU, torch.float32, 4, 32, elements=1).values()) > 1e-4


@pytest.mark.parametrize(
    ("is_wrong_at", "verdict"),
    [(lambda tokens: tokens == 1, "decoded token was off"), (lambda tokens: tokens > 4096, "output was off")],
    ids=["decoding", "training"],
)
def test_the_self_check_tries_both_sizes(monkeypatch, is_wrong_at, verdict):
    cpu = ops.launcher("cpu")
    sound = cpu.write

    def last_token_wrong(inputs, new_streams):
        sound(inputs, new_streams)
        if is_wrong_at(len(by_token := new_streams.view(-1, 4 * 32))):
            by_token[-1] *= 1.01

    monkeypatch.setattr(cpu, "write", last_token_wrong)
    assert verdict in find_disagreement("cpu", CPU, torch.float32, 4, 32)


def test_a_full_gpu_is_no_verdict_on_the_kernels(monkeypatch):
    monkeypatch.setattr(ops.launcher("cpu"), "write", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        find_disagreement("cpu", CPU, torch.float32, 4, 32)


def test_a_disk_that_fails_is_tried_again_and_is_then_an_error(monkeypatch):
    cpu, faults = ops.launcher("cpu"), [OSError("Stale file handle")] * 5
    sound = cpu.write

    def write(*args):
        if faults:
            raise faults.pop()
        sound(*args)

    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(cpu, "write", write)
    with pytest.raises(OSError, match=r"Stale file handle.*TRITON_CACHE_DIR"):
        find_disagreement("cpu", CPU, torch.float32, 4, 32)
    assert find_disagreement("cpu", CPU, torch.float32, 4, 32) is None
    assert not faults


def test_the_self_check_runs_the_connections_own_form_of_sinkhorn(monkeypatch):
    cpu = ops.launcher("cpu")
    monkeypatch.setattr(cpu, "IS_TESTED", False)  # Then it is checked, as on a GPU.
    monkeypatch.setattr(cpu, "step", step := mock.Mock(wraps=cpu.step))
    call(iters=3, **XING)
    assert step.call_count > 1
    forms = {inputs.settings for (inputs, _), _ in step.call_args_list}
    assert [(form.iters, form.rows_first, form.clamp_min) for form in forms] == [(3, True, -2)]


def test_a_branch_of_another_dtype_has_its_own_check(monkeypatch):
    cpu = ops.launcher("cpu")
    sound = cpu.write

    def wrong_for_16_bits(inputs, new_streams):
        sound(inputs, new_streams)
        new_streams.mul_(inputs.branch_output.itemsize / 4)

    monkeypatch.setattr(cpu, "write", wrong_for_16_bits)
    verdicts = [find_disagreement("cpu", CPU, torch.float32, 4, 32, None, each) for each in (None, torch.bfloat16)]
    assert verdicts[0] is None
    assert "output was off" in verdicts[1]

    monkeypatch.setattr(backends, "find_disagreement", lambda *_, branch_dtype: f"{branch_dtype} was off")
    with pytest.raises(RuntimeError, match="bfloat16 was off"):
        backends.check_branch_dtype("triton", GPU, torch.float32, 4, 33, torch.bfloat16)
    monkeypatch.setattr("mhc_kernels.connect.check_branch_dtype", check := mock.Mock())
    call(branch=torch.Tensor.bfloat16, backend="reference")
    assert check.call_args.args[-1] == torch.bfloat16


def test_with_numbas_compiler_switched_off_auto_says_why_it_uses_the_reference():
    code = "import torch, mhc_kernels as k; r = torch.randn; k.hyper_connect(r(3, 2, 8), abs, r(8, 16), r(8), r(3))"
    assert "NUMBA_DISABLE_JIT is set" in run_python(code, NUMBA_DISABLE_JIT=1).stderr


def test_on_a_gpu_the_self_check_guards_a_named_backend(monkeypatch):
    monkeypatch.setattr(backends, "_obstacle", lambda *_: None)
    monkeypatch.setattr(backends, "find_disagreement", lambda *_: "it was off")
    with pytest.raises(RuntimeError, match="'triton' cannot run: it was off"):
        backends.choose_backend("triton", GPU, torch.bfloat16, 4, 96)


def test_the_self_check_leaves_no_trace_on_its_caller():
    verdicts = []

    def first_use_checks(x):
        if not verdicts:
            verdicts.append(find_disagreement("cpu", CPU, torch.float32, 4, 32))
        return x.square()

    x, random_state = torch.ones(2, requires_grad=True), torch.get_rng_state()
    with torch.autocast("cpu"):
        checkpoint(first_use_checks, x, use_reentrant=False).sum().backward()
    with torch.inference_mode():
        verdicts.append(find_disagreement("cpu", CPU, torch.float32, 4, 32))
    assert verdicts == [None, None]
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (lambda d_fn: d_fn.mul_(1.01), "fn's gradient was off"),
        (lambda d_fn: d_fn.fill_(torch.nan), "fn's gradient was off"),
        (lambda d_fn: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_the_self_check_finds_faults(monkeypatch, fault, verdict):
    cpu = ops.launcher("cpu")
    sound = cpu.step_backward
    monkeypatch.setattr(cpu, "step_backward", lambda inputs, result: (sound(inputs, result), fault(result.d_fn)))
    assert verdict in find_disagreement("cpu", CPU, torch.float32, 4, 32)


@pytest.mark.parametrize(("verdict", "path"), [(None, "triton"), ("it was off", "reference")])
def test_on_a_gpu_auto_checks_once_and_obeys(monkeypatch, caplog, verdict, path):
    checks = []
    monkeypatch.setattr(backends, "_obstacle", lambda *_: None)
    monkeypatch.setattr(backends, "find_disagreement", lambda *args: checks.append(args) or verdict)
    assert [backends.choose_backend("auto", GPU, torch.bfloat16, 4, 96) for _ in range(2)] == [path, path]
    assert checks == [("triton", GPU, torch.bfloat16, 4, 96, None)]
    assert ("it was off" in caplog.text) == (verdict is not None)


def test_an_old_numba_is_tried_before_it_is_trusted(monkeypatch, caplog):
    monkeypatch.setattr(ops.launcher("cpu"), "IS_TESTED", False)
    assert backends.choose_backend("auto", CPU, torch.float32, 4, 32) == "cpu"
    monkeypatch.setattr(ops.launcher("cpu"), "step", mock.Mock(side_effect=TypeError("no such argument")))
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
