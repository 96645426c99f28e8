"""What large runs hold and send, on CPU processes under Linux: python benchmarks/scale.py [building|loss|boundary]"""

import itertools
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile
from transformers.loss.loss_utils import ForCausalLMLoss

from mhc_cli.main import main
from mhc_training import run
from mhc_training.data.tokenizer import bpe_tokenizer, train_bpe
from mhc_training.loop.trainer import RecipeTrainer
from modeling_mhc import MHCDeepseekV3Config, MHCDeepseekV3ForCausalLM
from modeling_mhc.loss import loss_without_logits
from timing import print_table

SIZES = {"num_hidden_layers": 8, "n_routed_experts": 16, "vocab_size": 4096}


def launch(processes: int, probe: str, flags: str) -> list[int]:
    """Runs `mhc train` under a probe, and returns each process's measurement."""
    launcher = f"-m torch.distributed.run --nproc_per_node {processes} --master_addr 127.0.0.1"
    with tempfile.TemporaryDirectory() as folder:
        command = f"{launcher * (processes > 1)} {__file__} {probe} train --use-cpu --max-steps 1 {flags}"
        done = subprocess.run(
            [sys.executable, *command.split(), "--output-dir", folder], capture_output=True, text=True
        )
    if done.returncode:
        sys.exit(done.stderr)
    return list(map(int, re.findall(r"<(\d+)>", done.stdout)))


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def probe_building(argv: list[str]) -> None:
    build, before = run.build_model, []

    def build_from_here(*args: object, **kwargs: object) -> object:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak resident size, VmHWM.
        before.append(resident("VmRSS"))
        return build(*args, **kwargs)

    def report(*_: object) -> None:
        print(f"<{resident('VmHWM') - before[0]}>", flush=True)
        os._exit(0)

    with mock.patch.object(run, "build_model", build_from_here), mock.patch.object(RecipeTrainer, "train", report):
        main(argv)


def probe_boundary(argv: list[str]) -> None:
    sent, send = [], torch.distributed.ProcessGroup.send

    def counting(group: object, tensors: list[torch.Tensor], *args: object) -> object:
        sent.extend(tensor.nbytes for tensor in tensors if tensor.ndim == 4)
        return send(group, tensors, *args)

    with mock.patch.object(torch.distributed.ProcessGroup, "send", counting):
        main(argv)
    print(f"<{sum(sent)}>")


def building() -> None:
    layouts = {"FSDP2, 2": (2, "--fsdp"), "FSDP2, 4": (4, "--fsdp")}
    layouts["A pipeline of 2 x experts over 2"] = 4, "--pipeline-parallel-size 2 --expert-parallel-size 2"
    with tempfile.TemporaryDirectory() as folder:
        model = MHCDeepseekV3ForCausalLM(MHCDeepseekV3Config.from_preset("3b", **SIZES))
        size = 4 * model.num_parameters()
        model.save_pretrained(folder)
        bpe_tokenizer(train_bpe(["a"], characters=1, vocab_size=257), max_length=256).save_pretrained(folder)
        del model
        fresh = " ".join(f"--{key} {value}" for key, value in SIZES.items()) + f" --preset 3b --tokenizer {folder}"
        rows = [
            (
                name,
                *(
                    f"{max(launch(count, 'probe_building', f'{flags} {start} --sequence-length 64')) / size:.2f}"
                    for start in (fresh, f"--model {folder}")
                ),
            )
            for name, (count, flags) in layouts.items()
        ]
    print_table(
        f"Highest peak memory of any process, relative to the weights' {size / 2**30:.2f} GiB",
        ("", "Fresh", "Loaded"),
        rows,
    )


def loss() -> None:
    head, labels = torch.nn.Linear(1280, 129_280, bias=False), torch.randint(129_280, (1, 4096))
    ways = {
        "Transformers' loss": lambda hidden: ForCausalLMLoss(head(hidden), labels, head.out_features),
        "`skip_logits`": lambda hidden: loss_without_logits(head, hidden, labels, "auto"),
    }
    rows = []
    for name, way in ways.items():
        head.zero_grad()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
            way(torch.randn(1, 4096, 1280, requires_grad=True)).backward()
        events = sorted(recording.profiler.kineto_results.events(), key=lambda event: event.start_ns())
        peak = max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
        rows.append((name, f"{peak / 2**30:.2f}"))
    print_table("The head of `3b` on 4096 tokens, with its gradient, in float32", ("", "Peak, GiB"), rows)


def boundary() -> None:
    # The V-shaped pipeline has three stage boundaries, and the middle one lies within one process.
    tokens, crossings, rows = 8 * 256, 2, []
    for flags in ("--hc-kind residual", "--hc-kind mhc", "--hc-kind mhc --hc-stream-dtype bfloat16"):
        sent = launch(2, "probe_boundary", f"--pipeline-parallel-size 2 --eval-strategy no {flags}")
        rows.append((f"`{flags}`", f"{sum(sent) / tokens / crossings:,.0f}"))
    print_table("`tiny`, forward and backward", ("", "Bytes for each token and boundary"), rows)


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1].startswith("probe_"):
        globals()[sys.argv[1]](sys.argv[2:])
    else:
        for measure in sys.argv[1:] or ("building", "loss", "boundary"):
            globals()[measure]()
