"""The LoRA settings that docs/training.md gives."""

import copy

import pytest
import torch
from peft import PeftModel, get_peft_model

from mhc_training import ExpertBalancer
from support.processes import python_blocks
from support.small_models import assert_same, fresh_model, random_ids


@pytest.mark.parametrize("trains_routers", [False, True])
def test_an_adapter_holds_all_that_training_changed(tmp_path, trains_routers):
    names = {}
    exec(*[block for block in python_blocks("docs/training.md") if "LoraConfig" in block], names)
    names["lora"].modules_to_save += ["gate"] * trains_routers
    base, ids = fresh_model(), random_ids()
    model = get_peft_model(copy.deepcopy(base), names["lora"]).train()
    balancer, optimizer = ExpertBalancer(model, rate=0.1), torch.optim.AdamW(model.parameters(), lr=0.02)
    for _ in range(3):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        balancer.step()
    model.save_pretrained(tmp_path)

    loaded = PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    assert_same(loaded(ids).logits, model.eval()(ids).logits)
    merged = loaded.merge_and_unload().state_dict()
    changed = {name for name, value in base.state_dict().items() if not torch.equal(value, merged[name])}
    for part in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj", "attn_hc.fn", "self_attn.q_proj.weight"):
        assert f"model.layers.1.{part}" in changed
    assert ("model.layers.1.mlp.gate.e_score_correction_bias" in changed) == trains_routers
