"""Exported files in the real llama.cpp."""

import importlib
import json

import pytest
import sentencepiece
import torch
from gguf import GGUFWriter
from tokenizers import AddedToken, Regex, Tokenizer, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

from mhc_serving.export.gguf_tokenizer import add_tokenizer
from mhc_serving.export.token_drift import trial_texts
from modeling_mhc.io.loading import load_config, load_model, load_tokenizer
from support.exports import CORPUS, THEIR_ORDER, export, llama_tokenizer, saved_model, small_tokenizer
from support.small_models import random_ids
from support.xing import AWKWARD_TEXTS, float64_logits, sentencepiece_model, write_xing

pytestmark = pytest.mark.llama_cpp
_F32 = 0  # This is ggml's id for float32. The key-value cache is float16 by default.


def llama(file, **options):
    options |= {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "type_k": _F32, "type_v": _F32, "verbose": False}
    return importlib.import_module("llama_cpp").Llama(str(file), logits_all=True, **options)


def logits_in(file, ids):
    model = llama(file)
    model.eval(ids[0, :-4].tolist())
    for token in ids[0, -4:].tolist():  # Feed the last tokens one at a time, as in decoding.
        model.eval([token])
    return torch.tensor(model.scores[None, : ids.shape[1]])


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"q_lora_rank": 8, "tie_word_embeddings": True, "n_shared_experts": 2, "norm_topk_prob": False},
        {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0, "hc_sinkhorn_iters": 2},
        {"first_k_dense_replace": 9, "rope_theta": 100.0},
        {"num_mtp_layers": 1, "mtp_form": "plain"},
        {"num_mtp_layers": 1},
    ],
    ids=["plain", "compressed queries", "groups", "dense", "with a block", "without its block"],
)
def test_the_logits_are_ours(tmp_path, fields):
    folder, ids = saved_model(tmp_path / "model", **THEIR_ORDER, **fields), random_ids(1, 24)
    expected = load_model(str(folder))(ids).logits
    torch.testing.assert_close(logits_in(export(folder, "gguf"), ids), expected, rtol=0, atol=5e-4)


def test_xing_with_yarn_gives_the_logits_of_its_definition(tmp_path):
    folder, ids = write_xing(tmp_path / "xing", mixing_std=1.0), random_ids(1, 64)
    # The drift is in the tokenizer, which puts no space after an added token.
    file = export(folder, "gguf", "--allow-drift")
    torch.testing.assert_close(logits_in(file, ids), float64_logits(folder, ids), rtol=0, atol=5e-4)


@pytest.mark.parametrize(("dtype", "error"), [("float16", 3e-3), ("bfloat16", 3e-2), ("q8_0", 3e-2)])
def test_smaller_types_are_close(tmp_path, dtype, error):
    # Every expert is active, since rounding could otherwise change the routing.
    folder, ids = saved_model(tmp_path / "model", **THEIR_ORDER, num_experts_per_tok=4), random_ids(1, 24)
    expected = load_model(str(folder))(ids).logits
    assert (logits_in(export(folder, "gguf", "--dtype", dtype), ids) - expected).norm() / expected.norm() < error


def _split_by(*patterns):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return [*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]


def tokenizer_named(name, folder):
    from mhc_serving.export.gguf_tokenizer import _DEEPSEEK_V3, _WORDS

    if name == "sentencepiece":
        (write_xing(folder) / "tokenizer.model").write_bytes(sentencepiece_model())
        return load_tokenizer(str(folder))
    steps = {
        "gpt-2": [pre_tokenizers.ByteLevel(add_prefix_space=False)],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)],
        "llama-bpe": _split_by(_WORDS % r"\p{N}{1,3}"),
        "qwen2": _split_by(_WORDS % r"\p{N}"),
        "deepseek-v3": _split_by(*_DEEPSEEK_V3),
    }
    # This tokenizer's merges cross every boundary, so that a wrong split changes the ids.
    tokenizer = small_tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    described = json.loads(tokenizer.train_new_from_iterator(CORPUS, 400).backend_tokenizer.to_str())
    described["model"]["ignore_merges"] = name == "llama-bpe"
    backend = Tokenizer.from_str(json.dumps(described))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps[name])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=tokenizer.eos_token)


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "qwen2", "deepseek-v3", "sentencepiece"])
def test_the_token_ids_are_ours(tmp_path, name):
    tokenizer = tokenizer_named(name, tmp_path / "tokenizer")
    model = llama(export(saved_model(tmp_path / "model", tokenizer), "gguf", "--allow-drift"), vocab_only=True)
    for text in [*AWKWARD_TEXTS, f"one{tokenizer.eos_token}two"]:
        assert model.tokenize(text.encode(), special=True) == tokenizer(text).input_ids, text


@pytest.mark.parametrize("name", ["gpt-2", "qwen2", "sentencepiece"])
def test_the_export_foresees_llama_cpps_ids_where_they_are_not_ours(tmp_path, name):
    tokenizer = tokenizer_named(name, tmp_path / "tokenizer")
    tokenizer.add_tokens([AddedToken("<x>", rstrip=True), AddedToken("<y>", lstrip=True, special=True)])
    folder = saved_model(tmp_path / "model", tokenizer, vocab_size=420)
    model, config = llama(export(folder, "gguf", "--allow-drift"), vocab_only=True), load_config(str(folder))
    twin = add_tokenizer(GGUFWriter(None, "xing4_0"), tokenizer, config, config)
    texts = list(trial_texts(tokenizer, "\n".join(CORPUS[:9])))
    theirs = [model.tokenize(text.encode(), special=True) for text in texts]
    assert [twin.encode(text).ids for text in texts] == theirs != tokenizer(texts).input_ids


def test_llamas_tokenizer_gives_sentencepieces_own_ids(tmp_path):
    tokenizer = llama_tokenizer(tmp_path / "tokenizer")
    model = llama(export(saved_model(tmp_path / "model", tokenizer), "gguf"), vocab_only=True)
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer/tokenizer.model"))
    for text in filter(None, [*AWKWARD_TEXTS, " the union"]):
        assert model.tokenize(text.encode()) == original.encode(text, add_bos=True), text
        assert (model.tokenize(text.encode()) == tokenizer(text).input_ids) != text.startswith(" "), text


def test_a_head_that_the_config_calls_tied_is_kept(tmp_path):
    folder, ids = saved_model(tmp_path / "model"), random_ids(1, 24)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    expected = load_model(str(folder))(ids).logits
    torch.testing.assert_close(logits_in(export(folder, "gguf"), ids), expected, rtol=0, atol=5e-4)


def test_it_stops_on_every_end_token(tmp_path):
    folder = saved_model(tmp_path / "model")
    GenerationConfig(eos_token_id=[2, 299]).save_pretrained(folder)
    model, library = llama(export(folder, "gguf"), vocab_only=True), importlib.import_module("llama_cpp")
    vocabulary = library.llama_model_get_vocab(model.model)
    assert [token for token in range(400) if library.llama_vocab_is_eog(vocabulary, token)] == [0, 2, 299]


def test_a_chat_uses_the_template(tmp_path):
    folder, messages = saved_model(tmp_path / "model", **THEIR_ORDER), [{"role": "user", "content": "the union"}]
    reply = llama(export(folder, "gguf")).create_chat_completion(messages, max_tokens=2, temperature=0)
    assert reply["usage"]["prompt_tokens"] == len(small_tokenizer().apply_chat_template(messages)["input_ids"])
