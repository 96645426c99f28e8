"""Joins the processes that a launcher started."""

import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from accelerate import PartialState


def join_processes(on_cpu: bool, timeout: timedelta, cpu_flag: str, backend: str | None = None) -> PartialState:
    """All of them, each on a device of its own, or else none goes on. `cpu_flag` is the command's way to say CPU."""
    processes = PartialState(cpu=on_cpu, backend=backend, timeout=timeout)
    if (launched := int(os.environ.get("WORLD_SIZE", 1))) > processes.num_processes:
        lacking = "" if "LOCAL_RANK" in os.environ else " unless LOCAL_RANK is set"
        raise ValueError(
            f"WORLD_SIZE says that {launched} processes were started, but they cannot work together on "
            f"{processes.device.type}{lacking}. Start one, or pass {cpu_flag}."
        )
    if processes.num_processes > 1 and processes.device.type != "cpu":
        cards = _cards_of_all(processes.device)
        if len(set(cards)) < len(cards):
            raise ValueError(
                f"Each process needs a GPU of its own, and these {len(cards)} have {len(set(cards))}. "
                f"Start one for each GPU, or pass {cpu_flag}."
            )
    return processes


def _cards_of_all(device: torch.device) -> list[bytes]:
    """Not by index, since a scheduler may show each process one card. Not by NCCL, which fails on a shared one."""
    properties = torch.get_device_module(device).get_device_properties(device)  # Its text has the UUID and the bus.
    store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
    store.set(f"mhc/card/{dist.get_rank()}", f"{socket.gethostname()} {properties}")
    return list(store.multi_get([f"mhc/card/{rank}" for rank in range(dist.get_world_size())]))
