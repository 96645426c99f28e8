"""Held-out loss of `mhc train --bf16` with bf16 and with float32 streams: python benchmarks/stream_dtype.py [SEEDS]"""

import json
import statistics
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mhc_cli.main import main
from timing import print_table

aten = torch.ops.aten


class WidenedProducts(TorchDispatchMode):
    """Multiplies bf16 matrices in float32 and rounds the result, as tensor cores do. Most CPUs are far faster so."""

    def __torch_dispatch__(self, op: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if op in (aten.mm.default, aten.bmm.default, aten._grouped_mm.default) and args[0].dtype == torch.bfloat16:
            return op(args[0].float(), args[1].float(), *args[2:], **kwargs or {}).bfloat16()
        return op(*args, **kwargs or {})


def held_out_loss(dtype: str, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder, nullcontext() if torch.cuda.is_available() else WidenedProducts():
        flags = f"--bf16 --hc-stream-dtype {dtype} --seed {seed}".split()
        if main(["train", *flags, "--eval-steps", "1000", "--output-dir", folder]):
            sys.exit(1)
        return json.loads(Path(folder, "run.json").read_text())["outcome"]["eval_loss"]


if __name__ == "__main__":
    seeds, rows = range(int(sys.argv[1]) if len(sys.argv) > 1 else 3), []
    for dtype in ("float32", "bfloat16"):
        losses = [held_out_loss(dtype, seed) for seed in seeds]
        spread = f"{statistics.mean(losses):.3f} ± {statistics.stdev(losses):.3f}"
        rows.append((dtype, ", ".join(f"{loss:.3f}" for loss in losses), spread))
    print_table("Held-out loss of `tiny` under --bf16", ("Streams", "By seed", "Mean ± s.d."), rows)
