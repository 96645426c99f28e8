"""The table of connection kinds. A new one is a row here, and a file in `modeling_mhc/connections` that `builds` it.

A config of a user's own kind has the field `mhc_connection`. Beside the kind's `name`, that holds:

- In memory, the `registration` of the class, since a name can be registered again while the config is in use.
- In a file, the `probe`, which is what the class computed, and the digest of its `source` if that was saved too.
"""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

MAX_STREAMS = 8
_Builder = TypeVar("_Builder", bound=Callable[..., object])


@dataclass
class Kind:
    build: Any = None  # (config, sublayer index) -> connection
    streams: tuple[int, ...] = tuple(range(1, MAX_STREAMS + 1))
    why_fewer: str = ""
    is_fused: bool = True  # If False, the kind has no fused kernels and runs in plain PyTorch.
    has_three_maps: bool = True
    has_streams: bool = True  # Whether its state is `hc_mult` streams.
    options: dict[str, Any] = field(default_factory=dict)  # The names and defaults of `config.hc_options`.


@dataclass(kw_only=True)
class OwnKind(Kind):
    """One registration of a user's class.

    It carries the functions that run the class, which this package cannot import.
    """

    registration: str  # A unique id. For a class that came with a model, it is the digest of that code.
    came_with_a_model: bool
    source: str | None  # The text of the class's file, if the user asked for it to be saved.
    run_probe: Callable[[Any], dict[str, Any]]  # config -> the probe to store
    find_difference: Callable[[Any, dict[str, Any]], str | None]  # (config, stored probe) -> the difference, if any


KINDS = {
    "mhc": Kind(),
    "residual": Kind(has_streams=False),
    "hc": Kind(),
    "lite": Kind(streams=(1, 2, 3, 4, 5, 6), why_fewer="it weighs all n! permutations for each token"),
    "identity": Kind(),
    "single_pass": Kind(),
    "kronecker": Kind(streams=(1, 2, 4, 8), why_fewer="its H_res is a product of 2 x 2 matrices"),
    "gated": Kind(has_three_maps=False),
    "depth_attention": Kind(has_three_maps=False, has_streams=False),
    "embedding_skip": Kind(is_fused=False, has_three_maps=False, has_streams=False),
}
# Users may still register these names, since their saved models may predate the built-in kind of the same name.
REPLACEABLE = ("embedding_skip",)
OWN_KINDS: dict[tuple[str, str], OwnKind] = {}  # By name and registration.


class UnregisteredKindError(ValueError):
    """A config's kind is not built in, and no class has been registered for it."""


def builds(name: str) -> Callable[[_Builder], _Builder]:
    """Returns a decorator that sets a kind's builder. This package cannot import the builders itself."""

    def attach(builder: _Builder) -> _Builder:
        KINDS[name].build = builder
        return builder

    return attach


def kind_of(config: Any) -> Kind:
    name, entry = config.hc_kind, _entry_of(config)
    if own := OWN_KINDS.get((name, entry.get("registration") or entry.get("source", ""))):
        return own
    if name in KINDS and (isinstance(KINDS[name], OwnKind) or not entry):
        return KINDS[name]
    if not entry:
        raise UnregisteredKindError(f"hc_kind must be one of {', '.join(KINDS)}, or registered; got {name!r}.")
    message = (
        f"This model has a custom connection, {name!r}, whose class is not registered. With mhc-transformers "
        "installed, import the file that registers it, or pass that file to a command as --plugin."
    )
    if "source" in entry:
        message += (
            " Code that was saved with the model runs only on request: from_pretrained needs trust_remote_code=True."
        )
    raise UnregisteredKindError(message)


def _entry_of(config: Any) -> dict[str, Any]:
    """Returns the config's `mhc_connection`. It is empty if there is none, or if `hc_kind` has been changed since."""
    entry = getattr(config, "mhc_connection", None) or {}
    if not isinstance(entry, dict):
        raise ValueError(f"The config's mhc_connection is damaged: it must be a dict; got {entry!r}.")
    return entry if entry.get("name") == config.hc_kind else {}


def bind_kind(config: Any) -> None:
    """Ties a config to the user's class. If the config comes from a file, the class must compute what it did then."""
    kind, entry = kind_of(config), _entry_of(config)
    if not isinstance(kind, OwnKind):
        vars(config).pop("mhc_connection", None)
        return
    if "probe" in entry and (difference := kind.find_difference(config, entry["probe"])):
        raise ValueError(
            f"The class that is registered as {config.hc_kind!r} is not the one that this model was saved with: "
            f"{difference}. Restore the earlier class, and give the new one another name."
        )
    if entry and "probe" not in entry and "registration" not in entry:
        _warn_of_no_probe(config.hc_kind, kind.registration)
    config.mhc_connection = {"name": config.hc_kind, "registration": kind.registration}


@cache  # Warn once for each class, since a command reads a config several times.
def _warn_of_no_probe(name: str, registration: str) -> None:
    logging.getLogger("mhc_configuration").warning(
        f"This model holds no record of what its connection {name!r} computed, so the class cannot be checked. "
        "Keep your own copy of that class: saving the model again removes any code that it holds, unless the class "
        "is registered with include_source=True."
    )


def entries_to_store(config: Any) -> dict[str, Any]:
    """Returns the fields that replace the config's own in a file. For a user's kind, this runs the class."""
    if not isinstance(kind := kind_of(config), OwnKind):
        return {}
    entry: dict[str, Any] = {"name": config.hc_kind}
    if kind.source is not None:
        entry["source"] = source_digest(kind.source)
    try:
        entry["probe"] = kind.run_probe(config)
    except Exception as error:  # The checkpoint must still be saved if the class only runs on a GPU.
        logging.getLogger("mhc_configuration").warning(
            f"The connection {config.hc_kind!r} cannot be run on a CPU in float32 ({type(error).__name__}: {error}). "
            "The model is saved with no record of what it computes, so a change to the class will not be noticed."
        )
    return {"mhc_connection": entry}


def source_of(config: Any) -> str | None:
    """Returns the text of the user's file, if it is to be saved with the model."""
    return kind.source if isinstance(kind := kind_of(config), OwnKind) else None


def source_digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def marked_model_type(model_type: str, name: str) -> str:
    """Returns the model type of a model that is saved with its source. Transformers runs no code for a known type."""
    return f"{model_type}+{name}"
