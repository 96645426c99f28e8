"""A constraint of your own: mhc --plugin examples/orthogonal.py train --hc-kind orthogonal --output-dir O"""

import torch

from modeling_mhc import Constraint, register_constraint


@register_constraint("orthogonal")
class Orthogonal(Constraint):
    """H_res is a rotation, so it keeps the streams' norm."""

    def initial_logits(self):
        return torch.zeros(self.n, self.n)

    def __call__(self, logits):
        return torch.linalg.matrix_exp(logits - logits.mT)
