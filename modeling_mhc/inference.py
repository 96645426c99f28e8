"""Loads a model for the commands that run it, on the fused kernels if it has a residual design of its own."""

import logging
from typing import Any

from transformers import PreTrainedTokenizerBase

from .io.devices import Placement
from .io.sources import ModelSource
from .upgrade.fused.families import is_released
from .upgrade.fused.switching import use_fused_kernels


def load_for_inference(
    source: ModelSource, placement: Placement, dtype: str, needs_head: bool = True
) -> tuple[Any, PreTrainedTokenizerBase]:
    """Returns the model and its tokenizer, as `ModelSource.load` does."""
    model, tokenizer = source.load(placement, dtype, needs_head)
    fuse_if_released(model)
    return model, tokenizer


def fuse_if_released(model: Any) -> None:
    """Fuses a released design.

    If `use_fused_kernels` refuses it, as under a later Transformers, it runs its own code.
    """
    if not is_released(model.config.model_type):
        return
    try:
        use_fused_kernels(model)
    except ValueError as error:
        logging.getLogger("modeling_mhc").warning(f"This model runs Transformers' own slower code. {error}")
