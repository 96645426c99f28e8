"""The plug-in as a user meets it: from the wheel, outside the checkout, and with no flag of ours."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.metadata import entry_points
from pathlib import Path

import openai
import pytest
import torch

from mhc_serving.vllm import plugin, vllm_compat
from support.processes import ROOT, free_port, run_python
from support.runs import byte_tokenizer
from support.stock_models import saved
from support.vllm_engines import LIGHT, by_transformers, on_reference_backend, small_model

OURS = ("modeling_mhc", "mhc_kernels", "mhc_serving.vllm.model", "numba")


@contextmanager
def serving(folder, *flags):
    """With vLLM's own processes and compiler, and only the flags that fit it into a small machine."""
    port, log = free_port(), folder.parent / "server.log"
    command = [Path(sys.executable).with_name("vllm"), "serve", folder.name, "--host", "127.0.0.1", "--port", port]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in LIGHT.items()]
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_ENABLE_V1_MULTIPROCESSING"}
    with log.open("w") as file:
        options = {"cwd": folder.parent, "env": environment, "stdout": file, "stderr": file, "start_new_session": True}
        server = subprocess.Popen([*map(str, command), *flags], **options)
    client, deadline = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none"), time.monotonic() + 900
    try:
        while not _answers(client):
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield client
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(client):
    with suppress(openai.APIConnectionError):
        return client.with_options(max_retries=0).models.list() is not None
    return False


def test_the_openai_client_gets_transformers_answers_from_vllm_serve(tmp_path):
    model, tokenizer = small_model("deepseek_v3", num_hidden_layers=2, vocab_size=257), byte_tokenizer()
    tokenizer.chat_template = "{% for each in messages %}{{ each.content }}{% endfor %}"
    tokenizer.save_pretrained(folder := saved(model, tmp_path / "mine"))
    greedy, prompt = {"model": "mine", "temperature": 0, "max_tokens": 8}, "The state of our Union"
    with serving(folder, "--dtype", "float32") as client:
        plain = client.completions.create(prompt=prompt, logprobs=0, **greedy).choices[0]
        chunks = client.chat.completions.create(messages=[{"role": "user", "content": prompt}], stream=True, **greedy)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    model, replies = on_reference_backend(model), []
    for is_plain in (True, False):
        ids = tokenizer(prompt, add_special_tokens=is_plain, return_tensors="pt").input_ids
        replies.append(model.generate(ids, do_sample=False, max_new_tokens=8)[0].tolist())
    assert [plain.text, streamed] == [tokenizer.decode(reply[-8:]) for reply in replies]
    expected = by_transformers(model, replies[0])[0][-8:].float()
    torch.testing.assert_close(torch.tensor(plain.logprobs.token_logprobs), expected, rtol=0, atol=1e-4)


def test_the_entry_point_is_the_wheels_and_loads_no_model_or_kernel(tmp_path):
    [entry] = entry_points(group="vllm.general_plugins", name="mhc")
    assert entry.load() is plugin.register
    assert not Path(plugin.__file__).is_relative_to(ROOT)
    assert not Path(entry.dist.locate_file("")).is_relative_to(ROOT)

    code = f"""
import json, sys, vllm
vllm.EngineArgs(".")
print(json.dumps([vllm.ModelRegistry.models["MHCLlamaForCausalLM"].class_name, sorted(sys.modules.keys() & {OURS})]))
"""
    assert json.loads(run_python(code, cwd=tmp_path).stdout.splitlines()[-1]) == ["MHCForCausalLM", []]


def test_a_vllm_that_it_does_not_fit_still_starts(monkeypatch, caplog):
    monkeypatch.setattr(plugin.logging.getLogger("mhc_serving"), "propagate", True)
    monkeypatch.delattr(vllm_compat.model_settings, "_FLOAT16_NOT_SUPPORTED_MODELS")
    plugin.register()
    assert "vLLM cannot serve mHC models" in caplog.text
    assert "_FLOAT16_NOT_SUPPORTED_MODELS" in caplog.text


@pytest.mark.slow
def test_a_kind_that_is_saved_with_its_source_runs_when_it_is_trusted(tmp_path):
    example = (ROOT / "examples/orthogonal.py").read_text()
    (tmp_path / "orthogonal.py").write_text(example.replace('("orthogonal")', '("orthogonal", include_source=True)'))
    code = """
import orthogonal
from support.stock_models import saved
from support.vllm_engines import by_transformers, small_model
model = small_model("llama", hc_kind="orthogonal")
saved(model, "mine")
print(by_transformers(model, [5, 6, 7, 8])[0].tolist())
"""
    expected = json.loads(run_python(code, cwd=tmp_path).stdout.splitlines()[-1])
    with serving(tmp_path / "mine", "--dtype", "float32", "--enforce-eager", "--trust-remote-code") as client:
        reply = client.completions.create(model="mine", prompt=[5, 6, 7, 8], max_tokens=0, echo=True, logprobs=0)
    assert reply.choices[0].logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
