"""The JSON files that our commands store. One is brought to today's format as it is read, by `migrations.py`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..reading import retrying
from . import migrations

Content = dict[str, Any]


class Format(NamedTuple):
    version: int
    sections: tuple[str, ...]
    migrate: Callable[[Content, Path], Content] = lambda content, path: content

    def read(self, path: Path) -> Content:
        try:
            content: Content = json.loads(retrying(Path.read_bytes, path))
            is_newer = content["format_version"] > self.version
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged, or not from mhc: {error!r}") from None
        if is_newer:
            raise ValueError(
                f"{path} has format {content['format_version']}, but this release reads formats up to {self.version}. "
                "Upgrade mhc-transformers to open it."
            )
        try:
            content = self.migrate(content, path)
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else repr(error)
            raise ValueError(f"{path} is damaged: {cause}.") from None
        if missing := [section for section in self.sections if section not in content]:
            raise ValueError(f"{path} is damaged: it lacks {missing[0]!r}.")
        return content | {"format_version": self.version}

    def stamped(self, content: Content) -> Content:
        return {"format_version": self.version} | content


RUN = Format(4, ("settings", "preset", "model", "recipe", "training_arguments", "data", "sharded"), migrations.run)
STUDY = Format(4, ("settings", "kinds", "presets", "seeds", "arms", "recipes", "runs"), migrations.study)
SHARDS = Format(2, ("finished", "tokenizer_digest", "opening", "dtype", "survey", "tokens"), migrations.shards)
RESULTS = Format(3, ("results",), migrations.results)
STABILITY = Format(1, ("model_stamp",))
SUMMARY = Format(1, ("presets",))
FILE_LIST = Format(1, ("files",))
ADAPTER_BASE = Format(1, ("weights",))
