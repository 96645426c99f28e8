"""Joins the processes that a launcher started, and checks that they can work together."""

import itertools
import os
import socket
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import broadcast_object_list, gather_object

_Result = TypeVar("_Result")
_LONGEST_DOWNLOAD = timedelta(days=7)
_call_numbers = itertools.count()


def join_processes(on_cpu: bool, timeout: timedelta, cpu_flag: str, backend: str | None = None) -> PartialState:
    """Joins all processes, each on its own device, or fails on all.

    `cpu_flag` is the command's way to ask for the CPU.
    """
    processes = PartialState(cpu=on_cpu, backend=backend, timeout=timeout)
    if (launched := int(os.environ.get("WORLD_SIZE", 1))) > processes.num_processes:
        lacking = "" if "LOCAL_RANK" in os.environ else " unless LOCAL_RANK is set"
        raise ValueError(
            f"WORLD_SIZE says that {launched} processes were started, but they cannot work together on "
            f"{processes.device.type}{lacking}. Start one, or pass {cpu_flag}."
        )
    if processes.num_processes > 1 and processes.device.type != "cpu":
        gpus = _gpus_of_all(processes.device)
        if len(set(gpus)) < len(gpus):
            raise ValueError(
                f"Each process needs a GPU of its own, but these {len(gpus)} have {len(set(gpus))} between them. "
                f"Start one for each GPU, or pass {cpu_flag}."
            )
    return processes


def _store() -> Any:
    return dist.group.WORLD.get_group_store()  # type: ignore[union-attr]


def _gpus_of_all(device: torch.device) -> list[bytes]:
    """Identifies each rank's GPU. Indices may all be 0 under a scheduler, and NCCL fails on a GPU that is shared."""
    # Their string form includes the GPU's UUID and PCI bus.
    properties = torch.get_device_module(device).get_device_properties(device)
    store = _store()
    store.set(f"mhc/gpu/{dist.get_rank()}", f"{socket.gethostname()} {properties}")
    return list(store.multi_get([f"mhc/gpu/{rank}" for rank in range(dist.get_world_size())]))


def on_rank_0(find: Callable[[], _Result]) -> _Result:
    """Calls the function on rank 0 only. All ranks get its result, or its error."""
    if not dist.is_initialized():
        return find()
    outcome: list[Any] = [None, None]
    store, key = _store(), f"mhc/done/{next(_call_numbers)}"
    if dist.get_rank() == 0:
        try:
            outcome[0] = find()
        except Exception as error:  # Report every error, or the other ranks would wait forever.
            outcome[1] = str(error)
            raise
        finally:
            store.set(key, "")
            broadcast_object_list(outcome)
    else:
        store.wait([key], _LONGEST_DOWNLOAD)  # A collective would time out during a long download.
        broadcast_object_list(outcome)
    result, failure = outcome
    if failure is not None:
        raise ValueError(failure)
    return result  # type: ignore[no-any-return]


def fetched_on_rank_0(load: Callable[[], _Result]) -> _Result:
    """Loads a dataset on rank 0 first.

    The others take it from the cache, and ask the Hub only if that is not shared.
    """
    if not dist.is_initialized():
        return load()
    loaded: list[_Result] = []
    on_rank_0(lambda: loaded.append(load()))
    if not loaded:  # `load_dataset` has no argument that keeps it offline.
        with suppress(OSError, ValueError), mock.patch("datasets.config.HF_HUB_OFFLINE", True):
            loaded.append(load())
    return loaded[0] if loaded else load()


def check_shared(folder: Path) -> None:
    """Checks that every rank sees a file that rank 0 makes there. The folder need not exist yet."""
    if not dist.is_initialized():
        return
    place = next(each for each in (folder, *folder.parents) if each.is_dir())
    with NamedTemporaryFile(dir=place, prefix=".mhc-") if dist.get_rank() == 0 else nullcontext() as mark:
        path = on_rank_0(lambda: place / Path(mark.name if mark else "").name)
        cut_off_ranks = gather_object([] if path.exists() else [f"Rank {dist.get_rank()}, on {socket.gethostname()},"])
    if cut_off_ranks:
        raise OSError(f"{cut_off_ranks[0]} does not see what rank 0 writes to {folder}. Choose a shared folder.")
