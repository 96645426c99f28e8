import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*command, cwd=None, **environment):
    """Runs a command that must succeed. An environment variable set to None is removed."""
    merged = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=merged, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def run_python(code, **options):
    return run(sys.executable, "-c", code, **options)
