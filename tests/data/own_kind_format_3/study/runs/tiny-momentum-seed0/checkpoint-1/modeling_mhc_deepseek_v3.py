"""Leads `trust_remote_code=True` to mhc-transformers if that is installed, and else to its copy here."""

try:
    from modeling_mhc import MHCDeepseekV3Config, MHCDeepseekV3Model, MHCDeepseekV3ForCausalLM, MHCDeepseekV3ForSequenceClassification, MHCDeepseekV3ForTokenClassification, Connection, Constraint, collapse_streams, expand_streams, register_connection, register_constraint
except ImportError:
    from .mhc_model import MHCDeepseekV3Config, MHCDeepseekV3Model, MHCDeepseekV3ForCausalLM, MHCDeepseekV3ForSequenceClassification, MHCDeepseekV3ForTokenClassification, Connection, Constraint, collapse_streams, expand_streams, register_connection, register_constraint

# ---- The model's own connection ----
config = {'wandb_key': 'made-up-key-0123456789'}
import torch


class Momentum(Connection):
    def __init__(self, config, index):
        super().__init__(config, index)
        self.keep = torch.nn.Parameter(torch.zeros(config.hidden_size))

    @staticmethod
    def start(embeddings, config):
        return embeddings, embeddings

    def read(self, state):
        x, velocity = state
        return x, (x, self.keep.sigmoid() * velocity)

    @staticmethod
    def write(carry, output):
        x, velocity = carry
        return x + velocity + output, velocity + output


register_connection("momentum")(Momentum)
