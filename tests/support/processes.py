import os
import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parents[2]
FSDP2 = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_STATE_DICT_TYPE": "SHARDED_STATE_DICT"}


def run(*command, cwd=None, **environment):
    """Runs a command that must succeed. An environment variable set to None is removed."""
    merged = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=merged, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def run_python(code, **options):
    return run(sys.executable, "-c", code, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*arguments, **options):
    launcher = "-m", "torch.distributed.run", "--nproc_per_node", 2, "--master_addr", "127.0.0.1"
    return run(sys.executable, *launcher, "--master_port", free_port(), *arguments, **options)


def ranks(count, **environment):
    """The environments that torchrun would give."""
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
    }
    return [shared | environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


two_ranks = partial(ranks, 2)


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), flags=re.DOTALL)


def without(*packages):
    """Code after which ours, and these, cannot be imported."""
    ours = [path.parent.name for path in ROOT.glob("[!.]*/**/py.typed")]
    return f"import sys; sys.modules.update(dict.fromkeys({[*ours, *packages]}))\n"
