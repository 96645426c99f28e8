"""The paper's Amax gains: a matrix's largest |row sum| going forward, and its largest |column sum| going backward."""

from collections.abc import Sequence

import torch
from torch import Tensor

GAINS = ("single_gain_forward", "single_gain_backward", "composite_gain_forward", "composite_gain_backward")


def amax_gains(res: Sequence[Tensor]) -> Tensor:
    """Turns each sublayer's H_res `[..., n, n]` into each token's gains `[..., 4, sublayers]`, in the order of GAINS.

    At sublayer l the composite map is H_l ... H_1 forward, and H_L ... H_l backward. It is all in float64 on the CPU,
    where a runaway gain still fits.
    """
    matrices = [matrix.detach().cpu().double() for matrix in res]
    # A product's row sums are the product applied to a vector of ones, and its column sums likewise from the left.
    rows = columns = torch.ones_like(matrices[0][..., 0])
    forward, backward = [], []
    for early, late in zip(matrices, reversed(matrices), strict=True):
        forward.append(rows := (early * rows.unsqueeze(-2)).sum(-1))
        backward.append(columns := (late * columns.unsqueeze(-1)).sum(-2))
    sums = [each.sum(-1) for each in matrices], [each.sum(-2) for each in matrices], forward, backward[::-1]
    return torch.stack([torch.stack([vector.abs().amax(-1) for vector in line], dim=-1) for line in sums], dim=-2)
