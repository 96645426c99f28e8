"""Finds the connections in any model, ours or Transformers' own, and asks them for their maps."""

from typing import Any

from torch import Tensor, nn

from mhc_kernels.reference import Settings, Weights, compute_maps, widen

from ..hf_compat import norm_eps
from .base import unpack_maps
from .mhc import SinkhornConnection
from .protocol import Connection, StreamMaps

# By name, so that their modules need not be imported.
_STOCK_CONNECTIONS = ("DeepseekV4HyperConnection", "Glm5NextTextHyperConnection")


def is_stock_connection(module: nn.Module) -> bool:
    return type(module).__name__ in _STOCK_CONNECTIONS


def is_connection(module: nn.Module) -> bool:
    return isinstance(module, Connection) or is_stock_connection(module)


def uses_sinkhorn(connection: nn.Module) -> bool:
    return isinstance(connection, SinkhornConnection) or is_stock_connection(connection)


def stock_weights(connection: Any) -> Weights:
    settings = Settings(connection.hc_sinkhorn_iters, connection.hc_eps, norm_eps(connection.input_norm))
    return Weights(connection.fn, connection.base, connection.scale, settings)


def maps_for(connection: Any, streams: Tensor) -> StreamMaps:
    """The maps that it makes from these streams. No hook runs."""
    if is_stock_connection(connection):  # It does not return pre.
        return unpack_maps(compute_maps(widen(streams), *stock_weights(connection)), connection.hc_mult)
    maps: StreamMaps = connection.maps(connection.read((streams,))[1])
    return maps
