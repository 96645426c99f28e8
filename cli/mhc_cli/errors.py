"""Reports a command's failure. Our own refusals are one line, and any other error comes with its traceback."""

import os
import socket
import sys
import traceback

_OUR_PACKAGES = ("mhc_", "modeling_mhc")
_REFUSALS = (ValueError, OSError, MemoryError, FloatingPointError)
_EXTRAS = {  # Maps a missing module to the extra that installs it.
    **dict.fromkeys(["fastapi", "pydantic", "uvicorn"], "serve"),
    **dict.fromkeys(["matplotlib", "scipy"], "reports"),
    **dict.fromkeys(["sentencepiece", "google"], "xing"),
    "gguf": "export",
    "lz4": "lz4",
    "submitit": "slurm",
    "vllm": "vllm",
}


def report_error(command: str, error: Exception, with_traceback: bool) -> None:
    """Prints the error. Among several processes, each line begins with the rank and the machine."""
    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    extra = _EXTRAS.get(str(error.name).partition(".")[0]) if isinstance(error, ModuleNotFoundError) else None
    # These errors name their file or package. In a distributed run an OSError may be a network fault, so it keeps its
    # traceback.
    is_plain = isinstance(error, ImportError) or (isinstance(error, OSError) and not is_launched)
    explains_itself = is_plain or _is_our_refusal(error)

    cause = str(error) if explains_itself else f"{type(error).__name__}: {error}".removesuffix(": ")
    advice = f'. In your clone of mhc-transformers: pip install ".[{extra}]"' if extra else ""
    report = f"mhc {command}: error: {cause}{advice}\n"
    if with_traceback or not explains_itself:
        report = "".join(traceback.format_exception(error)) + report
    if is_launched:
        place = f"[rank {os.environ.get('RANK', '?')} on {socket.gethostname()}] "
        report = "".join(place + line for line in report.splitlines(keepends=True))
    sys.stderr.write(report)  # A single write keeps the lines of two processes from mixing.


def _is_our_refusal(error: Exception) -> bool:
    """Returns whether a `raise` in one of our packages made the error. Libraries raise the same types."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    statement = traceback.extract_tb(error.__traceback__, limit=-1)[0].line or ""
    is_ours = frame.f_globals.get("__name__", "").startswith(_OUR_PACKAGES) and statement.startswith("raise ")
    return is_ours and isinstance(error, _REFUSALS)
