"""Makes a user's class an `hc_kind`."""

import re
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from transformers import CONFIG_MAPPING

from mhc_configuration.hc_options import Option, check_declared_options
from mhc_configuration.kinds import KINDS, OWN_KINDS, REPLACEABLE, OwnKind, marked_model_type
from mhc_configuration.upgraded import CONFIGS

from ..constraints import ConstrainedConnection, Constraint
from ..protocol import Connection
from .probe import find_difference, run_probe
from .source import digest_if_from_a_model, source_to_include

_Class = TypeVar("_Class", bound=type)


def register_connection(
    name: str, *, include_source: bool = False, options: Mapping[str, Option] | None = None
) -> Callable[[_Class], _Class]:
    """Returns a decorator for a subclass of `Connection`, after which `hc_kind=name` uses that class.

    Args:
        name: The new kind's name, of lower-case letters, digits and `_`.
        include_source: Whether a saved model holds the class's whole file, so that `trust_remote_code=True` loads it.
            By default it holds none of your code, and loads once the class is registered.
        options: The kind's own settings, each with its default, as in `{"rank": 4}`. The class reads them from
            `config.hc_options`. A value is a number, a string or a bool, of the same type as its default. With a
            default of None it may be any of those.
    """
    return _registering(name, include_source, options, Connection, lambda own_class: own_class)


def register_constraint(
    name: str, *, include_source: bool = False, options: Mapping[str, Option] | None = None
) -> Callable[[_Class], _Class]:
    """Returns a decorator for a subclass of `Constraint`, after which `hc_kind=name` is mHC with that constraint.

    Args:
        name, include_source, options: As in `register_connection`.
    """

    def builder(own_class: type[Constraint]) -> Callable[..., Connection]:
        return partial(ConstrainedConnection, constraint=own_class)

    return _registering(name, include_source, options, Constraint, builder)


def _registering(
    name: str, include_source: bool, options: Mapping[str, Option] | None, base: type, builder: Callable[[Any], Any]
) -> Callable[[_Class], _Class]:
    # The name is also used in folder names and in --kinds.
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"A kind's name must be of a-z, 0-9 and _, and start with a letter; got {name!r}.")
    if not isinstance(include_source, bool):
        raise TypeError(f"include_source must be True or False; got {include_source!r}.")
    defaults = {} if options is None else check_declared_options(options)

    def register(own_class: _Class) -> _Class:
        if not (isinstance(own_class, type) and issubclass(own_class, base)):
            raise TypeError(f"register_{base.__name__.lower()} takes a subclass of {base.__name__}; got {own_class!r}.")
        if name in KINDS and name not in REPLACEABLE and not isinstance(KINDS[name], OwnKind):
            raise ValueError(f"There is already an hc_kind {name!r}. Choose another name.")
        digest = digest_if_from_a_model(own_class)
        kind = OwnKind(
            build=builder(own_class),
            is_fused=False,
            options=defaults,
            registration=digest or uuid.uuid4().hex,
            came_with_a_model=digest is not None,
            source=source_to_include(own_class) if include_source else None,
            run_probe=run_probe,
            find_difference=find_difference,
        )
        OWN_KINDS[name, kind.registration] = kind
        if kind.came_with_a_model:  # A checkpoint's class must not replace the user's, or another checkpoint's.
            KINDS.setdefault(name, kind)
        else:
            KINDS[name] = kind
            # A model that was saved with its source then loads without trust_remote_code.
            for model_type, config in CONFIGS.items():
                CONFIG_MAPPING.register(marked_model_type(model_type, name), config, exist_ok=True)
        return own_class

    return register
