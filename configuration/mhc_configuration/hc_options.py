"""`config.hc_options`: the settings that a registered kind has declared for itself."""

import math
from collections.abc import Mapping
from typing import Any

from .kinds import kind_of

Option = bool | int | float | str | None


def check_declared_options(options: object) -> dict[str, Option]:
    """Returns a copy of the `options` of a registration. Each must fit in `config.json` and on a command line."""
    if not isinstance(options, Mapping):
        raise TypeError(f"options must be a dict from each name to its default; got {options!r}.")
    for name, default in options.items():
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
            raise ValueError(f"An option's name must be an ASCII identifier, such as 'rank'; got {name!r}.")
        _checked_value(name, default, default=None)
    return dict(options)


def resolve_options(config: Any) -> None:
    """Checks the config's options by name and type, and adds the defaults, so that a saved model keeps them all."""
    defaults, given = kind_of(config).options, config.hc_options
    for name in given:
        if name not in defaults:
            known = f"Its options are {', '.join(defaults)}" if defaults else "It has none"
            raise ValueError(f"hc_options has {name!r}, which is not an option of {config.hc_kind}. {known}.")
    config.hc_options = {name: _checked_value(name, given.get(name, each), each) for name, each in defaults.items()}


def options_after(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Option]:
    """Returns the options of a config whose fields are overridden. The same kind keeps those that are not named."""
    is_same_kind = overrides.get("hc_kind", stored.get("hc_kind")) == stored.get("hc_kind")
    parts = [stored.get("hc_options") if is_same_kind else None, overrides.get("hc_options")]
    for part in parts:
        if not isinstance(part, dict | None):
            raise ValueError(f"hc_options must be a dict from each name to its value; got {part!r}.")
    return {name: value for part in parts for name, value in (part or {}).items()}


def _checked_value(name: str, value: Any, default: Option) -> Option:
    """A value has the type of its default, unless that is None. A whole number also serves as a float."""
    if type(default) is float and type(value) is int:
        value = float(value)
    if default is not None and type(value) is not type(default):
        raise ValueError(f"hc_options.{name} must be of type {type(default).__name__}; got {value!r}.")
    if not isinstance(value, Option) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f"hc_options.{name} must be a finite number, a string, True, False or None; got {value!r}.")
    return value
