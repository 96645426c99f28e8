import gc
import os
import shutil
import sys
import tempfile
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

# One thread for each test process. Tests of threading ask for more themselves.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_DATASETS_CACHE"] = tempfile.mkdtemp(prefix="mhc-tests-")
os.environ["HF_MODULES_CACHE"] = os.environ["HF_DATASETS_CACHE"] + "/modules"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ.pop("MHC_BACKEND", None)
# For the processes that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
# Exact comparisons and counts of processes assume a CPU. `make test` runs the tests that suit a GPU a second time.
if not os.environ.get("MHC_TEST_ON_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.

import pytest
import torch
from hypothesis import settings
from transformers import CONFIG_MAPPING

from mhc_cli.main import main
from mhc_configuration.kinds import KINDS, OWN_KINDS, OwnKind
from mhc_kernels import launching
from support.reports import make_reports_quick

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Trainer collects garbage, which would go through all that was imported.


def pytest_unconfigure():
    shutil.rmtree(os.environ["HF_DATASETS_CACHE"])


@pytest.fixture(autouse=True)
def _same_random_numbers():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """Only a power cut could tell. The processes that tests start, and kill, still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def one_process_group():
    """Gives a context in which this process is a group of one, for DDP and FSDP2."""

    @contextmanager
    def joined():
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()

    return joined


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


@pytest.fixture
def quick_reports(monkeypatch):
    make_reports_quick(monkeypatch)


@pytest.fixture
def refusal(capsys):
    """Runs a command that must fail as a user's mistake does, and returns its message."""

    def last_line(*argv, has_traceback=False):
        try:
            status = main(list(map(str, argv)))
        except SystemExit as stop:
            status = stop.code
        assert status in (1, 2)
        report = capsys.readouterr().err
        assert ("Traceback (most recent" in report) == has_traceback, report
        return report.splitlines()[-1]

    return last_line


@pytest.fixture
def only_built_in_kinds():
    """Forgets the kinds that a test registers. So does a call of it."""

    def forget():
        OWN_KINDS.clear()
        for name in [name for name, kind in KINDS.items() if isinstance(kind, OwnKind)]:
            del KINDS[name]
        for model_type in [each for each in CONFIG_MAPPING._extra_content if "+" in each]:
            del CONFIG_MAPPING._extra_content[model_type]
        for name in [name for name in sys.modules if name.startswith("transformers_modules.")]:
            del sys.modules[name]  # Or a model's code would not run, and so not register its kind, a second time.

    yield forget
    forget()
