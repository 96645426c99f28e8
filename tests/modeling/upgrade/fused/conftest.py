import threading
from collections import Counter

import pytest

from mhc_kernels import launching


@pytest.fixture
def launches(monkeypatch):
    """Counts the launches of the fused backends, by backend and name. The self-check's are on a thread of its own."""
    counts, launcher = Counter(), launching.launcher

    class Counting:
        def __init__(self, backend):
            self.backend = backend

        def __getattr__(self, name):
            if threading.current_thread() is threading.main_thread():
                counts[self.backend, name] += 1
            return getattr(launcher(self.backend), name)

    monkeypatch.setattr(launching, "launcher", Counting)
    return counts
