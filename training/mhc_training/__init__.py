"""The pieces of the paper's recipe, for training loops of your own. The rest of this package is `mhc train`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .balancing import ExpertBalancer, ExpertBalancingCallback
    from .optimization import parameter_groups, step_schedule
    from .sharding import shard_model
    from .tuning import lora_config

__all__ = [
    "ExpertBalancer",
    "ExpertBalancingCallback",
    "lora_config",
    "parameter_groups",
    "shard_model",
    "step_schedule",
]

_HOMES = {
    "ExpertBalancer": "balancing",
    "ExpertBalancingCallback": "balancing",
    "lora_config": "tuning",
    "parameter_groups": "optimization",
    "shard_model": "sharding",
    "step_schedule": "optimization",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `mhc data` need not wait for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
