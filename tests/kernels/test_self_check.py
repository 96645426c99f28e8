"""The comparison with float64 that the kernels make of themselves on a GPU."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from mhc_kernels import launching
from mhc_kernels.comparison import relative_errors
from mhc_kernels.self_check import find_disagreement
from support.checks import variants_of
from support.kernel_cases import FUSED, TOLERANCE, device_for
from support.step_cases import GATES, settings_for

FP32 = variants_of(torch.float32, 4, 32, settings_for("mhc", iters=20))


@pytest.mark.parametrize("backend", FUSED)
@pytest.mark.parametrize("form", FP32)
def test_it_passes_sound_kernels(backend, form, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    variant = variants_of(torch.float32, 2, 64, settings_for("mhc", iters=2), device_for(backend))[form]
    assert find_disagreement(backend, variant, elements=2**13) is None


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_passes_every_gate_with_room_to_spare(kind, dtype):
    for variant in variants_of(dtype, 4, 64, settings_for(kind, iters=20)).values():
        assert max(relative_errors("cpu", variant, elements=1).values()) < TOLERANCE[dtype], variant


def test_it_passes_at_any_width_though_a_sum_may_cancel_by_chance():
    for width in range(16, 400, 16):
        variant = variants_of(torch.bfloat16, 4, width, settings_for("identity"))["later"]
        assert max(relative_errors("cpu", variant, elements=1).values()) < TOLERANCE[torch.bfloat16], width


@pytest.mark.parametrize("width", [64, 128])
def test_a_float16_norms_gradient_does_not_overflow_in_it(width):
    assert find_disagreement("cpu", variants_of(torch.float16, 4, width, settings_for("mhc"))["later"]) is None


def test_tf32_does_not_reach_it():
    class TF32(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "mm" in operator.__name__ and args[0].dtype == torch.float32:
                args = [(arg.view(torch.int32) & ~0x1FFF).view(torch.float32) for arg in args]
            return operator(*args, **kwargs or {})

    with TF32():
        for variant in FP32.values():
            assert max(relative_errors("cpu", variant, elements=1).values()) < 1e-5
        assert relative_errors("reference", FP32["write"], elements=1)["streams"] > 1e-4


@pytest.mark.parametrize(
    ("is_wrong_at", "result"),
    [(lambda tokens: tokens == 1, "the streams of one token"), (lambda tokens: tokens > 4096, "the streams")],
    ids=["decoding", "training"],
)
def test_it_tries_both_sizes(monkeypatch, is_wrong_at, result):
    cpu = launching.launcher("cpu")
    sound = cpu.write

    def last_token_wrong(inputs, new_streams):
        sound(inputs, new_streams)
        if is_wrong_at(len(by_token := new_streams.view(-1, 4 * 32))):
            by_token[-1] *= 1.01

    monkeypatch.setattr(cpu, "write", last_token_wrong)
    assert find_disagreement("cpu", FP32["write"]).endswith(result)


@pytest.mark.parametrize(
    ("launch", "form", "fields"),
    [
        ("step", "later", ["new_streams", "branch_input", "maps"]),
        ("step_backward", "later", ["d_streams", "d_output", "d_last_maps", "d_fn", "d_base", "d_scale"]),
        ("step_backward", "first", ["d_read_maps", "d_norm_weight"]),
        ("write_backward", "write", ["d_output", "d_maps"]),
        ("gather_backward", "own maps", ["d_streams", "d_maps"]),
    ],
)
def test_it_finds_a_fault_in_any_result_in_bf16(monkeypatch, launch, form, fields):
    settings = settings_for("single_pass" if "d_read_maps" in fields else "mhc")
    variant = variants_of(torch.bfloat16, 4, 256, settings, norm_dtype=torch.float32)[form]
    sound = getattr(launching.launcher("cpu"), launch)

    def with_fault(field, inputs, outputs):
        sound(inputs, outputs)
        getattr(outputs, field).mul_(1.1)

    for field in fields:
        monkeypatch.setattr(launching.launcher("cpu"), launch, partial(with_fault, field))
        assert "relative error" in str(find_disagreement("cpu", variant, elements=1)), field


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (lambda d_fn: d_fn.mul_(1.01), "1.0e-02 in the gradient of fn"),
        (lambda d_fn: d_fn[8:].mul_(1.01), "in the gradient of fn"),  # These are Sinkhorn's rows.
        (lambda d_fn: d_fn.fill_(torch.nan), "nan in the gradient of fn"),
        (lambda d_fn: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_it_names_the_fault(monkeypatch, fault, verdict):
    cpu = launching.launcher("cpu")
    sound = cpu.step_backward
    monkeypatch.setattr(cpu, "step_backward", lambda inputs, result: (sound(inputs, result), fault(result.d_fn)))
    assert verdict in find_disagreement("cpu", FP32["later"], elements=2**14)


def test_a_full_gpu_is_no_verdict_on_the_kernels(monkeypatch):
    monkeypatch.setattr(launching.launcher("cpu"), "write", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        find_disagreement("cpu", FP32["write"], elements=1)


def test_a_disk_that_fails_is_tried_again_and_is_then_an_error(monkeypatch):
    cpu, faults = launching.launcher("cpu"), [OSError("Stale file handle")] * 5
    sound = cpu.write

    def write(*args):
        if faults:
            raise faults.pop()
        sound(*args)

    monkeypatch.setattr("time.sleep", lambda seconds: None)
    monkeypatch.setattr(cpu, "write", write)
    with pytest.raises(OSError, match=r"Stale file handle.*TRITON_CACHE_DIR"):
        find_disagreement("cpu", FP32["write"], elements=1)
    assert find_disagreement("cpu", FP32["write"], elements=1) is None
    assert not faults


def test_it_leaves_no_trace_on_its_caller():
    verdicts = []

    def first_use_checks(x):
        if not verdicts:
            verdicts.append(find_disagreement("cpu", FP32["later"], elements=1))
        return x.square()

    x, random_state = torch.ones(2, requires_grad=True), torch.get_rng_state()
    with torch.autocast("cpu"):
        checkpoint(first_use_checks, x, use_reentrant=False).sum().backward()
    with torch.inference_mode():
        verdicts.append(find_disagreement("cpu", FP32["later"], elements=1))
    assert verdicts == [None, None]
    assert torch.equal(torch.get_rng_state(), random_state)
