"""Tells whether inputs are the ones that an earlier result came from."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path


def fingerprint(files: Iterable[Path], *values: object) -> str:
    """By content, so that a copy is the same and a retrained model is not."""
    digest = hashlib.sha256(json.dumps(values).encode())
    for path in sorted(files):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
