"""Makes a user's class an `hc_kind`."""

import re
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from transformers import CONFIG_MAPPING

from mhc_configuration.kinds import KINDS, OWN_KINDS, OwnKind, marked_model_type
from mhc_configuration.upgraded import CONFIGS

from ..constraints import ConstrainedConnection, Constraint
from ..protocol import Connection
from .probe import find_difference, run_probe
from .source import digest_if_from_a_model, source_to_include

_Class = TypeVar("_Class", bound=type)


def register_connection(name: str, *, include_source: bool = False) -> Callable[[_Class], _Class]:
    """A decorator for a subclass of `Connection`, after which `hc_kind=name` uses it.

    A saved model holds none of your code, and loads once the class is registered. With `include_source`, it holds the
    class's whole file, and `trust_remote_code=True` loads it too.
    """
    return _registering(name, include_source, Connection, lambda own_class: own_class)


def register_constraint(name: str, *, include_source: bool = False) -> Callable[[_Class], _Class]:
    """A decorator for a subclass of `Constraint`. In all else it is like `register_connection`."""
    return _registering(
        name, include_source, Constraint, lambda own_class: partial(ConstrainedConnection, constraint=own_class)
    )


def _registering(
    name: str, include_source: bool, base: type, builder: Callable[[Any], Any]
) -> Callable[[_Class], _Class]:
    # It names folders too, and is an item of --kinds.
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"A kind's name must be of a-z, 0-9 and _, and start with a letter; got {name!r}.")
    if not isinstance(include_source, bool):
        raise TypeError(f"include_source must be True or False; got {include_source!r}.")

    def register(own_class: _Class) -> _Class:
        if not (isinstance(own_class, type) and issubclass(own_class, base)):
            raise TypeError(f"register_{base.__name__.lower()} takes a subclass of {base.__name__}; got {own_class!r}.")
        if name in KINDS and not isinstance(KINDS[name], OwnKind):
            raise ValueError(f"There is already an hc_kind {name!r}.")
        digest = digest_if_from_a_model(own_class)
        kind = OwnKind(
            build=builder(own_class),
            is_fused=False,
            registration=digest or uuid.uuid4().hex,
            came_with_a_model=digest is not None,
            source=source_to_include(own_class) if include_source else None,
            run_probe=run_probe,
            find_difference=find_difference,
        )
        OWN_KINDS[name, kind.registration] = kind
        if kind.came_with_a_model:  # A model's code does not take the place of the user's, nor of another model's.
            KINDS.setdefault(name, kind)
        else:
            KINDS[name] = kind
            for model_type, config in CONFIGS.items():  # A model with its source then needs no trust_remote_code.
                CONFIG_MAPPING.register(marked_model_type(model_type, name), config, exist_ok=True)
        return own_class

    return register
