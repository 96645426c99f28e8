"""Tells a folder's training files from its test files, by the names that `datasets` knows.

Its own `get_data_patterns` goes by letter case, so it would train on TEST.txt. It also takes one folder, and no glob or
archive, and passes over the files that are named for no split.
"""

import re
from pathlib import PurePath

_KEYWORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_SHARD = re.compile(r"(?:.*/)?data/(\w+)-\d{5}-of-\d{5}[^/]*")


def split_of(path: PurePath) -> str | None:
    """Returns the split that a relative path names. A folder's name takes precedence over its files' names."""
    if shard := _SHARD.fullmatch(path.as_posix()):
        return shard[1]
    for part in path.parts:
        for split, keywords in _KEYWORDS.items():
            if re.search(rf"(^|[-._ 0-9])({keywords})([-._ 0-9]|$)", part, re.IGNORECASE):
                return split
    return None


def choose_split(data: str, splits: list[str | None], asked: str | None, usual: str) -> set[str | None]:
    """Chooses which of the files' splits to read."""
    found = set(splits)
    if asked == "all" or (asked is None and len(found) == 1):
        return found
    wanted = asked or usual
    if wanted not in found:
        wanted = split_of(PurePath(wanted)) or wanted  # "dev" is "validation".
    # If some files name no split, a name such as training-notes.txt may match only by accident.
    if wanted in found and (asked or None not in found):
        return {wanted}
    names = ", ".join(sorted(filter(None, found))) or "no split"
    others = ", and others" if None in found and len(found) > 1 else ""
    raise ValueError(
        f"{data} has files that are named for {names}{others}, so it is unclear what to read as {wanted}. "
        "Name the files, or pass --split with one of those names, or --split all."
    )
