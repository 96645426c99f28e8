"""The code that a checkpoint carries, in processes that cannot import our packages."""

import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from mhc_configuration.remote_code.bundling import bundle
from modeling_mhc import add_hyper_connections
from support.kernel_cases import needs_triton
from support.processes import run, run_python, without
from support.small_models import assert_same, gradients, random_ids, stirred_model
from support.stock_models import stir, stock


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_every_auto_class_loads_it_and_it_saves_the_same_again(tmp_path):
    models = {kind: stirred_model(hc_kind=kind, hc_collapse="learned") for kind in ("mhc", "hc", "lite")}
    kinds = "gated", "depth_attention", "single_pass", "kronecker", "embedding_skip"
    models |= {kind: stirred_model(hc_kind=kind) for kind in kinds}
    models["mtp"] = stirred_model(num_mtp_layers=1)
    models["upgrade"], ids = stir(add_hyper_connections(stock("qwen3_moe"))), random_ids()
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        model.set_hc_backend("reference")  # The subprocess has no Numba, so it uses this backend too.
    code = f"""
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
ids, trust, results = torch.tensor({ids.tolist()}), dict(trust_remote_code=True), dict()
assert AutoModelForSequenceClassification.from_pretrained("mhc", **trust)(ids[:1]).logits.shape == (1, 2)
for name in {list(models)}:
    assert AutoConfig.from_pretrained(name, **trust).hc_mult == 4
    AutoModelForCausalLM.from_pretrained(name, **trust).save_pretrained("again/" + name)
    model = AutoModelForCausalLM.from_pretrained("again/" + name, **trust)
    results[name] = model(ids).logits, AutoModel.from_pretrained(name, **trust)(ids).last_hidden_state
model = AutoModelForCausalLM.from_pretrained("mtp", **trust)
assert torch.equal(*(model.generate(ids[:1], max_new_tokens=4, use_mtp=each) for each in (True, False)))
torch.save(results, "results.pt")
"""
    run_python(without("numba", "triton", "accelerate", "peft") + code, cwd=tmp_path)
    expected = {name: (model(ids).logits, model.model(ids).last_hidden_state) for name, model in models.items()}
    assert_same(torch.load(tmp_path / "results.pt"), expected)
    for name in models:
        assert contents(tmp_path / "again" / name) == contents(tmp_path / name)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=needs_triton)])
@pytest.mark.slow
def test_it_runs_the_fused_kernels(tmp_path, backend):
    model, ids = stirred_model(num_hidden_layers=1, hc_mult=2, hc_sinkhorn_iters=2), random_ids()
    model.save_pretrained(tmp_path)
    code = f"""
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(".", trust_remote_code=True)
model.set_hc_backend({backend!r})
ids = torch.tensor({ids.tolist()})
model(ids, labels=ids).loss.backward()
torch.save({{name: parameter.grad for name, parameter in model.named_parameters()}}, "gradients.pt")
"""
    run_python(without() + code, cwd=tmp_path, TRITON_INTERPRET=1)
    model.set_hc_backend("reference")
    assert_same(torch.load(tmp_path / "gradients.pt"), gradients(model, ids))


def test_no_name_is_left_undefined(tmp_path):
    for name, source in bundle().items():
        (tmp_path / name).write_text(source)
    assert run(sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821,F823", tmp_path).returncode == 0


def test_with_the_package_imported_no_remote_code_runs(tmp_path):
    stirred_model().save_pretrained(tmp_path)
    for path in tmp_path.glob("*.py"):
        path.write_text("raise SystemExit('it ran')")
    assert (
        type(AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)).__module__ == "modeling_mhc.model"
    )
