"""What the connections compute inside a model, against stock DeepSeek-V3 and DeepSeek-V4's modules."""

import pytest
import torch
from transformers import AutoModelForCausalLM, DeepseekV4Config
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection, DeepseekV4HyperHead

from modeling_mhc import HyperConnection, MHCDeepseekV3Config
from support.kernel_cases import FUSED, device_for, relative_error
from support.small_models import (
    assert_same,
    fresh_model,
    gradients,
    is_connection,
    random_ids,
    stirred_model,
    stock_model,
)


def test_residual_is_stock_deepseek_v3():
    model, ids = fresh_model(hc_kind="residual", q_lora_rank=8, n_group=2), random_ids()
    stock = stock_model(model.config)
    stock.load_state_dict(model.state_dict())
    assert_same(model(ids).logits, stock(ids).logits)
    model.set_hc_backend("reference")  # On this backend the norm matches the stock one bit for bit.
    assert torch.equal(model(ids).logits, stock(ids).logits)
    assert_same(gradients(model, ids), gradients(stock, ids))


@pytest.mark.parametrize("collapse", ["mean", "learned"])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_fresh_mhc_model_gives_the_stock_logits(backend, collapse):
    model = AutoModelForCausalLM.from_config(MHCDeepseekV3Config.from_preset("tiny", hc_collapse=collapse))
    model.set_hc_backend(backend)
    stock, ids = stock_model(model.config), random_ids()
    stock.load_state_dict({name: value for name, value in model.state_dict().items() if not is_connection(name)})
    torch.testing.assert_close(model(ids).logits, stock(ids).logits, atol=1e-3, rtol=0)


def test_streams_start_equal_and_differ_after_20_steps():
    model, ids = fresh_model().train(), random_ids()

    def closest_two_streams():
        streams = model(ids, output_hc_streams=True).hc_streams[-1].detach().movedim(-2, 0).flatten(1)
        return torch.pdist(streams).min() / streams[0].norm()

    assert closest_two_streams() < 1e-5
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(20):
        gradients(model, ids)
        optimizer.step()
    assert closest_two_streams() > 1e-3


def test_initial_values():
    connection = fresh_model().model.layers[2].ffn_hc  # Sublayer 5 reads stream 1.
    comb = [3, -3, -3, -3, -3] * 3 + [3]
    assert connection.base.tolist() == [-3, 3, -3, -3, 0, 0, 0, 0, *comb]
    assert torch.equal(connection.scale, torch.full((3,), 0.01))
    assert torch.equal(connection.fn, torch.zeros(24, 128))


def test_the_decoder_matches_one_built_from_deepseek_v4s_modules():
    sizes = {"hc_mult": 2, "hc_sinkhorn_iters": 3, "hc_eps": 1e-2, "rms_norm_eps": 1e-3}
    decoder, ids = stirred_model(hc_collapse="learned", **sizes).model, random_ids()

    def v4(module_class, ours):
        module = module_class(DeepseekV4Config(hidden_size=32, **sizes))
        module.load_state_dict(ours.state_dict())
        return module

    embeddings = decoder.embed_tokens(ids)
    rotary = decoder.rotary_emb(embeddings, torch.arange(ids.shape[1])[None])
    streams = torch.stack([embeddings] * 2, dim=2)
    for layer in decoder.layers:
        post, comb, hidden = v4(DeepseekV4HyperConnection, layer.attn_hc)(streams)
        streams = (
            comb.mT @ streams
            + post[..., None] * layer.self_attn(layer.input_layernorm(hidden), rotary, None)[0][:, :, None]
        )
        post, comb, hidden = v4(DeepseekV4HyperConnection, layer.ffn_hc)(streams)
        streams = comb.mT @ streams + post[..., None] * layer.mlp(layer.post_attention_layernorm(hidden))[:, :, None]
    assert_same(decoder(ids).last_hidden_state, decoder.norm(v4(DeepseekV4HyperHead, decoder.hc_head)(streams)))


@pytest.mark.parametrize("backend", FUSED)
def test_a_models_gradients_do_not_depend_on_the_backend(backend):
    device = device_for(backend)
    model, ids = stirred_model(num_hidden_layers=2, hc_sinkhorn_iters=3).to(device), random_ids().to(device)
    model.set_hc_backend("reference")
    expected = gradients(model, ids)
    model.set_hc_backend(backend)
    assert_same(gradients(model, ids), expected)


def test_the_backend_comes_from_the_environment_and_is_not_saved(monkeypatch, tmp_path):
    monkeypatch.setenv("MHC_BACKEND", "reference")
    model = fresh_model()
    assert model.model.layers[0].attn_hc.backend == "reference"
    model.save_pretrained(tmp_path)
    monkeypatch.delenv("MHC_BACKEND")
    assert AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[0].attn_hc.backend == "auto"


def test_an_unknown_backend_is_refused(monkeypatch):
    with pytest.raises(ValueError, match="backend must be one of"):
        fresh_model().set_hc_backend("gpu")
    monkeypatch.setenv("MHC_BACKEND", "gpu")
    with pytest.raises(ValueError, match="MHC_BACKEND must be one of"):
        fresh_model()


def test_the_module_starts_as_a_residual_connection_in_any_model():
    connection, branch = HyperConnection(32, 0, num_streams=2), torch.nn.LayerNorm(32)
    hidden = torch.randn(5, 32)
    streams = connection(torch.stack([hidden] * 2, dim=1), branch)
    assert relative_error(streams, torch.stack([hidden + branch(hidden)] * 2, dim=1)) < 1e-5


def test_deep_and_narrow_with_padding_has_finite_gradients():
    model, ids = fresh_model(num_hidden_layers=24, initializer_range=0.006), random_ids()
    ids[:, :4] = 0
    assert all(gradient.isfinite().all() for gradient in gradients(model, ids).values())
