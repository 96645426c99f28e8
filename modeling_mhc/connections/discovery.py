"""Finds the connections in any model, ours or Transformers' own, and asks them for their maps."""

from typing import Any

from torch import nn

from mhc_kernels.reference import Settings, Weights, compute_maps, widen

from ..hf_compat import norm_eps
from .base import unpack_maps
from .mhc import SinkhornConnection
from .protocol import Connection, State, StreamMaps

# By name, so that their modules need not be imported.
_STOCK_CONNECTIONS = ("DeepseekV4HyperConnection", "Glm5NextTextHyperConnection")


def is_stock_connection(module: nn.Module) -> bool:
    return type(module).__name__ in _STOCK_CONNECTIONS


def is_connection(module: nn.Module) -> bool:
    return isinstance(module, Connection) or is_stock_connection(module)


def uses_sinkhorn(connection: nn.Module) -> bool:
    is_ours = isinstance(connection, SinkhornConnection) and connection.modes[2] != "fixed"
    return is_ours or is_stock_connection(connection)


def stock_weights(connection: Any) -> Weights:
    settings = Settings(connection.hc_sinkhorn_iters, connection.hc_eps, norm_eps(connection.input_norm))
    return Weights(connection.fn, connection.base, connection.scale, settings)


def maps_for(connection: Any, state: State) -> StreamMaps:
    """The maps that it makes from this state. No hook runs."""
    if is_stock_connection(connection):  # It does not return pre.
        return unpack_maps(compute_maps(widen(state[0]), *stock_weights(connection)), connection.hc_mult)
    maps: StreamMaps = connection.maps(connection.read(state)[1])
    return maps
