"""The launches that the other kinds share, with maps computed in PyTorch."""

import pytest
import torch

from mhc_kernels.connect import connect
from support.kernel_cases import (
    BACKENDS,
    FUSED,
    TOLERANCE,
    device_for,
    evaluate,
    make_case,
    relative_error,
    with_free_maps,
)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("tokens", "n", "width", "dtype"),
    [((37,), 4, 100, torch.float32), ((2, 3), 2, 16, torch.float32), ((37,), 4, 64, torch.bfloat16)],
)
def test_matches_float64(backend, tokens, n, width, dtype):
    case = make_case(tokens, n, width, dtype)
    actual = evaluate(backend, case, connect=with_free_maps)
    expected = evaluate("reference", case.to(torch.float64), connect=with_free_maps)
    # d_scale is torch's own sum of the maps' gradient, which d_base and d_fn check.
    for name in ("output", "d_streams", "d_fn", "d_base"):
        assert relative_error(actual[name], expected[name]) < TOLERANCE[dtype], name


@pytest.mark.parametrize("backend", BACKENDS)
def test_values_worked_out_by_hand(backend):
    streams = torch.tensor([[[1.0], [10.0]]], device=device_for(backend))
    maps = torch.tensor([[2.0, -1, 1, 3, 1, 2, 0, 4]], device=streams.device)  # pre, post, comb
    with torch.no_grad():
        new, _ = connect(streams, torch.abs, lambda *_: maps, backend)
    assert new.flatten().tolist() == [1 + 0 + 8, 2 + 40 + 24]


@pytest.mark.parametrize("backend", FUSED)
def test_no_tokens(backend):
    results = evaluate(backend, make_case((0,)), connect=with_free_maps)
    assert results["output"].shape == (0, 4, 64)
    assert not results["d_fn"].any()


def test_maps_of_another_shape_never_reach_a_kernel():
    with pytest.raises(ValueError, match=r"maps must be \[3, 24\]"):
        connect(torch.zeros(3, 4, 8), torch.tanh, lambda *_: torch.zeros(3, 16), "cpu")
