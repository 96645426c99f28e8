"""The pieces of the paper's recipe, for training loops of your own. Everything else here is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .balancing import ExpertBalancer as ExpertBalancer
    from .balancing import ExpertBalancingCallback as ExpertBalancingCallback
    from .lora import lora_config as lora_config
    from .optimization import parameter_groups as parameter_groups
    from .optimization import step_schedule as step_schedule
    from .parallel.sharding import shard_model as shard_model

_MODULE_BY_NAME = {
    "ExpertBalancer": "balancing",
    "ExpertBalancingCallback": "balancing",
    "lora_config": "lora",
    "parameter_groups": "optimization",
    "shard_model": "parallel.sharding",
    "step_schedule": "optimization",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that `mhc data` need not wait for torch."""
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULE_BY_NAME[name]}", __name__), name)
