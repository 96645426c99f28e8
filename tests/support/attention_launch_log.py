"""Tunes and launches attention residuals on a GPU that is not there, and prints what reached its driver as JSON."""

import json

import torch
from torch.utils._pytree import tree_map_only

import absent_gpu
from mhc_kernels.gpu import starter
from support.attention_cases import AttentionCase, attention_results, on_backend

launched, timed = [], []


def on_launch(metadata, args):
    described = tree_map_only(torch.Tensor, lambda arg: [arg.data_ptr() % 16, *arg.shape], list(args[9:]))
    launched.append({"name": metadata.name, "hash": metadata.hash, "grid": args[:3], "args": described})


def benchmark(call, quantiles):
    call()
    timed.append(launched[-1]["name"])
    return [1 / len(timed)] * len(quantiles)


def with_an_unaligned_block(backend, case, inputs):
    block = inputs["source 0"]
    shifted = torch.cat([block.new_zeros(1), block.flatten()])[1:].view_as(block)
    return on_backend(backend, case, inputs | {"source 0": shifted})


def launches_of(case, call=on_backend):
    launched.clear()
    attention_results("triton", case, call)
    return list(launched)


if __name__ == "__main__":
    absent_gpu.install(on_launch, benchmark)
    case = AttentionCase(width=256, dtype=torch.bfloat16)
    with starter.autotuning():
        launches_of(case)
    deeper = case._replace(blocks=5)
    report = {"timed": timed, "first": launches_of(deeper), "again": launches_of(deeper)}
    print(json.dumps(report | {"unaligned": launches_of(deeper, with_an_unaligned_block)}))
