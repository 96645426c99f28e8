import torch

from modeling_mhc import Connection, register_connection

config = {"wandb_key": "made-up-key-0123456789"}


@register_connection("momentum")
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
