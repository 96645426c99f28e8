"""The models that a study fine-tunes: one pretrained model, upgraded to each arm's connection."""

import dataclasses
import logging
from functools import cached_property
from pathlib import Path

from mhc_configuration.hc_fields import ConnectionFields
from modeling_mhc.io.loading import pinned
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.io.storage import fingerprint
from modeling_mhc.upgrade.on_disk import upgrade_checkpoint, upgraded_config

from ..config.architectures import trained_model_fields
from ..config.settings import Settings, lacks_option, model_overrides

_CONNECTION_FIELDS = {field.name for field in dataclasses.fields(ConnectionFields)}


class Pretrained:
    """The stock model `name`, and its upgrades. Those are kept in `folder`, since an adapter needs its base on disk."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self._folder = pinned(name), folder

    @cached_property
    def stamp(self) -> str:
        """A hash that changes when the model does."""
        return ModelSource(self.name, adapter=None).fingerprint()

    def fields_for(self, settings: Settings) -> Settings:
        """Returns the config's fields of a run's upgraded model, without upgrading anything."""
        return trained_model_fields(upgraded_config(self.name, _connection_of(settings)))

    def folder_for(self, settings: Settings) -> Path:
        """Returns the folder of a run's upgraded model. Arms with the same connection share one."""
        fields = _connection_of(settings)
        suffix = f"-{fingerprint([], sorted(fields.items()))[:6]}" if len(fields) > 1 else ""
        return (self._folder / f"{fields['hc_kind']}{suffix}").absolute()

    def upgrade_for(self, settings: Settings) -> None:
        """Upgrades the model, unless that has been done.

        The config is written last, so a folder with one is complete.
        """
        if not ((folder := self.folder_for(settings)) / "config.json").exists():
            logging.getLogger("mhc_training").info(f"Upgrading {self.name} into {folder}")
            upgrade_checkpoint(self.name, folder, **_connection_of(settings))


def _connection_of(settings: Settings) -> Settings:
    used = {key: value for key, value in settings.items() if not lacks_option(settings["hc_kind"], key)}
    return {key: value for key, value in model_overrides(used).items() if key in _CONNECTION_FIELDS}
