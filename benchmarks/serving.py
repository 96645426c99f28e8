"""Tokens a second from three servers: vLLM with a stock model, vLLM with it upgraded, and `mhc serve` with that.

`make bench-vllm` runs it on a CPU. On a GPU, install ".[vllm,serve]" and run it directly.
"""

import argparse
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import openai
import torch

from modeling_mhc.io.devices import choose_device, default_dtype
from modeling_mhc.io.loading import end_tokens, load_generation_config, load_tokenizer
from modeling_mhc.upgrade.on_disk import upgrade_checkpoint
from timing import print_table, summarize, time_interleaved

STOCK, UPGRADED, OURS = "vLLM, stock", "vLLM, upgraded", "`mhc serve`, upgraded"
REQUESTS, PROMPT_TOKENS = 16, 32
LOCAL = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# By default vLLM reserves a core, which `mhc serve` does not.
ALL_CORES = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(torch.get_num_threads())}


class Server(NamedTuple):
    model: str
    client: openai.OpenAI
    process: subprocess.Popen[bytes]
    log: Path

    def wait(self) -> None:
        while self.process.poll() is None:
            with suppress(openai.APIConnectionError):
                self.client.models.list()
                return
            time.sleep(1)
        sys.exit(self.log.read_text())


@contextmanager
def started(module: str, model: str, flags: list[str], folder: Path) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-P", "-m", module, "serve", model, "--host", "127.0.0.1", "--port", str(port), *flags]
    with (log := folder / f"{port}.log").open("w") as file:
        environment = os.environ | LOCAL | ALL_CORES
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        yield Server(
            model, openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0), process, log
        )
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def answer_all(server: Server, prompts: list[list[int]], **settings: Any) -> None:
    """Sends all the prompts concurrently, and waits for the replies."""
    complete = partial(server.client.completions.create, model=server.model, temperature=0, **settings)
    with ThreadPoolExecutor(len(prompts)) as pool:
        for reply in pool.map(lambda prompt: complete(prompt=prompt), prompts):
            if reply.usage.completion_tokens != settings["max_tokens"]:
                sys.exit(
                    f"{server.model} gave {reply.usage.completion_tokens} tokens, so the times are not comparable."
                )


def compare(servers: dict[str, Server], prompts: list[list[int]], rounds: int, **settings: Any) -> None:
    steps = {name: partial(answer_all, server, prompts, **settings) for name, server in servers.items()}
    times = time_interleaved(steps, rounds, torch.device("cpu"), warmup=0)
    tokens, first = len(prompts) * settings["max_tokens"], next(iter(times.values()))
    rows = [
        (
            name,
            summarize([tokens / each for each in seconds], ".0f"),
            summarize([other / own for own, other in zip(seconds, first, strict=True)], ".2f"),
        )
        for name, seconds in times.items()
    ]
    title = f"{len(prompts)} requests of {PROMPT_TOKENS} + {settings['max_tokens']} tokens ({rounds} rounds)"
    print_table(title, ("", "Tokens per second: median (quartiles)", "Relative to the first row"), rows)


def main(args: argparse.Namespace, folder: Path) -> None:
    upgrade_checkpoint(args.model, upgraded := folder / "upgraded")
    tokenizer, dtype = load_tokenizer(args.model), ["--dtype", default_dtype(choose_device())]
    prompts = torch.randint(len(tokenizer), (REQUESTS, PROMPT_TOKENS), generator=torch.manual_seed(0)).tolist()
    never_end = dict.fromkeys(map(str, end_tokens(load_generation_config(args.model), tokenizer)), -100)
    settings = {"max_tokens": args.new_tokens, "logit_bias": never_end}
    for_vllm = [*dtype, "--max-model-len", str(PROMPT_TOKENS + args.new_tokens), "--no-enable-prefix-caching"]
    for_vllm += ["--gpu-memory-utilization", "0.1", "--kv-cache-memory-bytes", str(2**29)]
    for_vllm += ["--max-num-seqs", str(REQUESTS), "--max-num-batched-tokens", str(REQUESTS * PROMPT_TOKENS)]
    for_vllm += ["--enforce-eager"] * args.enforce_eager
    commands = {
        STOCK: ("vllm.entrypoints.cli.main", args.model, for_vllm),
        UPGRADED: ("vllm.entrypoints.cli.main", str(upgraded), for_vllm),
        OURS: ("mhc_cli", str(upgraded), dtype),
    }
    with ExitStack() as stack:
        servers = {name: stack.enter_context(started(*command, folder)) for name, command in commands.items()}
        for name, server in servers.items():
            server.wait()
            answer_all(server, prompts[:1] if name == OURS else prompts, **settings | {"max_tokens": 2})
        compare({name: servers[name] for name in (STOCK, UPGRADED)}, prompts, args.rounds, **settings)
        compare({name: servers[name] for name in (OURS, UPGRADED)}, prompts, 2, **settings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a stock model that can be upgraded")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=21, help="timing rounds for the two vLLM servers; at least 2")
    parser.add_argument("--enforce-eager", action="store_true", help="vLLM compiles neither model")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
