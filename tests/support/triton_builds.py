"""Compiles the Triton path for a GPU that is not there, and prints what came out as JSON.

    python triton_builds.py TARGET [--tuned] N,C,DTYPE,TOKENS[,xing or a kind]...

`--tuned` compiles every setting that the autotuner may choose, and not only the default.
The interpreter accepts code that the compiler rejects, and the two cannot share a process.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from mhc_kernels.cross_entropy import fused_cross_entropy
from mhc_kernels.gpu import starter, stream_starter
from mhc_kernels.loss_arguments import CrossEntropyInputs
from mhc_kernels.reference import Settings
from support.step_cases import GATES, launches_for


def record_builds(target):
    """From now on a launch compiles its kernel as the JIT would, appends it to the result, and runs nothing."""
    builds, backend = [], make_backend(target)

    def build(function, *args, grid, warmup, **kwargs):
        bound = create_function_from_signature(function.signature, function.params, backend)(*args, **kwargs)
        options, *specialisation = function._pack_args(backend, kwargs, *bound)
        builds.append(triton.compile(ASTSource(function, *specialisation), target=target, options=vars(options)))

    triton.JITFunction.run = build
    return builds


def try_all(form, grid, arguments, candidates):
    for options in candidates[1:]:
        form.kernel[grid](**arguments, **options)
    return candidates[0]


def launch_all(n, width, dtype, tokens, settings):
    for launch, inputs in launches_for(torch.empty(tokens, n, width, dtype=dtype, device="meta"), settings):
        launch.directly("triton", inputs)
    logits = torch.empty(tokens, 129_280, dtype=dtype, device="meta")
    fused_cross_entropy.directly("triton", CrossEntropyInputs(logits, logits.new_empty(tokens, dtype=torch.int64)))


def describe(kernel, target):
    ir = kernel.asm["ttir"]
    facts = {
        "name": kernel.name,
        "hash": kernel.hash,
        "shared": kernel.metadata.shared,
        "atomics": "tt.atomic" in ir,
        # The offset types of the tiles of 16-bit tensors, which are the stream-sized ones.
        "offsets": re.findall(r"tt\.addptr .*: tensor<[\dx]+!tt\.ptr<b?f16>>, tensor<\d+x1x(i\d+)>", ir)
        or re.findall(r"tt\.addptr %streams.*: !tt\.ptr<b?f16>, (i\d+)", ir),  # A tile of one token.
        "writes_back_too": kernel.name == "stream_gradient_kernel" and "%mixing_partials" in ir,
    }
    if target.backend == "cuda":
        with tempfile.TemporaryDirectory() as folder:
            cubin = Path(folder, "kernel.cubin")
            cubin.write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        facts["registers"], facts["spilled"] = (int(re.search(rf"{key}:(\d+)", usage)[1]) for key in ("REG", "STACK"))
        facts["tensor_cores"] = bool(re.search(r"mma\S*\.bf16", kernel.asm["ptx"]))
        facts["access_bits"] = sixteen_bit_accesses(kernel.asm["ttgir"])
    return facts


def sixteen_bit_accesses(ir):
    """For each load or store of a 16-bit tensor, how many bits of a row one thread takes."""
    runs = dict(re.findall(r"(#\w+) = #ttg\.blocked<\{sizePerThread = \[(?:\d+, )?(\d+)\]", ir))
    for name, registers in re.findall(r"(#\w+) = #ttg\.linear<\{register = (\[.*?\]\])", ir):
        runs[name] = next(2**k for k in range(12) if [0, 2**k] not in json.loads(registers))
    access = r"(?:tt\.load|tt\.store|async_copy_global_to_local) .*?: tensor<[\dx]+!tt\.ptr<b?f16>, (#\w+)>"
    return [16 * int(runs[layout]) for layout in re.findall(access, ir)]


if __name__ == "__main__":
    name, *shapes = sys.argv[1:]
    target = GPUTarget("cuda", int(name[2:]), 32) if name.startswith("sm") else GPUTarget("hip", name, 64)
    builds, report, starter.fastest = record_builds(target), {}, try_all
    starter.gpu_of = stream_starter.gpu_of = lambda device: starter.Gpu(multiprocessors=132, capability=target.arch)
    is_tuned = shapes[0] == "--tuned"
    for shape in shapes[is_tuned:]:
        n, width, dtype, tokens, form, *_ = *shape.split(","), "mhc"
        arithmetic = (True, False, -30.0, 30.0) if form == "xing" else ()
        settings = Settings(20, 1e-6, 1e-6, *arithmetic, gate=GATES.get(form, 0), is_delayed=form == "single_pass")
        with starter.autotuning() if is_tuned else nullcontext():
            launch_all(int(n), int(width), getattr(torch, dtype), int(tokens), settings)
        report[shape] = [describe(kernel, target) for kernel in builds]
        builds.clear()
    print(json.dumps(report, indent=1))
