"""`use_fused_kernels`."""

from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar

from torch import nn

from mhc_kernels.backends import check_backend

from .connection import default_backend
from .pretrained import change_class
from .probing import SUBLAYERS, check_class, check_same_forward, made_up

_Model = TypeVar("_Model", bound=nn.Module)


def use_fused_kernels(model: _Model, enabled: bool = True, *, backend: str | None = None) -> _Model:
    """Switches one `deepseek_v4` or `glm5_next` model to the fused read and write-back, in place, or back again.

    Its state dict does not change. `backend` is as in `HyperConnection`. A model that is refused is left unchanged.
    """
    from .fused_layers import CONNECTION_OF  # Only now, since it imports both architectures.

    backend = default_backend() if backend is None else check_backend(backend)
    ours = [*CONNECTION_OF, *CONNECTION_OF.values()]
    found: list[tuple[Any, Any]] = [(module, cls) for module in model.modules() for cls in ours if isinstance(module, _stock_class(cls))]
    if not (layers := [(module, cls) for module, cls in found if cls in CONNECTION_OF]):
        raise ValueError(f"use_fused_kernels takes a deepseek_v4 or glm5_next model; got {type(model).__name__}.")
    for module, cls in found:
        children = SUBLAYERS | {"attn_hc", "ffn_hc"} if cls in CONNECTION_OF else {"input_norm"}
        check_class(module, [_stock_class(cls), cls], children)
    if enabled:
        for layer, cls in layers:
            for connection in (layer.attn_hc, layer.ffn_hc):
                # PEFT wraps one that it saves, and passes the call on.
                check_class(
                    getattr(connection, "original_module", connection),
                    [_stock_class(CONNECTION_OF[cls]), CONNECTION_OF[cls]],
                )
        for cls, block_type in {(cls, getattr(layer, "block_type", None)) for layer, cls in layers}:
            returns = {None: 2, "linear_attention": 0}.get(block_type, 3)
            parts = partial(_probe_parts, CONNECTION_OF[cls], block_type)
            check_same_forward(_stock_class(cls), cls, (1, 3, 2, 4), parts, returns)

    for module, cls in found:
        change_class(module, cls if enabled else _stock_class(cls))
        vars(module).pop("backend", None)
        if enabled and cls not in CONNECTION_OF:
            vars(module)["backend"] = backend
    return model


def _stock_class(ours: type) -> type:
    return ours.__bases__[-1]


def _probe_parts(connection_class: type, block_type: str | None, is_ours: bool) -> dict[str, Any]:
    """Its constants are large enough to show where each one enters."""
    config = SimpleNamespace(hidden_size=4, hc_mult=2, hc_sinkhorn_iters=2, hc_eps=0.05, rms_norm_eps=0.1)
    connection = (connection_class if is_ours else _stock_class(connection_class))(config).float()
    connection.load_state_dict({name: made_up(*value.shape) for name, value in connection.state_dict().items()})
    connection.backend = "reference"
    return {"attn_hc": connection, "ffn_hc": connection, "block_type": block_type}
