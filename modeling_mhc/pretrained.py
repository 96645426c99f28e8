"""What all the models share: loading, initialisation, dtypes and the choice of backend.

Every private name of Transformers that the project relies on is in this file, and `tests/model/test_loading.py`
fails if one stops working.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import initialization
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3PreTrainedModel
from transformers.utils.output_capturing import OutputRecorder

from mhc_configuration import MHCDeepseekV3Config
from mhc_kernels.backends import check_backend
from mhc_kernels.recompute import best_block_size

from .collapse import LearnedCollapse
from .connection import ResidualConnection, StreamConnection
from .layer import MHCDeepseekV3DecoderLayer
from .precision import check_float16

_Stock: Any = DeepseekV3PreTrainedModel


class MHCDeepseekV3PreTrainedModel(DeepseekV3PreTrainedModel):
    config: MHCDeepseekV3Config
    _no_split_modules = [MHCDeepseekV3DecoderLayer.__name__]  # noqa: RUF012
    _keep_in_fp32_modules_strict = [*_Stock._keep_in_fp32_modules_strict, "attn_hc", "ffn_hc", "hc_head"]  # noqa: RUF012
    _can_record_outputs = _Stock._can_record_outputs | {
        "hc_maps": [OutputRecorder(StreamConnection, index=1), OutputRecorder(ResidualConnection, index=1)]
    }

    def __init__(self, config: MHCDeepseekV3Config) -> None:
        config.validate_fields()  # It may have been edited since it was made.
        check_float16(torch.get_default_dtype(), config.rms_norm_eps)
        # Past any stock model among the bases, which would build a stock decoder only for us to replace it.
        DeepseekV3PreTrainedModel.__init__(self, config)

    def set_hc_backend(self, backend: str) -> None:
        """Chooses "auto", "reference", "cpu" or "triton" for every connection. The choice is not saved."""
        check_backend(backend)
        for module in self.modules():
            if isinstance(module, StreamConnection):
                module.backend = backend

    def enable_stream_recompute(self, block_size: int | None = None) -> None:
        """Keeps the streams only once in `block_size` sublayers, and rebuilds the rest in the backward pass.

        Gradients do not change, and no attention or MLP runs twice. The default size is the paper's, which needs
        the least memory.
        """
        if block_size is None:
            block_size = best_block_size(2 * self.config.num_hidden_layers, self.config.hc_mult)
        if type(block_size) is not int or block_size < 1:
            raise ValueError(f"block_size must be a whole number of sublayers, at least 1; got {block_size!r}.")
        cast(Any, self.base_model).recompute_block_size = block_size

    def disable_stream_recompute(self) -> None:
        cast(Any, self.base_model).recompute_block_size = None

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Does nothing, as in the config, which saves the checkpoint's code."""

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, StreamConnection | LearnedCollapse):
            for parameter, value in module._initial_values():
                initialization.copy_(parameter, value)  # Leaves alone what a checkpoint has filled.

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        # Transformers looks for the answer in the source file of the class, and the experts are in the stock one.
        return bool(_Stock._can_set_experts_implementation())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # Before any weight is rounded.
        check_float16(fn(torch.empty(0, dtype=torch.float32, device="cpu")).dtype, self.config.rms_norm_eps)
        return super()._apply(fn, recurse)


# Checkpoints hold one tensor for each expert, which this mapping stacks. Without it the experts would stay random.
# Class names count too, because a stock checkpoint keeps its own model_type.
for _name in (
    MHCDeepseekV3Config.model_type,
    "MHCDeepseekV3Model",
    "MHCDeepseekV3ForCausalLM",
    "MHCDeepseekV3ForSequenceClassification",
):
    register_checkpoint_conversion_mapping(_name, get_checkpoint_conversion_mapping("deepseek_v3"), overwrite=True)
