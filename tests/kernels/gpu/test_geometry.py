"""How the Triton launches would fill an H100, counted in the interpreter."""

import pytest
import torch
from transformers import AutoModel

from support.kernel_cases import evaluate, make_case, needs_triton
from support.small_models import fresh_model, random_ids

pytestmark = [needs_triton, pytest.mark.skipif(torch.cuda.is_available(), reason="It needs the interpreter")]


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.slow
def test_no_program_reads_much_for_one_token(is_fused):
    import launch_counts

    assert 96 << 10 < launch_counts.decoding(7168, is_fused) <= 128 << 10


def test_every_training_launch_has_a_program_for_each_multiprocessor():
    import launch_counts
    import sublayers

    streams = sublayers.random_streams(4096, 1280, torch.bfloat16, torch.device("cpu"))
    alone = launch_counts.launches(sublayers.ours(streams, "triton"))
    assert len(alone) == 8
    assert min(programs for _, programs in alone) >= 132
    # The kernel with the fused write has eight warps, so each SM holds one program of it.
    assert min(programs for _, programs in launch_counts.launches(sublayers.ours_fused(streams, "triton", 2))) >= 130


@pytest.mark.parametrize("kind", ["mhc", "hc", "lite", "identity", "single_pass", "kronecker"])
def test_launches_for_a_sublayer_within_a_model(kind):
    import launch_counts

    def count(layers, trains):
        model = fresh_model(AutoModel, hc_kind=kind, num_hidden_layers=layers, first_k_dense_replace=3).bfloat16()
        model.set_hc_backend("triton")
        ids = random_ids()
        with torch.set_grad_enabled(trains):
            return len(launch_counts.launches(lambda: model(ids)[0].sum().backward() if trains else model(ids)))

    assert [(count(2, trains) - count(1, trains)) / 2 for trains in (False, True)] == [2, 6]


@pytest.mark.slow
def test_traffic():
    import launch_counts

    # The kernels must read and write (4 + 5 + 9 + 10 + 5 + 13) C per token unfused, and (9 + 5 + 5 + 15) C fused.
    assert 46 < sum(launch_counts.traffic(tokens=5, width=1280).values()) <= 49
    fused, delayed = (sum(launch_counts.traffic(5, 1280, True, is_delayed).values()) for is_delayed in (False, True))
    assert 34 < fused <= 38
    assert delayed < fused - 1.5


def test_a_token_gets_the_same_bits_alone_and_in_a_batch():
    # Token 65 is the first row of its tile, as it is when alone. NumPy's matmul rounds differently by row.
    case = make_case((65,), width=20)
    alone = case._replace(streams=case.streams[-1:], upstream=case.upstream[-1:])
    together, alone = (evaluate("triton", each, lambda hidden: hidden, iters=2) for each in (case, alone))
    for name in ("output", "d_streams"):
        assert torch.equal(together[name][-1:], alone[name])
