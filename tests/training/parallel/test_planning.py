"""What is decided before any process works: the first weights, the stages, refusals and the dry run's advice."""

import re
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from mhc_configuration import MHCDeepseekV3Config
from mhc_training.config.cost.holdings import holdings
from mhc_training.parallel.layout import Layout, round_size
from mhc_training.parallel.weights import initial_buffers, initial_weights
from modeling_mhc import add_hyper_connections
from modeling_mhc.io.sizes import skeleton
from support.runs import train_command
from support.small_models import small_config
from support.stock_models import saved, stock


@pytest.mark.parametrize(
    "make_config",
    [
        lambda: small_config(q_lora_rank=8, hc_collapse="learned", pad_token_id=3, attention_bias=True),
        lambda: small_config(hc_kind="hc", tie_word_embeddings=True),
        lambda: add_hyper_connections(stock("qwen3_moe")).config,
    ],
)
def test_one_module_at_a_time_gives_from_configs_weights(make_config):
    config = make_config()
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(config)
    torch.manual_seed(1)
    drawn = {name: tensor.clone() for name, tensor in initial_weights(config)} | dict(initial_buffers(config))
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        assert torch.equal(drawn[name], tensor), name


def test_the_head_counts_towards_the_last_stage():
    model = skeleton(MHCDeepseekV3Config.from_preset("27b"))  # The head costs as much as 2.6 layers.
    assert [len(each) for each in Layout(4, pipeline_size=4).stage_layers(model)] == [4, 4, 4, 4, 4, 4, 5, 1]
    assert [len(each) for each in Layout(15, pipeline_size=15).stage_layers(model)] == [1] * 30


def test_rounds():
    assert [round_size(accumulation) for accumulation in (2, 8, 10, 11, 20, 160)] == [2, 8, 5, 11, 5, 8]


def test_what_the_processes_hold_adds_up_to_the_model():
    model = skeleton(small_config(num_hidden_layers=4))
    total, experts = model.num_parameters(), 3 * 4 * 3 * 16 * 32  # layers x experts x matrices x matrix size

    def held(*layout):
        return sum(row.weights for row in holdings(model, Layout(*layout), "adamw_torch"))

    assert held(8, False, 1, 1) == held(8, False, 1, 2) == total
    assert held(8, False, 4, 1) == total - experts + experts / 4
    assert held(8, True, 2, 2) == total / 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--expert-parallel-size 3", "expert_parallel_size (3) must divide the number of processes (4)"),
        ("--expert-parallel-size 4 --pipeline-parallel-size 2", "(4) x pipeline_parallel_size (2) must divide"),
        ("--expert-parallel-size 4 --n-routed-experts 6", "must divide the 6 experts"),
        ("--expert-parallel-size 2 --first-k-dense-replace 3", "needs a model with experts"),
        ("--expert-parallel-size 2 --optim adafactor", "cannot be used with this optim"),
        ("--expert-parallel-size 2 --lora", "cannot be used with --lora"),
        ("--expert-parallel-size 2 --torch-compile", "cannot be used with torch_compile"),
        ("--pipeline-parallel-size 2 --global-batch-size 8", "makes 4 stages, which is more than the 3 layers"),
        ("--pipeline-parallel-size 2", "gradient_accumulation_steps of at least 2"),
        ("--pipeline-parallel-size 2 --global-batch-size 8 --tie-word-embeddings", "cannot tie"),
        ("--pipeline-parallel-size 2 --label-smoothing-factor 0.1", "cannot be used with label_smoothing_factor"),
    ],
)
@mock.patch.dict("os.environ")  # --torch-compile sets an environment variable.
def test_layouts_that_are_refused(tmp_path, refusal, flags, message):
    assert message in refusal(*train_command(tmp_path), "--dry-run", "--num-processes", 4, *flags.split())


def test_refusals_of_a_real_run_leave_no_folder(tmp_path, refusal):
    assert "number of processes (1)" in refusal(*train_command(tmp_path), "--pipeline-parallel-size", 2)
    assert "are for --dry-run" in refusal(*train_command(tmp_path), "--num-processes", 2)
    assert not (tmp_path / "run").exists()


def test_an_upgraded_family_has_no_pipeline(tmp_path, refusal):
    start = saved(add_hyper_connections(stock("llama")), tmp_path / "start")
    flags = "--dry-run", "--num-processes", 2, "--pipeline-parallel-size", 2
    assert "Shard a mhc_llama with FSDP2" in refusal("train", "--model", start, *flags)


@pytest.mark.slow
def test_the_dry_runs_advice_does_make_the_run_fit(capsys):
    def report(*flags):
        size = "--preset", "3b", "--num-hidden-layers", "4", "--num-processes", "2", "--device-memory", "8"
        assert main(["train", "--dry-run", *size, *flags]) == 0
        return capsys.readouterr().out

    first = report()
    assert "Fits:       no: a GPU of 8 GB has room for 7.20 GiB" in first
    flags, size = re.search(r"Fits with:  (.*) \((.*)\)", first).groups()
    assert "--fsdp" in flags
    second = report(*flags.split())
    assert "Fits:       yes" in second
    assert f"about {size} at the peak" in second


@pytest.mark.slow
def test_the_dry_run_does_not_advise_stream_recomputation_under_checkpointing(capsys):
    sizes = "--global-batch-size", "1", "--sequence-length", "4096", "--max-position-embeddings", "4096"
    assert main(["train", "--dry-run", "--preset", "deep", "--device-memory", "0.3", *sizes]) == 0
    assert re.search(r"Fits with:  (.*) \(", capsys.readouterr().out)[1] == "--activation-checkpointing"
