"""The table of connection kinds. A new one is a row here, and a file in `modeling_mhc/connections` that `builds` it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

MAX_STREAMS = 8
_Builder = TypeVar("_Builder", bound=Callable[..., object])


@dataclass
class Kind:
    max_streams: int = MAX_STREAMS
    why_fewer: str = ""
    build: Callable[..., object] | None = None  # From a config and a sublayer's index to a connection.
    registered_class: str | None = None  # The name of a user's constraint.
    source: str | None = ""  # Its code, for a checkpoint to carry. None if that cannot stand alone.


KINDS = {
    "mhc": Kind(),
    "residual": Kind(),
    "hc": Kind(),
    "lite": Kind(max_streams=6, why_fewer="it weighs all n! permutations for each token"),
    "identity": Kind(),
}


def builds(name: str) -> Callable[[_Builder], _Builder]:
    """A decorator. The builders lie above this package, so they come to the table."""

    def attach(builder: _Builder) -> _Builder:
        KINDS[name].build = builder
        return builder

    return attach
