"""The `cpu` backend among threads and processes, and its compiled-code cache."""

import platform
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import mhc_kernels
from mhc_kernels import hyper_connect
from mhc_kernels.cpu import backward, forward, threads
from support.kernel_cases import assert_identical, assert_matches_float64, evaluate, make_case
from support.processes import ROOT, run_python

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.fixture
def case():
    return make_case((1001,), logit_std=3)  # Enough for three threads, and it splits unevenly.


@pytest.mark.parametrize("count", [1, 2, 3])
def test_obeys_set_num_threads(monkeypatch, case, count):
    kernel, all_arrived, workers = forward.write, threading.Barrier(count, timeout=60), set()

    def watched(*args, **kwargs):
        workers.add(threading.get_ident())
        all_arrived.wait()
        kernel(*args, **kwargs)

    assert_matches_float64("cpu", case)  # With an old Numba, the first call checks the kernels on a thread of its own.
    monkeypatch.setattr(forward, "write", watched)
    torch.set_num_threads(count)
    assert_matches_float64("cpu", case)
    assert len(workers) == count


def test_without_openmp(monkeypatch, case):
    expected = evaluate("cpu", case)
    monkeypatch.setattr(threads, "_start_team", None)
    assert_identical(evaluate("cpu", case), expected)


def test_a_workers_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        threads.run_parts(lambda part: 1 / (part - 1), 2)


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
    (package / "cpu/__pycache__").touch()  # Unlike permissions, a file in the folder's place stops root too.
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
