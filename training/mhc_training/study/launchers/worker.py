"""The process that `--jobs` starts for a run. It reads its job from its input, and stops once that is closed."""

import os
import pickle
import signal
import sys
import threading


def _stop_when_input_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)  # A run that is training saves first.


if __name__ == "__main__":
    job = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_stop_when_input_closes, daemon=True).start()
    sys.exit(job())
