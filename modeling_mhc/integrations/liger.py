"""Our entries in Liger's table. It patches norms, MLPs and the loss, and never a layer, so its patches suit us."""

import importlib
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from accelerate.utils import patch_environment

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.upgraded import like_stock


def register_with_liger() -> None:
    """Lets Trainer's `use_liger_kernel` patch our models, if Liger is installed and its Triton kernels can run."""
    # With this setting, asking whether there is a GPU does not initialise CUDA, which would break a later fork.
    with patch_environment(PYTORCH_NVML_BASED_CUDA_CHECK="1"):
        if not (torch.accelerator.is_available() or os.environ.get("TRITON_INTERPRET") == "1"):
            return  # Importing Liger takes about a second.
        try:
            table = importlib.import_module("liger_kernel.transformers.monkey_patch").MODEL_TYPE_TO_APPLY_LIGER_FN
        except ImportError:  # Liger is optional. Trainer reports it as missing if the user asks for it.
            return
    like_stock(table)
    if MHCDeepseekV3Config.model_type in table:
        table[MHCDeepseekV3Config.model_type] = _keeping_mtp_loss(table[MHCDeepseekV3Config.model_type])


def _keeping_mtp_loss(apply_liger: Callable[..., None]) -> Callable[..., None]:
    """Keeps Liger's fused loss off a model with MTP, since it replaces the forward pass that adds the MTP loss."""

    @wraps(apply_liger)  # Liger reads this function's signature.
    def apply(model: Any = None, **options: Any) -> None:
        if getattr(model, "mtp", None):
            options["fused_linear_cross_entropy"] = False
        apply_liger(model=model, **options)

    return apply
