import pytest
import torch

from support.small_models import assert_same, fresh_model


@pytest.mark.parametrize("n", [2, 4, 7])
def test_the_learned_head_starts_as_the_mean(n):
    streams = torch.randn(2, 3, n, 32)
    assert_same(fresh_model(hc_collapse="learned", hc_mult=n).model.hc_head(streams), streams.mean(-2))
