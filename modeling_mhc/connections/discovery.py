"""Finds the connections in any model, ours or Transformers' own, and asks them for their maps."""

from typing import Any

from torch import nn

from mhc_kernels.reference import IDENTITY, compute_maps, widen

from .base import StreamConnection, unpack_maps
from .mhc import SinkhornConnection
from .protocol import Connection, State, StreamMaps
from .released import design_of, identity_weights, mhc_weights
from .residual import ResidualConnection


def is_connection(module: nn.Module) -> bool:
    return isinstance(module, Connection) or design_of(module) is not None


def has_maps(connection: nn.Module) -> bool:
    """Returns whether the connection has the paper's three maps."""
    return connection.has_maps if isinstance(connection, Connection) else design_of(connection) in ("mhc", "identity")


def mixes_streams(connection: nn.Module) -> bool:
    """Returns whether it has an H_res that can be other than the identity."""
    if isinstance(connection, StreamConnection):
        settings = getattr(connection, "settings", None)  # A user's constraint has none.
        return connection.modes[2] != "fixed" and (settings is None or settings.gate != IDENTITY)
    return (
        has_maps(connection) and design_of(connection) != "identity" and not isinstance(connection, ResidualConnection)
    )


def uses_sinkhorn(connection: nn.Module) -> bool:
    is_ours = isinstance(connection, SinkhornConnection) and connection.modes[2] != "fixed"
    return is_ours or design_of(connection) == "mhc"


def maps_for(connection: Any, state: State) -> StreamMaps:
    """Returns the maps that the connection makes from this state. No hook runs."""
    if design := design_of(connection):  # Transformers' own connections do not return pre, so recompute the maps.
        weights = (mhc_weights if design == "mhc" else identity_weights)(connection)
        return unpack_maps(compute_maps(widen(state[0]), *weights), connection.hc_mult)
    maps: StreamMaps = connection.maps(connection.read(state)[1])
    return maps
