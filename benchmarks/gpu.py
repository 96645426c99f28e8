"""Checks the Triton kernels on a GPU, and times them beside their peers.

    python benchmarks/gpu.py [PART ...] [--minutes 9.5] [--tiny]

It runs from the checkout. All but `step`, `families` and the peers need only torch and Triton, and the last lines say
what was skipped. Compiling takes most of the time, so the checks, and a small trial of each timed part, first run side
by side. `--tiny` runs the same code in Triton's interpreter, and its times mean nothing.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

# The most informative parts come first, in case time runs out.
TIMED = ["sublayer", "attention", "gated", "decode", "stack", "families", "step"]
CACHE = Path.home() / ".cache/mhc-transformers/gpu-benchmark"


class OutOfTime(BaseException):
    """Ends the run. An `Exception` would be caught as the failure of one part or one peer."""


def _out_of_time(*_: object) -> None:
    raise OutOfTime


def _build_for(name: str, plan: Any) -> None:
    import gpu_parts

    # Failures are ignored here, since they recur when the part is timed.
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):
        getattr(gpu_parts, name)(plan.for_building())


def _row_of(check: Callable[[], tuple[str, str, str]]) -> tuple[str, str, str]:
    try:
        return check()
    except Exception as error:  # Time on a GPU is scarce, so the other checks still run.
        traceback.print_exc()
        return repr(check), "", repr(error)


def _check_and_build(parts: list[str], plan: Any) -> None:
    import gpu_checks
    from timing import print_table

    checks = gpu_checks.all_checks(plan) if "check" in parts else []
    to_build = [name for name in parts if name in TIMED and plan.device.type == "cuda"]
    if not (checks or to_build):
        return
    with multiprocessing.get_context("spawn").Pool(plan.workers) as pool:
        building = pool.map_async(partial(_build_for, plan=plan), to_build, chunksize=1)
        rows = pool.map(_row_of, checks, chunksize=1)
        if rows:
            print_table("Against float64", ("Input", "Worst relative error", "Verdict"), rows)
        building.wait()
    # Discard the autotuner's choices, which were timed while the other workers shared the GPU.
    for choice in CACHE.rglob("*.autotune.json"):
        choice.unlink()
    if any(verdict != "ok" for *_, verdict in rows):
        raise AssertionError("The Triton backend failed a check.")


def _arguments() -> argparse.Namespace:
    names = ["check", *TIMED, "sweep"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(names)} (default: all but sweep)")
    parser.add_argument("--minutes", type=float, default=9.5, help="stop after this long, and name what is left")
    parser.add_argument("--tiny", action="store_true", help="small sizes on the CPU, in the interpreter")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(names):
        parser.error(f"unknown part {', '.join(unknown)}")
    args.parts = args.parts or names[:-1]
    return args


def main() -> int:
    args, root = _arguments(), Path(__file__).parents[1]
    sys.path += [str(root / folder) for folder in ("kernels", "configuration", ".")]
    os.environ["TRITON_INTERPRET"] = "1" if args.tiny else "0"  # Triton reads it on import.
    os.environ["TRITON_CACHE_DIR"] = str(CACHE)
    import torch
    import triton

    import gpu_parts
    import gpu_plans
    import gpu_settings

    if not (args.tiny or torch.cuda.is_available()):
        sys.exit("torch sees no GPU. Use --tiny to try the script in the interpreter.")
    device = "the interpreter (times mean nothing)" if args.tiny else torch.cuda.get_device_name()
    print(f"{device}, torch {torch.__version__}, Triton {triton.__version__}")

    left: dict[str, Callable[[Any], None]] = {"check": partial(_check_and_build, args.parts)}
    left |= {
        name: getattr(gpu_settings if name == "sweep" else gpu_parts, name) for name in args.parts if name != "check"
    }
    failed = []
    signal.signal(signal.SIGALRM, _out_of_time)
    signal.setitimer(signal.ITIMER_REAL, 60 * args.minutes)
    try:
        for name, part in list(left.items()):
            torch.manual_seed(0)
            try:
                part(gpu_plans.TINY if args.tiny else gpu_plans.FULL)
            except Exception:  # Time on a GPU is scarce, so the other parts still run.
                traceback.print_exc()
                failed.append(name)
            del left[name]
    except OutOfTime:
        failed.append(f"time ran out before the end of {', '.join(left)}. Rerun those parts, which reuses the builds")
    signal.setitimer(signal.ITIMER_REAL, 0)

    print("", *(f"Skipped {what}" for what in gpu_parts.SKIPPED), *(f"Failed: {name}" for name in failed), sep="\n")
    if not (failed or gpu_parts.SKIPPED):
        print("Every part ran and passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
