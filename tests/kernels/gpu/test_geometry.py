"""How the Triton launches would fill an H100, counted in the interpreter."""

import pytest
import torch

from support.kernel_cases import evaluate, make_case, needs_triton

pytestmark = [needs_triton, pytest.mark.skipif(torch.cuda.is_available(), reason="It needs the interpreter")]


def test_no_program_reads_much_for_one_token():
    import launch_counts

    most_bytes, launches = launch_counts.decoding(width=7168)
    assert 96 << 10 < most_bytes <= 128 << 10
    assert launches == 3


def test_every_training_launch_has_a_program_for_each_multiprocessor():
    import launch_counts

    programs = launch_counts.training_programs(tokens=4096, width=1280)
    assert len(programs) == 8
    assert min(programs.values()) >= 132


def test_traffic():
    import launch_counts

    # The streams' own readings and writings are 4 + 5 + 9 + 6 + 9 + 13.
    assert 46 < sum(launch_counts.traffic(tokens=5, width=1280).values()) <= 49


def test_a_token_gets_the_same_bits_alone_and_in_a_batch():
    case = make_case((65,), width=20)  # The last comes first in its tile: NumPy's products vary by row.
    alone = case._replace(streams=case.streams[-1:], upstream=case.upstream[-1:])
    together, alone = (evaluate("triton", each, lambda hidden: hidden, iters=2) for each in (case, alone))
    for name in ("output", "d_streams"):
        assert torch.equal(together[name][-1:], alone[name])
