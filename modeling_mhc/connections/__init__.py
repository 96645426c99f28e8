"""The connections around a sublayer. `protocol.py` says how a layer uses one.

`mhc_configuration/kinds.py` has the table of kinds. Importing a file here gives its kinds their builders.
"""

from typing import cast

from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.kinds import KINDS

from .constraints import ConstrainedConnection
from .mhc import HyperConnection
from .protocol import Connection
from .residual import ResidualConnection
from .unconstrained import UnconstrainedConnection

__all__ = ["ConstrainedConnection", "HyperConnection", "ResidualConnection", "UnconstrainedConnection"]


def build_connection(config: ModelConfig, sublayer_index: int) -> Connection:
    build = KINDS[config.hc_kind].build
    assert build is not None
    return cast(Connection, build(config, sublayer_index))
