"""`--model-type` and `--model-config`: any family, with fresh weights."""

import json

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from mhc_cli.main import main
from mhc_training.config.plan import make_plan
from modeling_mhc import add_hyper_connections
from support.runs import record, rows, sentences, write_json_lines
from support.stock_models import FAMILIES, saved, stock

SIZES = "--hidden-size 32 --num-hidden-layers 2 --vocab-size 270"


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json_lines(tmp_path / "text.jsonl", sentences(60))
    return lambda name, flags: (
        f"{name} --data text.jsonl --sequence-length 16 --max-steps 4 --output-dir run {flags}".split()
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_at_a_presets_size_learns(tmp_path, command, family):
    assert main(command("train", f"--model-type {family} {SIZES}")) == 0
    model = AutoModelForCausalLM.from_pretrained("run")
    assert (model.config.model_type, model.config.hidden_size) == (f"mhc_{family}", 32)
    assert model.num_parameters() < 300_000
    first, *_, last = rows(tmp_path / "run")
    assert last["eval_loss"] < first["loss"] - 0.3


@pytest.mark.parametrize("name", ["given", "given/config.json"])
def test_a_stock_config_is_taken_as_it_is_and_resumes(tmp_path, command, name):
    stock("phi3", pad_token_id=5).config.save_pretrained("given")
    assert main(command("train", f"--model-config {name} --hc-mult 2")) == 0
    config = AutoConfig.from_pretrained("run")
    assert (config.model_type, config.intermediate_size, config.hc_mult) == ("mhc_phi3", 48, 2)
    assert config.pad_token_id is None
    (tmp_path / "given/config.json").unlink()
    assert main(["train", "--output-dir", "run", "--resume", "--max-steps", "5"]) == 0


@pytest.mark.usefixtures("quick_reports")
def test_a_study_of_another_family(tmp_path, command):
    assert main(command("compare", f"--model-type Olmo2 {SIZES} --kinds residual,mhc --seeds 1")) == 0
    models = [record(run)["model"] for run in sorted(tmp_path.glob("run/runs/*"))]
    assert [(each["model_type"], each["hc_kind"]) for each in models] == [
        ("mhc_olmo2", "mhc"),
        ("mhc_olmo2", "residual"),
    ]


def test_refusals(tmp_path, command, refusal):
    stock("llama").config.save_pretrained("given")
    (tmp_path / "other.json").write_text(json.dumps({"model_type": "gpt2"}))
    assert "To train from random weights, pass it as --model-config" in refusal(*command("train", "--model given"))
    assert "not both" in refusal(*command("train", "--model-config given --model-type llama"))
    assert "model_type must be one of deepseek_v3, llama" in refusal(*command("train", "--model-type gpt2"))
    assert "another architecture: gpt2" in refusal(*command("train", "--model-config other.json"))


def test_a_scaling_keeps_the_models_rope_theta(tmp_path):
    model = saved(add_hyper_connections(stock("llama", rope_theta=5e5)), tmp_path / "model")
    scaling = {"rope_type": "linear", "factor": 2.0}
    plan = make_plan({"model": str(model), "rope_parameters": scaling}, tmp_path / "run")
    assert plan.config.rope_parameters == scaling | {"rope_theta": 5e5}


def test_one_rope_theta_is_refused_where_each_type_of_layer_has_its_own(tmp_path, refusal):
    model = saved(add_hyper_connections(stock("gemma3_text")), tmp_path / "model")
    assert "rope_theta would have no effect" in refusal("train", "--model", model, "--rope-theta", 77, "--dry-run")


def test_a_generation_config_that_could_not_be_saved_is_refused_before_training(tmp_path, refusal):
    model = saved(add_hyper_connections(stock("llama")), tmp_path / "model")
    (model / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": false}')
    message = refusal("train", "--model", model, "--dry-run")
    assert "generation_config.json" in message
    assert "`temperature`" in message
