"""A control with one stream, after nanochat: before each sublayer, x becomes a x + b x0, where x0 is the embedding.

Streams also give the embedding a short path to every layer. This kind shows how much of their lead that explains.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mhc_configuration.kinds import builds

from ..protocol import Connection, State


@builds("embedding_skip")
class EmbeddingSkipConnection(Connection):
    """Its state and its carry are the hidden state and the embedding. It starts as a plain residual connection."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__(config, index)
        self.hidden_scale = nn.Parameter(torch.ones(1))
        self.embedding_scale = nn.Parameter(torch.zeros(1))
        # Adam moves a scalar by about the learning rate in each step, and b must grow from 0 to 1 or more.
        self.lr_scales = {"embedding_scale": 100.0}

    @staticmethod
    def start(embeddings: Tensor, config: Any) -> State:
        return embeddings, embeddings

    def read(self, state: State) -> tuple[Tensor, State]:
        hidden, embeddings = state
        x = torch.addcmul(self.hidden_scale * hidden, self.embedding_scale, embeddings)
        return x, (x, embeddings)

    @staticmethod
    def write(carry: State, output: Tensor) -> State:
        x, embeddings = carry
        return x + output, embeddings

    def weights_of(self, state: State) -> dict[str, Tensor]:
        scales = torch.cat([self.hidden_scale, self.embedding_scale])
        return {"Weights of the hidden state (0) and the embedding (1)": scales.expand(*state[0].shape[:2], -1)}
