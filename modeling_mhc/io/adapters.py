"""Identifies an adapter's base by its weights. PEFT knows only its path, which may hold other weights by now."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mhc_configuration.checks import BALANCING_FIELDS

from .formats import ADAPTER_BASE
from .loading import fetch_weights, is_local
from .storage import fingerprint, write_json
from .weights import find_shards

BASE_FILE = "adapter_base.json"
_TRAINING_FIELDS = {
    *(*BALANCING_FIELDS, "output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    *("attention_dropout", "resid_pdrop", "embd_pdrop", "mtp_loss_weight", "use_cache"),
}


@dataclass(frozen=True)
class AdapterBase:
    name: str  # A folder, or a Hub id with its commit.
    weights: str  # The fingerprint of the weights files.

    @classmethod
    def of(cls, name: str) -> Self:
        return cls(name, fingerprint(find_shards(fetch_weights(name))))

    def save_beside(self, adapter: Path, as_if_in: Path | None = None) -> None:
        place = {"hub": self.name}
        if is_local(self.name):
            with suppress(ValueError):  # On Windows, no relative path leads to another drive.
                place = {"path": str(Path(self.name).resolve())}
                place = {"path": os.path.relpath(place["path"], (as_if_in or adapter).resolve())}
        write_json(adapter / BASE_FILE, ADAPTER_BASE.stamped({**place, "weights": self.weights}))


def fields_that_differ(trained: dict[str, Any], base: dict[str, Any]) -> list[str]:
    """Returns the config fields in which a run differs from its base, but for those that only training reads."""
    return [key for key, value in trained.items() if value != base.get(key) and key not in _TRAINING_FIELDS]


def is_base_of(adapter: Path, name: str) -> bool:
    """Returns whether the adapter was trained on this base. It is True if the adapter does not say."""
    if not (path := adapter / BASE_FILE).is_file():
        return True
    if is_local(name) and not (Path(name) / "config.json").is_file():
        return False
    return AdapterBase.of(name).weights == str(ADAPTER_BASE.read(path)["weights"])


def find_base(adapter: Path, named: str) -> str:
    """Returns the base's original path, or its new one if it has moved along with the adapter."""
    if not (adapter / BASE_FILE).is_file():
        return named
    stored = ADAPTER_BASE.read(adapter / BASE_FILE)
    named = str(stored.get("hub", named))
    if ("hub" in stored or is_local(named)) and is_base_of(adapter, named):
        return named
    moved = str((adapter.resolve() / stored["path"]).resolve()) if "path" in stored else named
    if moved != named and is_base_of(adapter, moved):
        return moved
    state = "has other weights now" if Path(named).exists() or "hub" in stored else "is gone"
    raise ValueError(f"The adapter {adapter} was trained on {named}, which {state}. Put those weights back there.")
