"""Turns running out of memory into one message that names the settings to lower."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# As torch's allocators, CUDA and cuBLAS put it. Only the first of them has an exception of its own.
_SIGNS = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED")
_ADVICE = {
    "generate": "Shorten --prompt, lower --max-new-tokens, or pass --dtype bfloat16 or --device cpu.",
    "eval": "Lower --batch-size or --max-length, or pass --dtype bfloat16. Finished tasks are kept.",
    "inspect": "Lower --max-tokens.",
}


@contextmanager
def explaining_out_of_memory(command: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _SIGNS.search(str(error)):
            raise
        from mhc_training.config.estimates import LESS_MEMORY

        advice = LESS_MEMORY if command in ("train", "compare") else _ADVICE.get(command, "")
        request = re.search(r"[Tt]ried to allocate ([\d.]+ \w+)", str(error))
        size = f" when {request[1]} more were needed" if request else ""
        raise MemoryError(f"Memory ran out{size}. {advice}".strip()) from error
