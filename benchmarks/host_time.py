"""Python's time for each sublayer on the Triton backend, with no GPU: python benchmarks/host_time.py

It covers autograd, allocation and Triton's own launch code, and ends where the driver would be called.
"""

import torch

import absent_gpu
import sublayers
from timing import print_table, summarize, time_interleaved

CPU, SUBLAYERS = torch.device("cpu"), 24

if __name__ == "__main__":
    absent_gpu.install()
    streams = sublayers.random_streams(8, 1280, torch.bfloat16, CPU).requires_grad_()
    stack = sublayers.fused_stack(streams, "triton", SUBLAYERS)[0]
    steps = {
        "Training, fused": sublayers.ours_fused(streams, "triton", SUBLAYERS),
        "Decoding, fused": torch.no_grad()(lambda: stack(streams)),
    }
    times = time_interleaved(steps, 200, CPU)
    rows = [(name, summarize([1e6 * each / SUBLAYERS for each in seconds], ".0f")) for name, seconds in times.items()]
    print_table("Python's time for one sublayer", ("", "µs: median (quartiles)"), rows)
