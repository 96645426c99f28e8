"""What a child process does to itself before it runs a command."""

import pkgutil
import resource
import signal


def signal_at(number, target, call=1, times=1):
    """Sends itself a real signal as the function `target` is called for the `call`-th time."""
    owner_name, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original, calls = getattr(owner, name), 0

    def counted(*args, **kwargs):
        nonlocal calls
        if (calls := calls + 1) == call:
            for _ in range(times):
                signal.raise_signal(number)
        return original(*args, **kwargs)

    setattr(owner, name, counted)


def limit_file_size(size):
    """Longer writes then fail part of the way through, as they do on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
