"""The newer kinds against an oracle or their definition in float64, and maps that are static or fixed."""

import itertools

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from transformers import AutoModel, AutoModelForCausalLM

from mhc_configuration.kinds import KINDS
from mhc_kernels import reference
from modeling_mhc import MHCDeepseekV3ForCausalLM, add_hyper_connections, check_connection
from support.kernel_cases import TOLERANCE, relative_error
from support.small_models import assert_same, fresh_model, gradients, random_ids, small_config, stirred_model
from support.stock_models import saved, stock


def branches(decoder, x):
    """Each sublayer's connection, and its function with its pre-norm."""
    positions = decoder.rotary_emb(x, torch.arange(x.shape[1])[None])
    for layer in decoder.layers:
        yield (
            layer.attn_hc,
            lambda h, layer=layer: layer.self_attn(
                layer.input_layernorm(h), position_embeddings=positions, attention_mask=None
            )[0],
        )
        yield layer.ffn_hc, lambda h, layer=layer: layer.mlp(layer.post_attention_layernorm(h))


def by_definition(kind, **fields):
    """A float64 decoder's result, the decoder, and its embeddings.

    In float32, nine layers round by as much as the tolerance. `test_seam.py` compares float32 with float64.
    """
    decoder, ids = stirred_model(AutoModel, hc_kind=kind, first_k_dense_replace=99, **fields).double(), random_ids()
    return decoder(ids).last_hidden_state, decoder, decoder.embed_tokens(ids)


def test_gated_is_qwens():
    qwen = pytest.importorskip("transformers.models.qwen4.modeling_qwen4")
    actual, decoder, x = by_definition("gated")
    config = qwen.Qwen4TextConfig(hidden_size=32, hc_count=4, hc_lowrank=4, rms_norm_eps=1e-20)

    def oracle(reader, inject=None):
        module = qwen.Qwen4TextGatedResidual(config, use_combine=inject is not None).double()
        for weight, ours in zip(module.parameters(), (reader.gain, reader.down, reader.up, inject), strict=False):
            weight.data = ours.data
        return module

    streams = x.repeat(1, 1, 4)
    for connection, branch in branches(decoder, x):
        hidden, _, post = oracle(connection.reader, connection.inject)(streams)
        streams = streams + (post.unsqueeze(-1) * branch(hidden).unsqueeze(-2)).flatten(-2)
    assert_same(actual, decoder.norm(oracle(decoder.hc_head)(streams)))
    assert not any("layernorm" in name and "kv_a" not in name for name in decoder.state_dict())


@pytest.mark.parametrize(("layers", "block"), [(3, 2), (9, 4)])
def test_depth_attention_follows_its_definition(layers, block):
    actual, decoder, x = by_definition("depth_attention", num_hidden_layers=layers)
    outputs = []

    def attend(query):
        values = torch.stack([x, *(sum(outputs[start : start + block]) for start in range(0, len(outputs), block))])
        scores = (values / values.square().mean(-1, keepdim=True).sqrt()) @ query.weight
        return (scores.softmax(0).unsqueeze(-1) * values).sum(0)

    for connection, branch in branches(decoder, x):
        outputs.append(branch(attend(connection.query)))
    assert_same(actual, decoder.norm(attend(decoder.hc_head)))


def test_single_pass_reads_with_the_pre_before_it():
    actual, decoder, x = by_definition("single_pass")
    streams, pre = torch.stack([x] * 4, dim=-2), torch.eye(4)[0].double()
    for connection, branch in branches(decoder, x):
        maps = reference.compute_maps(streams, connection.fn, connection.base, connection.scale, connection.settings)
        output = branch((pre.unsqueeze(-1) * streams).sum(-2))
        pre, post, comb = reference.split_maps(maps, 4)
        streams = comb.mT @ streams + post.unsqueeze(-1) * output.unsqueeze(-2)
    assert_same(actual, decoder.norm((pre.unsqueeze(-1) * streams).sum(-2)))


def test_embedding_skip_follows_its_definition():
    actual, decoder, embeddings = by_definition("embedding_skip")
    x = embeddings
    for connection, branch in branches(decoder, x):
        a, b = (weight.item() for weight in connection.parameters())
        x = a * x + b * embeddings
        x = x + branch(x)
    assert_same(actual, decoder.norm(x))


@pytest.mark.parametrize("kind", list(KINDS))
def test_our_kinds_pass_the_check_that_users_get(kind):
    check_connection(kind)


@pytest.mark.parametrize("kind", ["single_pass", "gated", "depth_attention"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "olmo2"])
def test_in_other_families(tmp_path, kind, family):
    config = type(add_hyper_connections(stock(family)).config)(
        **stock(family).config.to_diff_dict() | {"hc_kind": kind}
    )
    model, ids = AutoModelForCausalLM.from_config(config).eval(), random_ids()
    assert len(gradients(model, ids)) == len(list(model.parameters()))
    output = model(ids, output_hidden_states=True)
    assert {state.shape for state in output.hidden_states} == {(*ids.shape, config.hidden_size)}
    assert_same(AutoModelForCausalLM.from_pretrained(saved(model, tmp_path))(ids).logits, output.logits)


@pytest.mark.parametrize(
    "fields",
    [
        *({"hc_kind": kind} for kind in ("single_pass", "kronecker", "embedding_skip")),
        {"hc_kind": "hc", "hc_pre": "fixed"},
        {"hc_res": "fixed"},
    ],
)
def test_an_upgrade_keeps_the_logits(fields):
    model, ids = stock("olmo2"), random_ids()
    expected = model(ids).logits
    assert_same(add_hyper_connections(model, **fields)(ids).logits, expected)


@pytest.mark.parametrize("kind", ["gated", "depth_attention"])
def test_an_upgrade_that_would_change_the_logits_is_refused(tmp_path, refusal, kind):
    with pytest.raises(ValueError, match=f"cannot be upgraded to hc_kind '{kind}'"):
        add_hyper_connections(model := stock("llama"), hc_kind=kind)
    assert "cannot be upgraded" in refusal(
        "upgrade", saved(model, tmp_path / "a"), "--hc-kind", kind, "--output-dir", tmp_path / "b"
    )
    with pytest.raises(ValueError, match="cannot be upgraded"):
        MHCDeepseekV3ForCausalLM.from_pretrained(saved(stock("deepseek_v3"), tmp_path / "c"), hc_kind=kind)


MODES = [*itertools.permutations(["dynamic", "static", "fixed"]), ("fixed",) * 3]


@pytest.mark.parametrize("kind", ["mhc", "hc", "kronecker"])
@pytest.mark.parametrize("modes", MODES, ids="-".join)
def test_a_map_is_dynamic_static_or_fixed(kind, modes):
    model = stirred_model(
        hc_kind=kind,
        num_hidden_layers=2,
        first_k_dense_replace=2,
        **dict(zip(("hc_pre", "hc_post", "hc_res"), modes, strict=True)),
    )
    with torch.profiler.profile() as recording:
        maps = model(random_ids(), output_hc_maps=True).hc_maps[2]
    assert "_Step" in {event.name for event in recording.events()}
    for values, mode, fixed in zip(maps, modes, (torch.full([4], 0.25), torch.ones(4), torch.eye(4)), strict=True):
        assert torch.equal(values, values[:1, :1].expand_as(values)) == (mode != "dynamic")
        assert torch.allclose(values, fixed) == (mode == "fixed")
    actual = gradients(model, ids := random_ids())
    model.set_hc_backend("reference")
    actual, expected = (parameters_to_vector(each.values()) for each in (actual, gradients(model.double(), ids)))
    # The error grows through two layers of perturbed weights.
    assert relative_error(actual, expected) < 10 * TOLERANCE[torch.float32]


def test_only_what_is_learned_has_parameters():
    connection = fresh_model(hc_pre="fixed", hc_post="static").model.layers[0].attn_hc
    assert (connection.fn.shape, connection.base.shape) == ((16, 4 * 32), (4 + 16,))


def test_h_res_alone_tells_the_streams_apart():
    model = fresh_model(hc_kind="hc", hc_pre="fixed", hc_post="fixed")
    rows = gradients(model, random_ids())["model.layers.1.attn_hc.base"].view(4, 4)
    assert (rows - rows[0]).abs().max() > 1e-3 * rows.abs().max()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"hc_pre": "frozen"}, "hc_pre must be dynamic, static or fixed"),
        ({"hc_kind": "gated", "hc_res": "fixed"}, "which has no such map"),
        ({"hc_kind": "kronecker", "hc_mult": 3}, "one of 1, 2, 4, 8 for kronecker"),
        ({"hc_kind": "single_pass", "hc_collapse": "learned"}, "supports no other way to collapse its state"),
    ],
)
def test_what_a_kind_lacks_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        small_config(**fields)
