"""The connections around a sublayer. Each is called as `connection(streams, branch)` and returns new streams.

`mhc_configuration/kinds.py` has the table of kinds. Importing a file here gives its kinds their builders.
"""

from typing import cast

from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.kinds import KINDS

from .base import StreamConnection
from .constraints import ConstrainedConnection
from .mhc import HyperConnection
from .residual import ResidualConnection
from .unconstrained import UnconstrainedConnection

__all__ = ["ConstrainedConnection", "HyperConnection", "ResidualConnection", "UnconstrainedConnection"]


def build_connection(config: ModelConfig, sublayer_index: int) -> StreamConnection | ResidualConnection:
    build = KINDS[config.hc_kind].build
    assert build is not None
    return cast(StreamConnection | ResidualConnection, build(config, sublayer_index))
