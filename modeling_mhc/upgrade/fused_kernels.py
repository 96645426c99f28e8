"""`use_fused_kernels`: switches a model to the layers in `fused_layers.py`."""

from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

from torch import nn

from ..connections.protocol import backend_or_default
from ..hf_compat import change_class
from .layer_checks import SUBLAYERS, check_class, check_same_forward, made_up, stock_class

_Model = TypeVar("_Model", bound=nn.Module)


def use_fused_kernels(model: _Model, enabled: bool = True, *, backend: str | None = None) -> _Model:
    """Switches one `deepseek_v4` or `glm5_next` model to the fused read and write-back, in place, or back again.

    Its state dict does not change. `backend` is as in `HyperConnection`. A model that is refused is left unchanged.
    """
    from .fused_layers import CONNECTION_OF  # Only now, since it imports both architectures.

    backend = backend_or_default(backend)
    for layer_class, connection_class in CONNECTION_OF.items():
        if layers := _modules_like(layer_class, model):
            connections = _modules_like(connection_class, model)
            break
    else:
        raise ValueError(f"use_fused_kernels takes a deepseek_v4 or glm5_next model; got {type(model).__name__}.")
    _check_modules(layers, layer_class, connection_class)
    for block_type in {getattr(layer, "block_type", None) for layer in layers} if enabled else ():
        returns = {None: 2, "linear_attention": 0}.get(block_type, 3)
        parts = partial(_probe_parts, connection_class, block_type)
        check_same_forward(layer_class, (1, 3, 2, 4), parts, returns)

    for modules, ours in ((layers, layer_class), (connections, connection_class)):
        for module in modules:
            change_class(module, ours if enabled else stock_class(ours))
    for connection in connections:
        connection.backend = backend
        if not enabled:
            del connection.backend
    return model


def _modules_like(ours: type, model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, stock_class(ours))]


def _check_modules(layers: list[Any], layer_class: type, connection_class: type) -> None:
    for layer in layers:
        check_class(layer, [stock_class(layer_class), layer_class], SUBLAYERS | {"attn_hc", "ffn_hc"})
        for outer in (layer.attn_hc, layer.ffn_hc):
            # PEFT wraps a connection that it saves, along with its copies.
            for connection in _modules_like(connection_class, outer) or [outer]:
                check_class(connection, [stock_class(connection_class), connection_class], {"input_norm"})


def _probe_parts(connection_class: type, block_type: str | None, is_ours: bool) -> dict[str, Any]:
    """Its constants are large enough to show where each one enters."""
    config = SimpleNamespace(hidden_size=4, hc_mult=2, hc_sinkhorn_iters=2, hc_eps=0.05, rms_norm_eps=0.1)
    connection = (connection_class if is_ours else stock_class(connection_class))(config).float()
    connection.load_state_dict({name: made_up(*value.shape) for name, value in connection.state_dict().items()})
    connection.backend = "reference"
    return {"attn_hc": connection, "ffn_hc": connection, "block_type": block_type}
