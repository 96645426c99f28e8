"""Two real processes, over gloo on loopback."""

import sys
from functools import partial
from signal import SIGTERM

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file

from mhc_cli.main import main
from support.faults import signal_at
from support.processes import FSDP2, ROOT, free_port, run, torchrun, two_ranks
from support.runs import assert_same_run, in_children, record, rows, train, train_command
from support.small_models import stirred_model
from support.stock_models import saved

SETTINGS = {"global_batch_size": 8, "per_device_train_batch_size": 2, "logging_steps": 1}
SETTINGS |= {"sequence_loss_weight": 0.1, "eval_steps": 2, "eval_on_start": True}
# The recipe's eps of 1e-20 turns the rounding error of a gradient that should be zero into a full step. That affects
# the first connection, which mixes identical streams, and the last, whose mixed streams are then averaged.
INERT = ("layers.0.attn_hc.", "layers.2.ffn_hc.")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    torch.manual_seed(2)  # With this seed, no token is near a routing tie, which rounding error would decide.
    start = saved(stirred_model(vocab_size=290), tmp_path_factory.mktemp("start"))
    return SETTINGS | {"model": str(start), "preset": "3b"}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, settings):
    run = train(tmp_path_factory.mktemp("alone"), **settings)
    assert record(run)["recipe"]["adam_epsilon"] == 1e-20
    return run


@pytest.mark.slow
def test_torchrun_gives_one_processs_run_from_fresh_weights(tmp_path):
    # The streams start out equal, so with an epsilon of 1e-20 rounding error would change the Amax gains.
    settings = SETTINGS | {"adam_epsilon": 1e-6}
    log = torchrun("-m", "mhc_cli", *train_command(tmp_path, **settings)).stderr
    assert log.count("2 processes (DDP) x 2 per device x 2 accumulated") == 1
    assert_same_run(tmp_path / "run", train(tmp_path, "alone", **settings), inert=["_hc."])


@pytest.mark.slow
def test_the_shipped_fsdp2_config_gives_one_processs_run(tmp_path, settings, alone):
    launch = "-m", "accelerate.commands.launch", "--config_file", ROOT / "examples/launch/fsdp2.yaml"
    options = "--num_processes", 2, "--mixed_precision", "no", "--main_process_port", free_port()
    run(sys.executable, *launch, *options, "-m", "mhc_cli", *train_command(tmp_path, **settings), "--stream-recompute")
    assert len(list((tmp_path / "run/checkpoint-6/optimizer_0").glob("*.distcp"))) == 2
    assert_same_run(tmp_path / "run", alone, INERT)


@pytest.mark.parametrize("environment", [{}, FSDP2], ids=["DDP", "FSDP2"])
def test_a_signal_to_one_process_saves_all_and_the_run_resumes(tmp_path, settings, alone, environment):
    command = [*train_command(tmp_path, **settings), "--resume"]
    terminate = partial(signal_at, SIGTERM, "transformers.Trainer.training_step", call=5)
    statuses, log = in_children(command, None, terminate, environments=two_ranks(**environment))
    assert statuses == [128 + SIGTERM] * 2, log
    assert rows(tmp_path / "run")[-1]["step"] == 3

    assert main(command) == 0
    assert record(tmp_path / "run")["processes"] == 1
    assert_same_run(tmp_path / "run", alone, INERT)


@pytest.mark.parametrize("environment", [{}, FSDP2], ids=["DDP", "FSDP2"])
@pytest.mark.slow
def test_muon_gives_one_processs_run_across_a_stop(tmp_path, settings, environment):
    settings = settings | {"optim": "muon", "embedding_lr_scale": 3}
    command = [*train_command(tmp_path, **settings), "--resume"]
    terminate = partial(signal_at, SIGTERM, "transformers.Trainer.training_step", call=5)
    for preparations, status in (((None, terminate), 128 + SIGTERM), ((), 0)):
        statuses, log = in_children(command, *preparations, environments=two_ranks(**environment))
        assert statuses == [status] * 2, log
    assert_same_run(tmp_path / "run", train(tmp_path, "alone", **settings), INERT)


@pytest.mark.slow
def test_users_own_parallelism(tmp_path):
    assert torchrun(ROOT / "tests/support/parallel_plans.py", tmp_path).stdout.count("agreed") == 2


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/launch/*.yaml")), ids=lambda path: path.name)
def test_accelerate_reads_each_launch_config(path):
    config = load_config_from_file(str(path))
    assert config.distributed_type == ("FSDP" if "fsdp2" in path.name else "MULTI_GPU")
    assert (config.num_machines > 1) == ("multi_node" in path.name)


def test_a_bare_fsdp_flag_shards(tmp_path):
    statuses, log = in_children([*train_command(tmp_path, max_steps=1), "--fsdp"], environments=two_ranks())
    assert statuses == [0, 0], log
    assert record(tmp_path / "run")["sharded"]
