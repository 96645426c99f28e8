import torch

from modeling_mhc import Constraint, register_constraint


@register_constraint("row_stochastic")
class RowStochastic(Constraint):
    def initial_logits(self):
        return 6 * torch.eye(self.n)

    def __call__(self, logits):
        return logits.softmax(-1)
