"""Checks the Triton backend on a GPU, sweeps its launch settings, and times it beside its peers.

    python benchmarks/gpu.py [check] [sublayer] [stack] [decode] [step] [sweep] [--tiny]

It runs from the checkout. All but `step` and the peers need only torch and Triton, and the last lines say what was
skipped. `--tiny` runs the same code in Triton's interpreter, and its times mean nothing.
"""

import argparse
import os
import sys
import traceback
from pathlib import Path


def main() -> int:
    names = ["check", "sublayer", "stack", "decode", "step", "sweep"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--tiny", action="store_true", help="small sizes on the CPU, in the interpreter")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(names):
        parser.error(f"unknown part {', '.join(unknown)}")

    root = Path(__file__).parents[1]
    sys.path += [str(root / folder) for folder in ("kernels", "configuration", ".")]
    os.environ["TRITON_INTERPRET"] = "1" if args.tiny else "0"  # Triton reads it on import.
    import torch
    import triton

    import gpu_parts

    if not (args.tiny or torch.cuda.is_available()):
        parser.error("torch sees no GPU. Use --tiny to try the script in the interpreter.")
    device = "the interpreter (times mean nothing)" if args.tiny else torch.cuda.get_device_name()
    print(f"{device}, torch {torch.__version__}, Triton {triton.__version__}")

    failed = []
    for name in args.parts or names:
        torch.manual_seed(0)
        try:
            getattr(gpu_parts, name)(gpu_parts.TINY if args.tiny else gpu_parts.FULL)
        except Exception:  # Time on a GPU is scarce, so the other parts still run.
            traceback.print_exc()
            failed.append(name)
    print("", *(f"Skipped {what}" for what in gpu_parts.SKIPPED), *(f"Failed: {name}" for name in failed), sep="\n")
    if not (failed or gpu_parts.SKIPPED):
        print("Every part ran and passed.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
