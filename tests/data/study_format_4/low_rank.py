"""A connection with a setting of its own, and with its own rules for the optimizer.

mhc compare --plugin examples/low_rank.py --vary hc_options.rank=4,16 --output-dir runs/ranks
"""

import torch
from torch import nn

from modeling_mhc import Connection, register_connection


@register_connection("low_rank", options={"rank": 4})
class LowRank(Connection):
    """The residual path is x + up(down(x)), which starts as x."""

    def __init__(self, config, index):
        super().__init__(config, index)
        rank = config.hc_options["rank"]
        self.down = nn.Parameter(torch.randn(config.hidden_size, rank) / config.hidden_size**0.5)
        self.up = nn.Parameter(torch.zeros(rank, config.hidden_size))
        self.lr_scales = {"up": 0.5}
        self.no_weight_decay = ("down",)

    def read(self, state):
        (x,) = state
        return x, (x + x @ self.down @ self.up,)

    @staticmethod
    def write(carry, output):
        return (carry[0] + output,)
