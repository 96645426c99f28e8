"""Leads `trust_remote_code=True` to mhc-transformers if that is installed, and else to its copy here."""

try:
    from modeling_mhc import MHCDeepseekV3Config, MHCDeepseekV3Model, MHCDeepseekV3ForCausalLM, MHCDeepseekV3ForSequenceClassification, MHCDeepseekV3ForTokenClassification, Constraint, register_constraint
except ImportError:
    from .mhc_model import MHCDeepseekV3Config, MHCDeepseekV3Model, MHCDeepseekV3ForCausalLM, MHCDeepseekV3ForSequenceClassification, MHCDeepseekV3ForTokenClassification, Constraint, register_constraint

import torch as torch


@register_constraint("row_stochastic")
class RowStochastic(Constraint):
    def initial_logits(self):
        return 6 * torch.eye(self.n)

    def __call__(self, logits):
        return logits.softmax(-1)
