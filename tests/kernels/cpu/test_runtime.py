"""The `cpu` backend among threads and processes, and its compiled-code cache."""

import platform
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import mhc_kernels
from mhc_kernels import hyper_connect
from mhc_kernels.cpu import backward, forward, threads
from mhc_kernels.cpu.running import split_tokens
from support.kernel_cases import assert_identical, assert_matches_float64, evaluate, make_case
from support.processes import ROOT, run_python

pytestmark = pytest.mark.usefixtures("two_threads")
usleep = numba.types.ExternalFunction("usleep", numba.int32(numba.uint32))


@pytest.fixture
def case():
    return make_case((1001,), logit_std=3)  # These tokens fill three threads, and split unevenly among them.


@numba.njit(nogil=True)
def meet(start, stop, arrived, own):
    """Waits for all other parts, so each must have a thread of its own."""
    arrived[start] = 1
    for _ in range(60_000):
        if arrived.all():
            own[:] = start, stop
            return
        usleep(1000)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_obeys_set_num_threads(case, count):
    torch.set_num_threads(count)
    assert split_tokens(case.streams).parts == count
    assert_matches_float64("cpu", case)
    ranges = np.zeros((count, 2), np.int64)
    threads.run_parts(meet, count, count, {"own": ranges}, arrived=np.zeros(count, np.int64))
    assert ranges.tolist() == [[part, part + 1] for part in range(count)]


@numba.njit(nogil=True)
def note_range(start, stop, own):
    own[:] = start, stop, 10 // (stop - 4)


def test_two_threads_finish_five_uneven_parts():
    ranges = np.zeros((5, 3), np.int64)
    threads.run_parts(note_range, 13, 5, {"own": ranges})
    assert ranges[:, :2].tolist() == [[0, 2], [2, 5], [5, 7], [7, 10], [10, 13]]


def test_without_openmp(monkeypatch, case):
    expected = evaluate("cpu", case)
    monkeypatch.setattr(threads, "_start_team", None)
    assert_identical(evaluate("cpu", case), expected)


def test_a_workers_error_reaches_the_caller():
    with pytest.raises(RuntimeError, match="note_range failed on 1 of its 2 parts"):
        threads.run_parts(note_range, 4, 2, {"own": np.zeros((2, 3), np.int64)})


def test_calls_from_two_threads(case):
    cases = [case, make_case((1001,))] * 8
    with ThreadPoolExecutor(2, initializer=torch.set_num_threads, initargs=(2,)) as pool:
        results = list(pool.map(lambda each: evaluate("cpu", each), cases))
    for each, result in zip(cases, results, strict=True):
        assert_identical(result, evaluate("cpu", each))


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_data_loader_workers(case):
    def connect(_=None):
        return hyper_connect(case.streams, torch.neg, *case[1:4], backend="cpu")

    expected = connect()  # The parent's threads are running when it forks.
    loader = DataLoader(range(2), num_workers=2, collate_fn=connect, multiprocessing_context="fork", timeout=120)
    assert [torch.equal(output, expected) for output in loader] == [True, True]
    assert torch.equal(connect(), expected)


def test_a_new_token_count_compiles_nothing():
    def compiled():
        return [
            len(k.signatures) for k in (forward.step, forward.write, backward.write_backward, backward.step_backward)
        ]

    evaluate("cpu", make_case((2,)))
    before = compiled()
    for tokens in (1, 3, 37, 127, 1001):
        evaluate("cpu", make_case((tokens,)))
    assert compiled() == before


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache with XDG_CACHE_HOME")
@pytest.mark.slow
def test_a_read_only_install_caches_and_needs_no_compiler(tmp_path):
    package = shutil.copytree(
        Path(mhc_kernels.__file__).parent, tmp_path / "mhc_kernels", ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "cpu/__pycache__").touch()  # A file in the folder's place blocks even root, which permissions would not.
    code = """
import torch
from mhc_kernels import ops
from mhc_kernels.arguments import WriteInputs
from mhc_kernels.cpu import forward
ops.write.directly("cpu", WriteInputs(torch.ones(1, 2, 16), torch.ones(1, 16), torch.ones(1, 8)))
print(sum(forward.write.stats.cache_hits.values()))
"""

    def run(cache):
        return run_python(code, cwd=tmp_path, XDG_CACHE_HOME=cache, NUMBA_CACHE_DIR=None, PATH="")

    assert [run(tmp_path / "cache").stdout for _ in range(2)] == ["0\n", "1\n"]
    for path in (tmp_path / "cache").rglob("*.nb?"):
        path.write_bytes(b"")
    assert [run(tmp_path / "cache").stdout for _ in range(2)] == ["0\n", "1\n"]
    assert "NUMBA_CACHE_DIR" in run(package / "__init__.py").stderr


@pytest.mark.skipif(
    platform.machine() != "x86_64" or torch.backends.cpu.get_cpu_capability() != "AVX512",
    reason="the other tests already ran the narrow vectors",
)
@pytest.mark.slow
def test_eight_lane_vectors():
    code = """
from mhc_kernels.cpu.simd import LANES
from support.kernel_cases import *
assert_matches_float64("cpu", make_case(width=100, logit_std=10))
print(LANES)
"""
    result = run_python(code, cwd=ROOT / "tests", NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma,+f16c")
    assert result.stdout == "8\n"
