"""Migrates the ways in which earlier releases stored a user's own kind.

They cut its class out of the user's file, and put that code at the end of the model's `modeling_MODEL_TYPE.py`.
Format 3 also put it in `mhc_connection`, and ended the model type with a hash of it. None of them stored a probe.
"""

import copy
from typing import Any

from .kinds import KINDS, OWN_KINDS, REPLACEABLE, OwnKind, UnregisteredKindError, source_digest

_CODE_MARK = "# ---- The model's own connection ----\n"


def migrate_connection(config: Any) -> None:
    """Updates the config's `mhc_connection` to today's form, which holds no code."""
    entry = getattr(config, "mhc_connection", None)
    if isinstance(entry, dict) and "code" in entry:
        config.mhc_connection = {"name": entry["name"], "source": source_digest(entry["code"])}
        if entry["name"] == config.hc_kind:
            _check_choice_of_class(config)
    elif not entry and config.mhc_format_version < 3 and isinstance(KINDS.get(config.hc_kind), OwnKind):
        config.mhc_connection = {"name": config.hc_kind}


def _check_choice_of_class(config: Any) -> None:
    """Checks a model that has no probe: it must not get another model's class, or one of two that disagree."""
    name, entry = config.hc_kind, config.mhc_connection
    extracted, registered = OWN_KINDS.get((name, entry["source"])), KINDS.get(name)
    if not isinstance(registered, OwnKind):
        return
    if registered.came_with_a_model and not extracted:
        raise UnregisteredKindError(
            f"The connection {name!r} that is registered came with another model. Import your own class, or pass "
            "trust_remote_code=True to run this model's code."
        )
    if extracted and not registered.came_with_a_model:
        with_registered = copy.copy(config)
        with_registered.mhc_connection = {"name": name, "registration": registered.registration}
        if difference := extracted.find_difference(config, registered.run_probe(with_registered)):
            raise ValueError(
                "The code that an earlier release put into this model is not the class that is registered as "
                f"{name!r}: {difference}. That release could miss a helper or a constant. To use your class, restart "
                "Python, and call from_pretrained on the model's own class with no trust_remote_code."
            )


def check_not_replaced(stored: dict[str, Any]) -> None:
    """Refuses a saved config of a built-in kind, if a user's class has taken that kind's name.

    Before format 4 those kinds were not built in, so an older config with such a name means the user's class.
    """
    name = stored.get("hc_kind")
    was_built_in = name in REPLACEABLE and "mhc_connection" not in stored
    if was_built_in and stored.get("mhc_format_version", 0) >= 4 and isinstance(KINDS[str(name)], OwnKind):
        raise ValueError(
            f"This model has the built-in {name}, but a class of yours has taken that name. "
            "Register your class under another name."
        )


def own_code_in(text: str) -> str:
    """Returns the part of a model's file whose digest is in its config. In today's format that is the whole file."""
    return text.rpartition(_CODE_MARK)[2]


def holds_extracted_code(entry_text: str) -> bool:
    """Returns whether a model's `modeling_MODEL_TYPE.py` itself registers the user's class."""
    return "register_connection(" in entry_text or "register_constraint(" in entry_text
