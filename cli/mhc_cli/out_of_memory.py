"""Turns running out of memory into one message that names the settings to lower."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# This matches the messages of torch's allocators, CUDA, cuBLAS, NumPy and C++. Python's MemoryError has no message.
_SIGNS = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED|Unable to allocate|bad_alloc|^MemoryError$")
_ADVICE = {
    "generate": "Shorten --prompt, lower --max-new-tokens, or pass --dtype bfloat16 or --device cpu.",
    "eval": "Lower --batch-size or --max-length, or pass --dtype bfloat16. Finished tasks are kept.",
    "inspect": "Lower --max-tokens.",
}


@contextmanager
def explaining_out_of_memory(command: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not _SIGNS.search(str(error) or type(error).__name__):
            raise
        from mhc_training.config.cost.estimates import LESS_MEMORY

        advice = LESS_MEMORY if command in ("train", "compare") else _ADVICE.get(command, "")
        request = re.search(r"[Tt]ried to allocate ([\d.]+ \w+)", str(error))
        size = f": tried to allocate {request[1]}" if request else ""
        cause = "CUDA out of memory" if "CUDA" in str(error) else "Out of memory"
        raise MemoryError(f"{cause}{size}. {advice}".strip()) from error
