import torch
from torch import nn

from modeling_mhc import Connection, register_connection


class Head(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.blend = nn.Parameter(torch.zeros(config.hidden_size))

    def forward(self, state):
        return state[0] + self.blend * state[1]


@register_connection("elaborate")
class Elaborate(Connection):
    """It starts as a plain residual connection, which hides most of what it computes."""

    head = Head

    def __init__(self, config, index):
        super().__init__(config, index)
        self.index, self.eps = index, config.hc_eps
        self.down = nn.Linear(config.hidden_size, config.hidden_size // 4)
        self.up = nn.Parameter(torch.zeros(config.hidden_size // 4, config.hidden_size))
        self.temperature = nn.Parameter(torch.ones(config.hidden_size))
        self.logit = nn.Parameter(torch.zeros(config.hidden_size))
        self.register_buffer("signs", torch.randn(config.hidden_size).sign())
        self.register_buffer("order", torch.randperm(config.hidden_size))
        self.register_buffer("decay", torch.tensor([0.9]), persistent=False)

    @staticmethod
    def start(embeddings, config):
        return embeddings, embeddings / 2

    def read(self, state):
        x, velocity = state
        normed = velocity * (velocity.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        update = self.down(normed).tanh() @ self.up
        keep = self.logit.clamp(-5, 5).sigmoid() * self.decay
        shuffled = self.signs * velocity[..., self.order] * self.logit
        return x + update + shuffled, (x, keep * velocity, self.temperature.sqrt())

    @staticmethod
    def write(carry, output):
        x, velocity, root = carry
        return x + output, velocity + root * output

    @staticmethod
    def hidden(state):
        return state[0]
