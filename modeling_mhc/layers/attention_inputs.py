"""The mask and the positions that a layer's attention takes, as Transformers' decoders make them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.masking_utils import create_causal_mask

from ..hf_compat import CACHE


def attention_inputs(
    config: Any,
    rotary_emb: Callable[[Tensor, Tensor], Any],
    embeddings: Tensor,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    cache: Cache | None = None,
    create_mask: Callable[..., Any] = create_causal_mask,
) -> dict[str, Any]:
    """Returns the keywords for a layer. It reads no values from `embeddings`, only their shape, dtype and device."""
    # Build the mask first: given position ids, `create_mask` would sync with the GPU to look for packed sequences.
    mask = create_mask(
        config=config,
        inputs_embeds=embeddings,
        attention_mask=attention_mask,
        position_ids=position_ids,
        **{CACHE: cache},
    )
    if position_ids is None:
        first_position = 0 if cache is None else cache.get_seq_length()
        position_ids = first_position + torch.arange(embeddings.shape[1], device=embeddings.device)[None]
    return {
        "attention_mask": mask,
        "position_ids": position_ids,
        "position_embeddings": rotary_emb(embeddings, position_ids),
        CACHE: cache,
    }
