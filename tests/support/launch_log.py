"""Tunes and calls the kernels on a GPU that is not there, and prints what reached its driver as JSON."""

import json
import threading

import torch

import absent_gpu
from mhc_kernels import backends, comparison, self_check
from mhc_kernels.arguments import WriteInputs
from mhc_kernels.gpu import forward, launch, starter, stream_starter, tuning
from support.kernel_cases import evaluate, make_case, with_free_maps
from support.step_cases import make_inputs, results

DEFAULT, FAST, FASTER_BUT_OTHER_BITS = (tuning.Tiling(warps, 256, warps, 1) for warps in (4, 2, 1))
launched, timed = [], []


def on_launch(metadata, args):
    kernel_args = [[str(arg.dtype), *arg.shape] if torch.is_tensor(arg) else arg for arg in args[9:]]
    launched.append({"name": metadata.name, "hash": metadata.hash, "warps": metadata.num_warps, "grid": args[:3]})
    is_checking = threading.current_thread() is not threading.main_thread() and not starter._is_tuning.get()
    launched[-1] |= {"args": kernel_args, "is_checking": is_checking}
    if metadata.name == "write_kernel":
        args[12].fill_(metadata.num_warps == 1)


def benchmark(call, quantiles):
    call()
    timed.append(launched[-1]["warps"])
    return [float(timed[-1])] * len(quantiles)


def launches_of(case):
    launched.clear()
    evaluate("triton", case)
    evaluate("triton", case, connect=with_free_maps)
    results("triton", "mhc", *make_inputs("mhc", 9, 2, 32, torch.bfloat16))
    return list(launched)


if __name__ == "__main__":
    absent_gpu.install(on_launch, benchmark)
    for kernel, tilings in tuning.TILINGS.items():  # One kernel's choice is enough, and quicker to compile.
        tuning.TILINGS[kernel] = tilings[:1]
    tuning.TILINGS[tuning.Form(forward.write_kernel)] = [DEFAULT, FAST, FASTER_BUT_OTHER_BITS]
    case = make_case((9,), n=2, width=32, dtype=torch.bfloat16)
    backends._is_gpu = lambda device: True
    comparison._worst_error = lambda *_: 0.0  # Nothing runs.
    self_check._TUNING_ELEMENTS = self_check._TRAINING_ELEMENTS = 1
    launches_of(case)
    report = {"timed": timed, "checked": sorted({each["hash"] for each in launched if each["is_checking"]})}

    stream_starter.starter_for(case.streams)[0]._builds.clear()
    report |= {"first": launches_of(case), "again": launches_of(case)}
    launched.clear()
    unaligned = torch.empty(1 + case.streams.numel(), dtype=torch.bfloat16)[1:].view_as(case.streams)
    inputs = WriteInputs(unaligned, branch_output=case.upstream[:, 0].contiguous(), maps=torch.empty(9, 8))
    launch.write(inputs, torch.empty_like(case.streams))
    print(json.dumps(report | {"unaligned": launched[0]}))
