"""The package registers its operators, and changes nothing else in the process."""

from support.processes import run_python

CODE = """
import logging, os, sys, threading, warnings
import torch, torch._dynamo  # Any user of torch.compiler loads it, and it sets TORCHINDUCTOR_CACHE_DIR.

def state():
    return {
        "environment": dict(os.environ),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads(), threading.active_count()),
        "dynamo": repr(torch._dynamo.config.get_config_copy()),
        "import hooks": list(sys.meta_path),
        "logging": (list(logging.root.handlers), logging.root.level),
        "warnings": list(warnings.filters),
        "random numbers": torch.get_rng_state().tolist(),
    }

before = state()
from mhc_kernels import hyper_connect
streams, weights = torch.ones(1001, 4, 64, requires_grad=True), (torch.ones(24, 256), torch.ones(24), torch.ones(3))
hyper_connect(streams, torch.tanh, *weights, backend="cpu").sum().backward()
print([name for name, value in state().items() if value != before[name]])
"""


def test_importing_and_running_the_kernels_changes_nothing_global():
    assert run_python(CODE).stdout == "[]\n"
