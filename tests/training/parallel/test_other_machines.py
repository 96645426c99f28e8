"""Machines that are not like ours, simulated."""

import multiprocessing
import os
import pickle
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import datasets
import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState

from mhc_training.config import trainer_arguments
from mhc_training.config.arguments import RunArguments
from mhc_training.config.plan import make_plan
from mhc_training.loop.preparation import prepare_data
from mhc_training.loop.split_trainers import ShardedTrainer
from modeling_mhc import processes
from support.processes import two_ranks
from support.runs import in_children, sentences, train_command

SPLITS = [["--fsdp"], ["--expert-parallel-size", "2"], ["--pipeline-parallel-size", "2"]]


def built_for_cuda():
    torch._C._get_accelerator = lambda: torch.device("cuda")
    torch.accelerator.current_accelerator = lambda check_available=False: None  # There is no GPU.
    place_model = ShardedTrainer.place_model

    def then_check_timeouts(trainer, resuming):
        place_model(trainer, resuming)
        meshes = [each for each in vars(trainer.meshes).values() if hasattr(each, "get_all_groups")]
        for group in (dist.group.WORLD, *(group for mesh in meshes for group in mesh.get_all_groups())):
            assert group._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=7777)

    ShardedTrainer.place_model = then_check_timeouts


@pytest.mark.parametrize("flags", SPLITS, ids=lambda flags: flags[0])
def test_a_split_run_on_cpus_with_a_cuda_build_and_the_timeout_in_every_group(tmp_path, flags):
    command = [*train_command(tmp_path, max_steps=1, num_hidden_layers=4, ddp_timeout=7777), *flags]
    statuses, log = in_children(command, built_for_cuda, built_for_cuda, environments=two_ranks())
    assert statuses == [0, 0], log


def like_a_mac():
    """Its GPU has no way to work with another."""
    mock.patch.object(PartialState, "_prepare_backend", return_value=(None, DistributedType.NO)).start()


def test_processes_that_would_each_think_themselves_alone_are_refused(tmp_path):
    command = [*train_command(tmp_path), "--use-cpu", "false"]
    statuses, log = in_children(command, like_a_mac, like_a_mac, environments=two_ranks())
    assert statuses == [1, 1]
    assert "2 processes were started, but they cannot work together" in log
    assert "--use-cpu" in log


def test_processes_that_would_share_a_gpu_are_refused(monkeypatch):
    state = SimpleNamespace(num_processes=2, device=torch.device("cuda", 0))
    monkeypatch.setattr(processes, "PartialState", lambda **_: state)
    monkeypatch.setattr(processes, "_gpus_of_all", lambda device: [b"one GPU"] * 2)
    with pytest.raises(ValueError, match="these 2 have 1"):
        processes.join_processes(False, timedelta(1), "--use-cpu")


@pytest.mark.parametrize(
    ("settings", "backend"),
    [
        ({"fsdp_config": {"cpu_offload": True}}, "cuda:nccl,cpu:gloo"),
        ({"fsdp": "full_shard offload"}, "cuda:nccl,cpu:gloo"),
        ({"fsdp": True}, None),
    ],
)
def test_offloading_gets_a_backend_for_the_cpu(tmp_path, monkeypatch, settings, backend):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr(trainer_arguments, "join_processes", join := mock.Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        trainer_arguments.build_arguments(settings | {"use_cpu": False, "fp16": False}, tmp_path)
    assert join.call_args.args[-1] == backend


def test_an_output_folder_that_is_not_shared_is_refused_before_the_first_step(tmp_path):
    nodes = [tmp_path / "one", tmp_path / "two"]
    for node in nodes:
        node.mkdir()
    command = [*train_command(tmp_path), "--output-dir", "runs/mine"]
    statuses, log = in_children(command, *(partial(os.chdir, node) for node in nodes), environments=two_ranks())
    assert statuses == [1, 1]
    assert "does not see what rank 0 writes to runs/mine" in log
    assert [path for node in nodes for path in node.iterdir()] == []


def test_all_processes_run_one_backend(tmp_path):
    first, second = two_ranks()
    statuses, log = in_children(train_command(tmp_path), environments=[first, second | {"MHC_BACKEND": "reference"}])
    assert statuses == [1, 1]
    assert "Process 1 would run the reference backend" in log


def hub_that_counts(log):
    """Each call that would ask the Hub leaves a line."""
    load_dataset = datasets.load_dataset
    datasets.config.HF_HUB_OFFLINE = False

    def load(name, *_, streaming=False, **options):
        if not datasets.config.HF_HUB_OFFLINE:
            with log.open("a") as file:
                file.write(os.environ["RANK"])
        with mock.patch("datasets.config.HF_HUB_OFFLINE", True):
            return load_dataset("json", data_files=str(log.with_name("corpus.jsonl")), streaming=streaming, **options)

    datasets.load_dataset = load


@pytest.mark.parametrize("stream", [False, True])
def test_only_rank_0_asks_the_hub_for_a_dataset(tmp_path, stream):
    command, prepare = (
        train_command(tmp_path, data="me/text", stream=stream),
        partial(hub_that_counts, tmp_path / "log"),
    )
    statuses, log = in_children([*command, "--max-steps", "1"], prepare, prepare, environments=two_ranks())
    assert statuses == [0, 0], log
    assert (tmp_path / "log").read_text() == "0"


def test_a_stream_reaches_a_worker_that_is_spawned(tmp_path, monkeypatch):
    rows = datasets.Dataset.from_dict({"text": sentences(100)}).to_iterable_dataset()
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: rows)
    settings = {"data": "me/text", "stream": True, "sequence_length": 16, "vocab_size": 290}
    stream = prepare_data(make_plan(settings, tmp_path), None).for_training(count=5, seed=0)
    sent = pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(stream))
    torch.testing.assert_close(list(sent), list(stream))


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def left_to_trainer():
    """As the state of an optimizer that we cannot reshard is."""
    RunArguments.optimizer_fits_any_layout = False


@pytest.mark.parametrize("prepare", [None, left_to_trainer])
def test_resuming_runs_no_code_from_a_checkpoint(tmp_path, prepare):
    command = [*train_command(tmp_path, max_steps=2), "--fsdp", "--resume"]
    assert in_children(command, environments=two_ranks())[0] == [0, 0]
    checkpoint, mark = tmp_path / "run/checkpoint-2", tmp_path / "ran"
    (checkpoint / "manifest.json").write_text('{"sizes": {}}')  # Whoever edits a checkpoint can edit its manifest too.
    index = checkpoint / "optimizer_0/.metadata"
    sound = pickle.loads(index.read_bytes())
    place = next(place for key, place in sound.storage_data.items() if key.fqn.endswith(".lr"))
    torch.save(Planted(mark), planted := index.with_name("value"))
    place.relative_path, place.offset, place.length = planted.name, 0, planted.stat().st_size
    for content in (Planted(mark), sound):
        index.write_bytes(pickle.dumps(content))
        statuses, log = in_children([*command, "--max-steps", "3"], prepare, prepare, environments=two_ranks())
        assert (statuses, mark.exists()) == ([1, 1], False)
        assert "could run code" in log
