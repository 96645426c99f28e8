"""`mhc eval --engine vllm`, and the stock `lm_eval --model vllm`."""

import json
import sys

import pytest
from lm_eval.__main__ import cli_evaluate
from peft import get_peft_model

from mhc_cli.main import main
from mhc_eval import TASKS_PATH
from mhc_training.lora import lora_config
from support.benchmark_rows import write_data_dir
from support.runs import sentences
from support.stock_models import saved, stock
from support.vllm_engines import LIGHT, small_model

SMALL = LIGHT | {"enforce_eager": True, "max_num_seqs": 8}
WITH_VLLM = "--engine", "vllm", "--vllm-args", json.dumps(SMALL)


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return write_data_dir(tmp_path_factory.mktemp("data"))


@pytest.fixture(autouse=True)
def _restoring_what_the_command_sets(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "0")
    monkeypatch.setattr("mhc_cli.running._leave_process_group", lambda: None)  # Here the process group belongs to vLLM.


def stored(folder, *arguments):
    """All that the command writes."""
    assert main(["eval", *map(str, arguments), "--output-dir", str(folder)]) == 0
    rows = {path.stem: list(map(json.loads, path.read_text().splitlines())) for path in folder.rglob("*.jsonl")}
    return {"results": json.loads((folder / "results.json").read_text()), "samples": rows}


def nearly(value):
    if isinstance(value, dict):
        return {key: nearly(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(nearly, value))
    return pytest.approx(value, rel=1e-5, abs=1e-6) if isinstance(value, float) else value


def test_both_engines_store_the_same(data_dir, tmp_path):
    model = small_model("deepseek_v3", vocab_size=257, num_hidden_layers=2, max_position_embeddings=64)
    model.generation_config.update(repetition_penalty=5.0, eos_token_id=list(range(200, 212)))
    (text := tmp_path / "text.txt").write_text(" ".join(sentences(8)))
    task = saved(model, tmp_path / "mine"), "--tasks", "gsm8k,hellaswag,piqa", "--data-dir", data_dir, "--text", text

    expected = stored(tmp_path / "transformers", *task)
    assert stored(tmp_path / "vllm", *task, *WITH_VLLM) == nearly(expected)
    # Check that the run truncated prompts, split the text into several windows, and generated answers.
    results = expected["results"]["results"]["mine"]
    assert results["hellaswag"]["truncated_prompts"] == results["gsm8k"]["truncated_prompts"] == 3
    assert results["text"]["tokens"] > 3 * 64
    assert any(row["response"] for row in expected["samples"]["gsm8k"])


def test_an_adapter_is_scored_with_its_connections(data_dir, tmp_path):
    base = saved(model := small_model("llama", vocab_size=257), tmp_path / "base")
    tuned = get_peft_model(model, lora_config(model, 4, init_lora_weights=False))
    for name, parameter in tuned.named_parameters():
        if "modules_to_save" in name:
            parameter.data.neg_()
    tuned.save_pretrained(tmp_path / "adapter")
    task = base, "--peft", tmp_path / "adapter", "--tasks", "piqa", "--data-dir", data_dir
    assert stored(tmp_path / "vllm", *task, *WITH_VLLM) == nearly(stored(tmp_path / "transformers", *task))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--vllm-args", "{}"], "there is no --engine vllm"),
        (["--engine", "vllm", "--vllm-args", "[2]"], "must be a JSON object"),
        (["--engine", "vllm", "--vllm-args", '{"dtype": "half"}'], "which comes from --dtype"),
        (["--engine", "vllm", "--batch-size", 2], "makes its own batches"),
        (["--engine", "vllm", "--device", "cpu"], "CUDA_VISIBLE_DEVICES"),
        (["--engine", "vllm", "--max-length", 257], "past its context of 256 tokens"),
    ],
)
def test_what_does_not_suit_the_engine_is_refused(flags, message, data_dir, tmp_path, refusal):
    task = saved(stock("llama"), tmp_path / "stock"), "--tasks", "piqa", "--data-dir", data_dir
    assert message in refusal("eval", *task, "--output-dir", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


def test_the_stock_command_gives_the_answers_of_mhc_eval(data_dir, tmp_path, monkeypatch):
    folder = saved(small_model("llama", vocab_size=257, max_position_embeddings=1024), tmp_path / "mine")
    expected = stored(tmp_path / "ours", folder, "--tasks", "gsm8k", "--data-dir", data_dir)["samples"]["gsm8k"]

    model_args = ",".join(f"{name}={value}" for name, value in (SMALL | {"dtype": "float32"}).items())
    command = ["lm_eval", "--model", "vllm", "--model_args", f"pretrained={folder},{model_args}", "--log_samples"]
    command += ["--include_path", str(TASKS_PATH), "--tasks", "mhc_gsm8k", "--output_path", str(tmp_path / "stock")]
    monkeypatch.chdir(data_dir)
    monkeypatch.setattr(sys, "argv", command)
    cli_evaluate()
    [file] = (tmp_path / "stock").rglob("samples_*.jsonl")
    responses = {row["doc_id"]: row["resps"][0][0] for row in map(json.loads, file.read_text().splitlines())}
    # A random model emits incomplete UTF-8. At the end of a text, vLLM holds that back, waiting for more bytes.
    assert responses == {row["id"]: row["response"].rstrip("\ufffd") for row in expected}
    assert all(responses.values())
