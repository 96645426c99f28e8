"""What works for stock DeepSeek-V3 works here."""

import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, DynamicCache, pipeline

from modeling_mhc.hf_compat import CACHE, enable_checkpointing
from support.kernel_cases import relative_error
from support.runs import byte_tokenizer
from support.small_models import assert_same, gradients, random_ids, stirred_model

both_attentions = pytest.mark.parametrize("attention", ["eager", "sdpa"])


@pytest.fixture
def model():
    return stirred_model()


@pytest.fixture
def ids():
    return random_ids()


def test_eager_and_sdpa_attention_agree(model, ids):
    assert model.config._attn_implementation == "sdpa"
    expected = model(ids).logits
    model.set_attn_implementation("eager")
    assert model.config._attn_implementation == "eager"
    assert_same(model(ids).logits, expected)


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
def test_each_experts_implementation(model, ids, experts):
    expected = gradients(model, ids)
    model.set_experts_implementation(experts)
    assert model.config._experts_implementation == experts
    assert_same(gradients(model, ids), expected)


@both_attentions
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_nothing(model, ids, side, attention):
    model.set_attn_implementation(attention)
    real = slice(5, None) if side == "left" else slice(None, 7)
    mask = torch.ones_like(ids)
    mask[0] = 0
    mask[0, real] = 1
    assert_same(model(ids, attention_mask=mask).logits[:1, real], model(ids[:1, real]).logits)


@both_attentions
def test_packed_sequences_do_not_see_each_other(model, ids, attention):
    model.set_attn_implementation(attention)
    packed = model(ids.view(1, -1), position_ids=torch.arange(12).repeat(2)[None], use_cache=False)
    assert_same(packed.logits.view(2, 12, -1), model(ids).logits)


@pytest.mark.filterwarnings("ignore:.*past_key_values")
@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
def test_a_cache_gives_the_full_passs_logits(model, ids, keyword):
    cache = {keyword: DynamicCache(config=model.config)}
    pieces = [model(piece, **cache).logits for piece in ids.split([8, 1, 3], dim=1)]
    assert_same(torch.cat(pieces, dim=1), model(ids).logits)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_does_not_depend_on_the_cache(model, ids, cache, beams):
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    options = {"attention_mask": mask, "max_new_tokens": 6, "num_beams": beams, "pad_token_id": 0}
    expected = model.generate(ids, use_cache=False, **options)
    assert expected.shape == (2, 18)
    assert torch.equal(model.generate(ids, cache_implementation=cache, **options), expected)


def test_embeddings_in_place_of_ids(model, ids):
    logits = model(inputs_embeds=model.get_input_embeddings()(ids), logits_to_keep=2).logits
    assert_same(logits, model(ids).logits[:, -2:])
    with pytest.raises(ValueError, match="either input_ids or inputs_embeds"):
        model()


def test_pipelines(tmp_path):
    tokenizer = byte_tokenizer()
    model = stirred_model(vocab_size=257)
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path)
    options = {"max_new_tokens": 4, "do_sample": False}
    expected = tokenizer.decode(model.generate(**tokenizer("We", return_tensors="pt"), **options)[0])
    generator = pipeline("text-generation", str(tmp_path), device="cpu")
    assert generator("We", **options) == [{"generated_text": expected}]
    assert pipeline("text-classification", str(tmp_path), device="cpu")("We")[0]["label"] in ("LABEL_0", "LABEL_1")


def test_sequence_classification_pools_the_last_real_token(ids):
    model = stirred_model(AutoModelForSequenceClassification, num_labels=3, pad_token_id=0)
    ids[0, 7:] = 0
    labels = torch.tensor([2, 0])
    output = model(ids, attention_mask=ids != 0, labels=labels)
    assert_same(output.logits[0], model.score(model.model(ids[:1, :7]).last_hidden_state[0, -1]))
    assert_same(output.loss, torch.nn.functional.cross_entropy(output.logits, labels))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(model, ids, reentrant):
    expected, calls = gradients(model.train(), ids), []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    enable_checkpointing(model, {"use_reentrant": reentrant})
    assert_same(gradients(model, ids), expected)
    assert len(calls) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_device_map_with_disk_offload(ids, tmp_path, dtype):
    stirred_model(hc_collapse="learned").save_pretrained(tmp_path)
    on_disk = ["model.layers.1", "model.layers.2", "model.hc_head"]
    in_memory = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    device_map = dict.fromkeys(on_disk, "disk") | dict.fromkeys(in_memory, "cpu")
    offloaded = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=dtype, device_map=device_map, offload_folder=tmp_path / "offload"
    )
    assert offloaded.model.layers[1].attn_hc.fn.is_meta
    whole = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    with torch.no_grad():
        actual, expected = (each(ids, output_hc_maps=True) for each in (offloaded, whole))
    assert_same((actual.logits, actual.hc_maps), (expected.logits, expected.hc_maps))


@pytest.mark.parametrize("mode", ["weights", "autocast"])
def test_bf16(ids, mode):
    model = stirred_model(num_experts_per_tok=4)  # With every expert chosen, rounding cannot flip a route.
    expected = model(ids).logits
    with torch.autocast("cpu", enabled=mode == "autocast"):
        output = (model.bfloat16() if mode == "weights" else model)(ids, labels=ids, output_hc_maps=True)
    output.loss.backward()
    assert (output.logits.dtype, output.hc_maps[0].res.dtype) == (torch.bfloat16, torch.float32)
    assert relative_error(output.logits, expected) < 5e-2
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("backend", "compiler"), [pytest.param("cpu", "inductor", marks=pytest.mark.slow), ("reference", "aot_eager")]
)
def test_torch_compile_makes_one_graph(ids, backend, compiler):
    if compiler == "inductor" and not shutil.which("g++"):
        pytest.skip("Inductor needs a C++ compiler")
    torch.compiler.reset()
    model = stirred_model(num_hidden_layers=2, hc_sinkhorn_iters=2, hc_collapse="learned").train()
    model.set_hc_backend(backend)
    if CACHE != "cache":  # Transformers 5.17 cannot compile its own default experts on a CPU.
        model.set_experts_implementation("batched_mm")
    expected = gradients(model, ids)
    model.compile(fullgraph=True, backend=compiler)
    assert_same(gradients(model, ids), expected)


def test_resizing_and_tying_the_embeddings():
    model = stirred_model(tie_word_embeddings=True)
    model.resize_token_embeddings(100, mean_resizing=False)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model(torch.tensor([[99]])).logits.shape == (1, 1, 100)
