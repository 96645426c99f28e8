"""DeepSeek-V4.1's mHC (arXiv 2609.19969): a sublayer reads with the H_pre that the one before it made.

So the kernels can read each stream as they write it. The state is the streams and the last sublayer's maps.
"""

from typing import Any

import torch
from torch import Tensor

from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.kinds import builds
from mhc_kernels import reference

from ..collapse import expand_streams
from ..mhc import SinkhornConnection, sinkhorn_options
from ..protocol import State


@builds("single_pass")
class SinglePassConnection(SinkhornConnection):
    def __init__(self, config: ModelConfig, index: int) -> None:
        # The next sublayer uses this connection's pre, so pre is initialised to read that sublayer's stream.
        super().__init__(config.hidden_size, index + 1, **sinkhorn_options(config))
        self.settings = self.settings._replace(is_delayed=True)

    @staticmethod
    def start(embeddings: Tensor, config: Any) -> State:
        n = config.hc_mult
        first_stream = torch.arange(n * (n + 2), device=embeddings.device) == 0
        maps = first_stream.to(torch.promote_types(embeddings.dtype, torch.float32))
        return expand_streams(embeddings, n), maps.expand(*embeddings.shape[:-1], -1)

    @staticmethod
    def hidden(state: State) -> Tensor:
        streams, maps = state
        return reference.read(streams, maps[..., : streams.shape[-2]]).to(streams.dtype)
