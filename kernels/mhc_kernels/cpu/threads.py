"""Runs kernels on torch's own OpenMP threads.

A second pool would compete with torch's workers, which spin between operations. Numba's pools also abort after a
fork (OpenMP) or when two threads call at once (workqueue).
"""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch

_Worker = ctypes.CFUNCTYPE(None, ctypes.py_object)


@dataclass
class _Job:
    work: Callable[[int], None]
    waiting: list[int]
    errors: list[BaseException] = field(default_factory=list)

    def drain(self) -> None:
        """Takes parts until none is left, since OpenMP may start fewer threads than it is asked for."""
        try:
            while (part := self._take()) is not None:
                self.work(part)
        except BaseException as error:  # It cannot pass through C, so the caller raises it.
            self.errors.append(error)

    def _take(self) -> int | None:
        try:
            return self.waiting.pop()
        except IndexError:
            return None


def _find_openmp() -> Any:
    """The entry point of the OpenMP runtime that torch links, or None if it exports none."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start is not None:
        start.argtypes, start.restype = [_Worker, ctypes.py_object, ctypes.c_uint, ctypes.c_uint], None
    return start


_start_team = _find_openmp()
_drain = _Worker(_Job.drain)


def run_parts(work: Callable[[int], None], parts: int) -> None:
    """Calls `work(0)` to `work(parts - 1)` side by side. `work` must release the GIL."""
    if _start_team is None:
        with ThreadPoolExecutor(parts) as pool:
            list(pool.map(work, range(parts)))
        return
    job = _Job(work, list(reversed(range(parts))))
    # Always the whole team: libgomp ends the threads that a smaller one leaves out.
    _start_team(_drain, job, torch.get_num_threads(), 0)
    if job.errors:
        raise job.errors[0]
