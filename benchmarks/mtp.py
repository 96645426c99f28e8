"""What multi-token prediction costs in training, and what it gives in decoding.

python benchmarks/mtp.py RUN, where RUN is the folder of `mhc train --num-mtp-layers 1`
"""

import statistics
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from mhc_training.config.cost.peak_memory import step_on_fake_tensors
from mhc_training.config.plan import make_plan
from mhc_training.loop.preparation import prepare_data
from mhc_training.run_dir.record import read_record
from modeling_mhc import MHCDeepseekV3Config
from modeling_mhc.io.loading import load_model
from models import random_tokens, training_step
from timing import print_table, print_times, summarize, time_interleaved

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PROMPTS, PROMPT, NEW_TOKENS = 20, 32, 64
WAYS = {
    "Greedy": {"do_sample": False},
    "Greedy, with no repeated 3-gram": {"do_sample": False, "no_repeat_ngram_size": 3},
    "Sampled at 0.8": {"do_sample": True, "temperature": 0.8, "top_k": 0},
}


def fresh(preset: str, **fields: Any) -> Any:
    with DEVICE:
        config = MHCDeepseekV3Config.from_preset(preset, bias_update_rate=0.0, eos_token_id=None, **fields)
        return AutoModelForCausalLM.from_config(config)


def passes_of(model: Any, prompt: torch.Tensor, **options: Any) -> int:
    passes = []
    with model.model.register_forward_hook(lambda *_: passes.append(1)):
        model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return len(passes)


def decoding(run: Path) -> None:
    record = read_record(run / "run.json")
    held_out = prepare_data(make_plan({}, run, record, has_tokenizer=True), record).held_out(PROMPTS)
    prompts = [held_out[index]["input_ids"][None, :PROMPT].to(DEVICE) for index in range(len(held_out))]
    model, rows = load_model(str(run)).to(DEVICE), []
    model.generation_config.eos_token_id = None
    for name, way in WAYS.items():
        torch.manual_seed(0)
        passes, speeds = 0, []
        for prompt in prompts:
            write = partial(passes_of, model, prompt, max_new_tokens=NEW_TOKENS, **way)
            passes += write(use_mtp=True)
            times = time_interleaved({"plain": write, "mtp": partial(write, use_mtp=True)}, 1, DEVICE, warmup=0)
            speeds.append(times["plain"][0] / times["mtp"][0])
        rows.append((name, f"{len(prompts) * NEW_TOKENS / passes:.2f}", summarize(speeds, ".2f")))
    print_table(f"Decoding {len(prompts)} held-out prompts", ("", "Tokens per forward pass", "Speed-up"), rows)


def cost_of_a_pass() -> None:
    """Drafting pays where a pass gives more tokens than it costs plain passes. Random weights do for the cost."""
    rows = []
    for preset, layers in (("tiny", 2), ("tiny", 4), ("tiny", 8), ("tiny", 16), ("tiny", 32), ("small", 10)):
        model = fresh(preset, num_hidden_layers=layers, num_mtp_layers=1).eval()
        write = partial(passes_of, model, random_tokens(model, 1, 4), max_new_tokens=32, do_sample=False)
        share = write(use_mtp=True) / write()
        times = time_interleaved({"plain": write, "mtp": partial(write, use_mtp=True)}, 7, DEVICE, warmup=0)
        costs = [drafted / plain / share for plain, drafted in zip(*times.values(), strict=True)]
        rows.append((f"{preset}, {layers} layers", summarize(costs, ".2f")))
    print_table("A forward pass with drafting", ("", "Time relative to a plain pass"), rows)


def training(batch: int = 8, length: int = 256) -> None:
    variants = {"tiny": {}, "with the block": {"num_mtp_layers": 1}, "with one more layer": {"num_hidden_layers": 5}}
    models = {name: fresh("tiny", **fields) for name, fields in variants.items()}
    model, tokens = models["tiny"], random_tokens(models["tiny"], batch, length)
    hidden = torch.randn(batch, length, model.config.hidden_size, device=DEVICE, requires_grad=True)
    steps = {name: training_step(each, batch, length) for name, each in models.items()}
    steps["a head alone"] = lambda: model.loss_function(model.lm_head(hidden), tokens, model.vocab_size).backward()
    times = time_interleaved(steps, 40, DEVICE)
    print_times(f"A step of {batch} x {length} tokens", times)
    plain, block, deeper, head = map(statistics.median, times.values())
    peaks = [
        step_on_fake_tensors(make_plan(fields, Path()), DEVICE.type == "cuda").peak_bytes / 2**20
        for fields in variants.values()
    ]
    logits = 2 * 4 * tokens.numel() * model.vocab_size / 2**20  # The logits and their softmax take 4 bytes each.
    rows = [
        ("The block", f"{1e3 * (block - plain):.0f}", f"{peaks[1] - peaks[0]:.0f}"),
        ("A layer and a head", f"{1e3 * (deeper - plain + head):.0f}", f"{peaks[2] - peaks[0] + logits:.0f}"),
    ]
    print_table("Added to a step", ("", "ms", "MiB at the peak"), rows)


if __name__ == "__main__":
    decoding(Path(sys.argv[1]))
    cost_of_a_pass()
    training()
