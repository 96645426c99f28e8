"""Makes a user's class an `hc_kind`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from transformers import CONFIG_MAPPING

from mhc_configuration.kinds import KINDS, OWN_KINDS, Kind, stored_model_type
from mhc_configuration.upgraded import CONFIGS

from ..constraints import ConstrainedConnection, Constraint
from ..protocol import Connection
from .carried_code import carried_code

_Class = TypeVar("_Class", bound=type)


def register_connection(name: str) -> Callable[[_Class], _Class]:
    """A decorator for a subclass of `Connection`, after which `hc_kind=name` uses it."""
    return _registering(name, "register_connection", Connection, lambda own_class: own_class)


def register_constraint(name: str) -> Callable[[_Class], _Class]:
    """A decorator for a subclass of `Constraint`, after which `hc_kind=name` uses it."""
    return _registering(
        name, "register_constraint", Constraint, lambda own: partial(ConstrainedConnection, constraint=own)
    )


def _registering(name: str, decorator: str, base: type, builder: Callable[[Any], Any]) -> Callable[[_Class], _Class]:
    # It names folders too, and is an item of --kinds.
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"A kind's name must be of a-z, 0-9 and _, and start with a letter; got {name!r}.")

    def register(own_class: _Class) -> _Class:
        if not (isinstance(own_class, type) and issubclass(own_class, base)):
            raise TypeError(f"{decorator} takes a subclass of {base.__name__}; got {own_class!r}.")
        if name in KINDS and KINDS[name].code is None:
            raise ValueError(f"There is already an hc_kind {name!r}.")
        code, is_whole = carried_code(own_class, f'{decorator}("{name}")')
        kind = Kind(build=builder(own_class), is_fused=False, code=code, stands_alone=is_whole)
        OWN_KINDS[stored_model_type("", name, code)] = kind
        # A notebook's cell may define the class again, but a model's code does not take the place of the user's.
        if name not in KINDS or not own_class.__module__.startswith("transformers_modules."):
            KINDS[name] = kind
        for model_type, config in CONFIGS.items():  # Models with this very code then need no trust_remote_code.
            if model_type in CONFIG_MAPPING and CONFIG_MAPPING[model_type] is config:
                CONFIG_MAPPING.register(stored_model_type(model_type, name, code), config, exist_ok=True)
        return own_class

    return register
