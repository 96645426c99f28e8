"""These tests run the real vLLM, on a CPU. `make test-vllm` gives them their environment."""

import os

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",  # An engine then starts in 3 s, and a test can look inside it.
    VLLM_LOGGING_LEVEL="WARNING",
)

import pytest
from llvmlite.binding import ffi
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

# At start-up, vLLM 0.32's CPU build calls `vars()` on every object in every module, and llvmlite mistakes `__dict__`
# for a symbol. This affects only an engine that starts in a process which has already run our kernels.
ffi.lib._fntab["__dict__"] = {}


@pytest.fixture(autouse=True)
def _no_process_group_left():
    """By an engine that failed to start or was not shut down. The next one would take it for its own."""
    yield
    destroy_model_parallel()
    destroy_distributed_environment()
