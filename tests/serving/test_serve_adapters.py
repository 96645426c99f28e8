"""`mhc serve` answers as PEFT's model does, whether the adapter can be merged or not."""

import pytest
from peft import LoraConfig

from mhc_cli.main import main
from support.adapters import saved_adapter
from support.exports import saved_model
from support.small_models import assert_same, random_ids


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT warns about tied embeddings.
@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["lm_head"]}, {"target_modules": ["o_proj"], "alora_invocation_tokens": [5]}],
    ids=["tied head", "aLoRA"],
)
def test_the_served_model_has_the_adapters_logits(tmp_path, monkeypatch, options):
    base, ids, writers = saved_model(tmp_path / "base", tie_word_embeddings=True), random_ids(), []
    ids[:, 4] = 5
    adapted = saved_adapter(base, tmp_path / "adapter", LoraConfig(task_type="CAUSAL_LM", **options))
    monkeypatch.setattr("mhc_serving.server.build_app", lambda name, writer, **_: writers.append(writer))
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    monkeypatch.setattr("socket.socket.bind", lambda *_: None)
    assert main(["serve", str(tmp_path / "adapter")]) == 0
    assert_same(writers[0].model(input_ids=ids).logits, adapted(input_ids=ids).logits)
