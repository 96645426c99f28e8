"""Builds the connection that `hc_kind` names, and takes new names."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from mhc_configuration.checks import HC_KINDS
from mhc_configuration.remote_code import CONSTRAINT_SOURCES

from .connection import HyperConnection, ResidualConnection, StreamConnection
from .constraint_source import constraint_source
from .constraints import ConstrainedConnection, Constraint, Identity, Lite
from .unconstrained import UnconstrainedConnection

Connection = StreamConnection | ResidualConnection
_ConstraintClass = TypeVar("_ConstraintClass", bound=type[Constraint])


def _mhc(config: Any, sublayer_index: int) -> Connection:
    return HyperConnection(
        config.hidden_size,
        sublayer_index,
        num_streams=config.hc_mult,
        iters=config.hc_sinkhorn_iters,
        eps=config.hc_eps,
        norm_eps=config.rms_norm_eps,
        scale_init=config.hc_scale_init,
    )


BUILDERS: dict[str, Callable[[Any, int], Connection]] = {
    "mhc": _mhc,
    "residual": lambda config, sublayer_index: ResidualConnection(),
    "hc": UnconstrainedConnection,
    "lite": partial(ConstrainedConnection, constraint=Lite),
    "identity": partial(ConstrainedConnection, constraint=Identity),
}
REGISTERED: dict[str, type[Constraint]] = {}


def register_constraint(name: str) -> Callable[[_ConstraintClass], _ConstraintClass]:
    """A decorator for a subclass of `Constraint`, after which `hc_kind=name` uses it."""
    # It names folders too, and is an item of --kinds.
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"A constraint's name must be of a-z, 0-9 and _, and start with a letter; got {name!r}.")

    def register(constraint: _ConstraintClass) -> _ConstraintClass:
        if not (isinstance(constraint, type) and issubclass(constraint, Constraint)):
            raise TypeError(f"register_constraint takes a subclass of Constraint; got {constraint!r}.")
        # A notebook's cell may define the same class again.
        if name in BUILDERS and (name not in REGISTERED or REGISTERED[name].__name__ != constraint.__name__):
            raise ValueError(f"There is already an hc_kind {name!r}.")
        REGISTERED[name], BUILDERS[name] = constraint, partial(ConstrainedConnection, constraint=constraint)
        HC_KINDS[:], CONSTRAINT_SOURCES[name] = BUILDERS, constraint_source(name, constraint)
        return constraint

    return register
