"""Each layout against one process: over gloo on loopback, and over NCCL if there are two GPUs."""

import shutil
from functools import partial
from pathlib import Path
from signal import SIGKILL, SIGTERM
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from modeling_mhc import add_hyper_connections
from support.faults import signal_at
from support.processes import ROOT, ranks
from support.runs import assert_same_run, in_children, rows, train, train_command, weights
from support.small_models import SIZES, fresh_model, stirred_model
from support.stock_models import saved, stir, stock

LAYERS = 5  # Five layers do not divide evenly into four stages.
SETTINGS = {"global_batch_size": 16, "logging_steps": 1, "max_steps": 4, "num_hidden_layers": LAYERS}
SETTINGS |= {"sequence_loss_weight": 0.1, "eval_steps": 2, "max_eval_sequences": 5, "embedding_lr_scale": 2}
INERT = ("layers.0.attn_hc.", f"layers.{LAYERS - 1}.ffn_hc.")
LAYOUTS = {  # (processes, FSDP2, expert-parallel size, pipeline size)
    "one": (1, False, 1, 1),
    "DDP": (2, False, 1, 1),
    "FSDP2": (2, True, 1, 1),
    "FSDP2 of 3": (3, True, 1, 1),
    "experts": (2, False, 2, 1),
    "copies of experts": (4, False, 2, 1),
    "experts+FSDP2": (4, True, 2, 1),
    "pipeline": (2, False, 1, 2),
    "pipeline+FSDP2": (4, True, 1, 2),
    "pipeline+experts": (4, False, 2, 2),
}


def launch(command, layout, *flags, prepare=None):
    processes, fsdp, experts, stages = LAYOUTS[layout]
    sizes = "--fsdp", fsdp, "--expert-parallel-size", experts, "--pipeline-parallel-size", stages
    environments = ranks(processes) if processes > 1 else [{}]
    return in_children([*command, *map(str, (*sizes, *flags))], *[prepare] * processes, environments=environments)


def finish(command, layout, *flags, **options):
    statuses, log = launch(command, layout, *flags, **options)
    assert not any(statuses), log
    return log


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    torch.manual_seed(2)  # With this seed, no token is near a routing tie, which rounding error would decide.
    start = saved(stirred_model(vocab_size=290, num_hidden_layers=LAYERS), tmp_path_factory.mktemp("start"))
    return SETTINGS | {"model": str(start), "preset": "3b", "per_device_train_batch_size": 2}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, settings):
    return train(tmp_path_factory.mktemp("alone"), **settings)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("experts", "pipeline"),
        pytest.param("pipeline+FSDP2", "experts+FSDP2", marks=pytest.mark.slow),
        pytest.param("one", "pipeline+experts", marks=pytest.mark.slow),
        pytest.param("copies of experts", "one", marks=pytest.mark.slow),
        ("pipeline", "DDP"),
    ],
)
def test_a_killed_run_goes_on_in_another_layout_as_one_process_would(tmp_path, settings, alone, first, second):
    command = [*train_command(tmp_path, **settings), "--resume"]
    kill = partial(signal_at, SIGKILL, "mhc_training.loop.saving.CompleteCheckpoints.on_save", call=2)
    statuses, log = launch(command, first, prepare=kill)
    assert -SIGKILL in statuses, log
    assert "Resuming from " + str(tmp_path / "run/checkpoint-2") in finish(command, second)
    assert_same_run(tmp_path / "run", alone, INERT)
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "run", output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name not in ("one", "FSDP2 of 3")])
@pytest.mark.gpu
def test_on_nccl(tmp_path, settings, layout):
    if torch.cuda.device_count() < LAYOUTS[layout][0]:
        pytest.skip("It needs a GPU for each process")
    settings = settings | {"max_steps": 2, "bf16": False}
    log = finish(train_command(tmp_path, **settings), layout, "--ddp-backend", "nccl")
    assert "device: cuda" in log
    assert_same_run(tmp_path / "run", train(tmp_path, "alone", **settings), INERT)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        (
            "pipeline",
            {
                "document_masking": True,
                "stream_recompute": True,
                "per_device_train_batch_size": 1,
                "global_batch_size": 20,
            },
        ),
        ("pipeline+experts", {"activation_checkpointing": True, "optim": "muon"}),
        ("experts+FSDP2", {"optim": "muon", "stream_recompute": True, "max_grad_norm": 0}),
        ("pipeline", {"connections_only": True, "embedding_lr_scale": None}),
        ("experts", {"optim": "adamw_torch", "load_best_model_at_end": True}),
    ],
    ids=["in rounds, with masks", "checkpointed, on Muon", "Muon, unclipped", "connections only", "best model"],
)
@pytest.mark.slow
def test_other_settings(tmp_path, settings, layout, changes):
    settings = settings | {"max_steps": 2} | changes
    finish(train_command(tmp_path, **settings), layout)
    assert_same_run(tmp_path / "run", train(tmp_path, "alone", **settings), INERT)


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("pipeline", {"hc_kind": "residual", "first_k_dense_replace": 4}),
        ("FSDP2", {"hc_kind": "gated"}),
        ("experts", {"vocab_size": 16_384, "hc_collapse": "learned"}),
        (
            "FSDP2 of 3",
            {"tie_word_embeddings": True, "global_batch_size": 6, "moe_intermediate_size": 12, "optim": "muon"},
        ),
    ],
)
@pytest.mark.slow
def test_from_fresh_weights(tmp_path, layout, changes):
    settings = SETTINGS | {"max_steps": 2, "adam_epsilon": 1e-8} | changes
    finish(train_command(tmp_path, **settings), layout, prepare=small_files)
    assert len(list(tmp_path.glob("run/model-*-of-*.safetensors"))) > 2
    assert_same_run(tmp_path / "run", train(tmp_path, "alone", **settings), inert=["hc"])


def small_files():
    mock.patch("modeling_mhc.io.weights._FILE_BYTES", 100_000).start()


@pytest.mark.parametrize("implementation", ["grouped_mm", "eager"])
@pytest.mark.slow
def test_a_process_whose_experts_get_no_token(tmp_path, settings, implementation):
    model = AutoModelForCausalLM.from_pretrained(settings["model"])
    model.model.layers[2].mlp.gate.e_score_correction_bias[2:] = -9
    settings = settings | {"model": str(saved(model, tmp_path / "start")), "max_steps": 2}
    finish(train_command(tmp_path, **settings, experts_implementation=implementation), "experts")
    assert_same_run(tmp_path / "run", train(tmp_path, "alone", **settings), INERT)


@pytest.mark.slow
def test_bf16_is_near_float32(tmp_path, settings, alone):
    finish(train_command(tmp_path, **settings, bf16=True), "pipeline+experts")
    assert [row["loss"] for row in rows(tmp_path / "run")] == pytest.approx(
        [row["loss"] for row in rows(alone)], rel=0.01
    )
    assert {tensor.dtype for tensor in weights(tmp_path / "run").values()} == {torch.float32}


def upgraded_run(tmp_path, **changes):
    start = saved(stir(add_hyper_connections(stock("qwen3_moe"))).bfloat16(), tmp_path / "start", max_shard_size="50KB")
    sizes = dict.fromkeys(SIZES)
    return sizes | {"model": str(start), "max_steps": 4, "logging_steps": 1, "learning_rate": 1e-3} | changes


@pytest.mark.slow
def test_an_upgraded_models_experts(tmp_path):
    settings = upgraded_run(tmp_path)
    finish(train_command(tmp_path, **settings), "experts")
    assert_same_run(tmp_path / "run", train(tmp_path, "alone", **settings), inert=["_hc."])


@pytest.mark.parametrize(("first", "second"), [("FSDP2", "one"), ("one", "FSDP2")])
@pytest.mark.slow
def test_lora_on_fsdp2(tmp_path, first, second):
    settings = upgraded_run(tmp_path, lora=True)
    command = [*train_command(tmp_path, **settings), "--resume"]
    statuses, log = launch(command, first, prepare=partial(signal_at, SIGTERM, "transformers.Trainer.log", call=1))
    assert set(statuses) == {128 + SIGTERM}, log
    finish(command, second)
    assert_same_run(tmp_path / "run", train(tmp_path, "alone", **settings), inert=["_hc."])


@pytest.mark.parametrize(
    ("saved_as", "layout"), [("shards", "one"), ("whole", "one"), ("shards", "experts"), ("whole", "FSDP2")]
)
@pytest.mark.slow
def test_format_1s_fsdp2_checkpoints_resume(tmp_path, monkeypatch, saved_as, layout):
    monkeypatch.chdir(copy := shutil.copytree(ROOT / "tests/data/run_format_1", tmp_path / "copy"))
    shutil.rmtree(copy / "run/checkpoint-2")
    shutil.copytree(ROOT / "tests/data/fsdp2_format_1" / saved_as, copy / "run/checkpoint-2")
    finish(["train", "--output-dir", "run", "--resume"], layout)
    assert [row["loss"] for row in rows(copy / "run")] == pytest.approx([row["loss"] for row in rows(copy)], rel=1e-5)


@pytest.mark.parametrize(
    "kind",
    ["hc", "lite", "identity", "residual", "kronecker", "single_pass", "gated", "depth_attention", "embedding_skip"],
)
@pytest.mark.slow
def test_every_kind_in_a_pipeline_with_fsdp2(tmp_path, settings, kind):
    torch.manual_seed(2)
    # With random connection weights, these three kinds would amplify rounding error a thousandfold.
    model = (fresh_model if kind in ("hc", "depth_attention", "embedding_skip") else stirred_model)(
        vocab_size=290, num_hidden_layers=LAYERS, hc_kind=kind
    )
    start = saved(model, tmp_path / "start")
    # With a tiny epsilon, Adam would turn the rounding error of a gradient that should be zero into a full step.
    settings = settings | {"model": str(start), "max_steps": 2, "adam_epsilon": 1e-4}
    log = finish(train_command(tmp_path, **settings), "pipeline+FSDP2")
    assert ("backend: cpu, fused across layers" in log) == (kind not in ("residual", "embedding_skip"))
    assert_same_run(tmp_path / "run", train(tmp_path, "alone", **settings), INERT)


@pytest.fixture(scope="module")
def with_block(tmp_path_factory):
    torch.manual_seed(2)
    model = stirred_model(vocab_size=290, num_hidden_layers=LAYERS, num_mtp_layers=1)
    return saved(model, tmp_path_factory.mktemp("with_block"))


@pytest.mark.parametrize(
    ("layout", "changes"),
    [
        ("DDP", {"mtp_only": True, "embedding_lr_scale": None}),
        ("FSDP2", {"model": None, "preset": "tiny", "mtp_form": "plain", "hc_kind": "residual"}),
        ("pipeline", {"mtp_loss_weight": 0}),
        ("pipeline+experts", {"document_masking": True}),
        ("experts+FSDP2", {"optim": "muon", "activation_checkpointing": True}),
    ],
    ids=["alone", "plain and fresh", "left out", "with masks", "checkpointed, on Muon"],
)
@pytest.mark.slow
def test_multi_token_prediction(tmp_path, settings, with_block, layout, changes):
    settings = settings | {"max_steps": 2, "model": str(with_block), "num_mtp_layers": 1} | changes
    finish(train_command(tmp_path, **settings), layout)
    assert_same_run(tmp_path / "run", train(tmp_path, "alone", **settings), (*INERT, "mtp.0.ffn_hc."))
    assert ("mtp_loss" in rows(tmp_path / "run")[-1]) == ("mtp_loss_weight" not in changes)


@pytest.mark.slow
def test_a_sharded_run_adds_a_block_and_trains_it_alone(tmp_path, settings):
    changes = {"num_mtp_layers": 1, "mtp_only": True, "embedding_lr_scale": None, "eval_on_start": True}
    finish(train_command(tmp_path, **settings | changes), "FSDP2")
    found, (first, *_, last) = weights(tmp_path / "run"), rows(tmp_path / "run")
    assert all(torch.equal(found[name], each) for name, each in weights(Path(settings["model"])).items())
    assert found["mtp.0.h_proj.weight"].std().item() == pytest.approx(0.1, rel=0.2)
    assert last["eval_mtp_loss"] < first["eval_mtp_loss"]
