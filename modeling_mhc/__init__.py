"""Models with manifold-constrained hyper-connections. Importing this registers them with the Auto classes."""

from transformers import AutoConfig

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.upgraded import CONFIGS

from .checking import check_connection
from .connections.collapse import collapse_streams, expand_streams
from .connections.constraints import Constraint
from .connections.mhc import HyperConnection
from .connections.own.registry import register_connection, register_constraint
from .connections.protocol import Connection
from .integrations.liger import register_with_liger
from .integrations.peft import register_with_peft
from .model import (
    MHCDeepseekV3ForCausalLM,
    MHCDeepseekV3ForSequenceClassification,
    MHCDeepseekV3ForTokenClassification,
    MHCDeepseekV3Model,
)
from .upgrade import families
from .upgrade.fused.switching import use_fused_kernels
from .upgrade.in_memory import add_hyper_connections

__all__ = [
    "Connection",
    "Constraint",
    "HyperConnection",
    "MHCDeepseekV3Config",
    "MHCDeepseekV3ForCausalLM",
    "MHCDeepseekV3ForSequenceClassification",
    "MHCDeepseekV3ForTokenClassification",
    "MHCDeepseekV3Model",
    "add_hyper_connections",
    "check_connection",
    "collapse_streams",
    "expand_streams",
    "register_connection",
    "register_constraint",
    "use_fused_kernels",
]

# Only the installed package registers the configs: a checkpoint's bundled code must not claim a model type globally.
for _model_type, _config in CONFIGS.items():
    AutoConfig.register(_model_type, _config)
register_with_peft()
register_with_liger()


def __getattr__(name: str) -> object:
    """Returns the classes of upgraded models, such as MHCLlamaForCausalLM, which their checkpoints' code asks for."""
    classes = {config.__name__: config for config in CONFIGS.values()} | vars(families)
    if not (name.startswith("MHC") and name in classes):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return classes[name]
