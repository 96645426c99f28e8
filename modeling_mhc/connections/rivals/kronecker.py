"""KromHC (arXiv 2601.21579): H_res is a Kronecker product of matrices [[p, 1 - p], [1 - p, p]].

Entry [i, j] of that product depends on i XOR j alone. It is the softmax of a sum of one logit from each factor, and
the kernels take those sums.
"""

import torch
from torch import Tensor

from mhc_configuration.kinds import builds
from mhc_kernels.reference import EXCHANGES, MapSource, Weights

from ..constraints import BuiltInConstraint


@builds("kronecker")
class KroneckerConnection(BuiltInConstraint):
    """After pre and post, `fn` and `base` have two rows for each factor: to keep, and to exchange."""

    gate = EXCHANGES

    @staticmethod
    def initial_logits(n: int) -> Tensor:
        return torch.tensor([0.0, -8.0], device="cpu").repeat(n.bit_length() - 1)

    def _source(self, fn: Tensor, base: Tensor, scale: Tensor) -> MapSource:
        if self.settings.gate == EXCHANGES:
            fn, base = self._summed(fn), self._summed(base)
        return Weights(fn, base, scale, self.settings)

    def _summed(self, rows: Tensor) -> Tensor:
        first, sums = 2 * self.num_streams, torch.zeros_like(rows[:1])
        for factor in range(first, len(rows), 2):
            sums = (sums[:, None] + rows[factor : factor + 2]).flatten(0, 1)
        return torch.cat([rows[:first], sums])
