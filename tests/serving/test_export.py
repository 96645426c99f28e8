"""`mhc export`, as far as it can be checked without llama.cpp."""

import re
import shlex

import pytest
import torch
from gguf import GGUFReader, dequantize
from peft import get_peft_model
from tokenizers import AddedToken, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing
from transformers import GenerationConfig

from mhc_cli.main import main
from mhc_training import lora_config
from modeling_mhc import add_hyper_connections
from modeling_mhc.io.loading import load_model
from support.exports import CHAT_TEMPLATE, THEIR_ORDER, export, llama_tokenizer, saved_model, small_tokenizer
from support.runs import sentences, snapshot, train, weights, write_json_lines
from support.small_models import PAPERS_FORM, assert_same, random_ids
from support.stock_models import saved, stock
from support.xing import float64_logits, write_xing


def tensors_of(file):
    return {each.name: each for each in GGUFReader(file).tensors}


@pytest.mark.parametrize("fields", [{}, {"tie_word_embeddings": True, "q_lora_rank": 8}], ids=["plain", "tied"])
def test_a_round_trip_through_xing_keeps_every_weight(tmp_path, fields):
    original = load_model(str(saved_model(tmp_path / "model", **fields))).state_dict()
    returned = load_model(str(export(tmp_path / "model", "xing4_0"))).state_dict()
    torch.testing.assert_close(returned, original, rtol=0, atol=0)


def test_a_xing_folder_has_the_models_own_tokenizer(tmp_path):
    folder = saved_model(tmp_path / "model")
    assert (export(folder, "xing4_0") / "tokenizer.json").read_text() == (folder / "tokenizer.json").read_text()


def test_an_imported_xing_is_exported_as_it_was(tmp_path, capsys):
    xing = write_xing(tmp_path / "xing")
    load_model(str(xing)).save_pretrained(ours := saved_model(tmp_path / "ours"))
    expected = weights(xing)
    for folder in (xing, ours):
        torch.testing.assert_close(weights(export(folder, "xing4_0")), expected, rtol=0, atol=0)
        assert "gives the same logits" in capsys.readouterr().out
    ids = random_ids()
    assert torch.equal(float64_logits(tmp_path / "ours-xing4_0", ids), float64_logits(xing, ids))


def test_their_order_exports_exactly(tmp_path, capsys):
    folder, ids = saved_model(tmp_path / "model", **THEIR_ORDER), random_ids()
    assert_same(float64_logits(export(folder, "xing4_0"), ids), load_model(str(folder))(ids).logits)
    assert "gives the same logits.\nSaved" in capsys.readouterr().out


def test_an_export_that_moves_the_logits_is_refused_with_a_line_that_adapts_it(tmp_path, capsys, monkeypatch, refusal):
    monkeypatch.setattr(
        "mhc_training.data.sources.StateOfTheUnion.documents", lambda self: ["In 1801 the union is free."]
    )
    folder = saved_model(tmp_path / "my model", hc_sinkhorn_iters=2, **PAPERS_FORM)
    message = refusal("export", folder, "--format", "gguf", "--output-dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()

    ids = small_tokenizer()("In 1801 the union is free.", return_tensors="pt").input_ids
    exported = export(folder, "xing4_0", "--allow-drift")
    drift = (float64_logits(exported, ids) - load_model(str(folder))(ids).logits).abs().max().item()
    assert drift > 1e-2
    for printed in (message, capsys.readouterr().out):
        assert float(re.search(r"and (\S+) at most", printed)[1]) == pytest.approx(drift, rel=0.05)

    monkeypatch.chdir(tmp_path)
    line = message.split("`")[1].replace("TEXT", str(write_json_lines(tmp_path / "text.jsonl", sentences(100))))
    assert main([*shlex.split(line)[1:], "--sequence-length", "16", "--global-batch-size", "1"]) == 0
    export(tmp_path / "NEW", "gguf")


def test_a_model_that_was_trained_with_no_flag_exports(tmp_path, capsys):
    run = train(tmp_path, learning_rate=0.03)
    export(run, "xing4_0"), export(run, "gguf")
    assert capsys.readouterr().out.count("Saved to") == 2


def special_ids(file):
    fields = GGUFReader(file).fields
    return {key[15:18]: field.contents() for key, field in fields.items() if key.endswith("_token_id")}


def test_every_end_token_is_kept_and_a_missing_start_token_is_the_configs(tmp_path, refusal):
    tokenizer = small_tokenizer()
    tokenizer.bos_token = None
    folder = saved_model(tmp_path / "model", tokenizer, bos_token_id=7)
    GenerationConfig(eos_token_id=[2, 299]).save_pretrained(folder)
    assert special_ids(export(folder, "gguf")) == {"bos": 7, "eos": 0, "eot": 2, "eom": 299, "pad": 0}
    GenerationConfig(eos_token_id=[2, 3, 299]).save_pretrained(folder)
    assert "GGUF holds 3 end tokens" in refusal("export", folder, "--format", "gguf", "--output-dir", tmp_path / "out")


@pytest.mark.parametrize(
    "change",
    [
        lambda backend: backend.add_tokens([AddedToken("<x>", rstrip=True)]),
        lambda backend: backend.add_tokens([AddedToken("<x>", lstrip=True)]),
        lambda backend: backend.add_tokens([AddedToken("xyz", single_word=True)]),
        lambda backend: setattr(backend, "normalizer", normalizers.NFC()),
        lambda backend: setattr(backend.model, "end_of_word_suffix", "e"),
        lambda backend: setattr(backend, "post_processor", TemplateProcessing("a $A", special_tokens=[("a", 5)])),
    ],
    ids=["rstrip", "lstrip", "single_word", "NFC", "suffix", "opening"],
)
def test_other_token_ids_are_found_by_tokenising(tmp_path, refusal, capsys, change):
    change((tokenizer := small_tokenizer()).backend_tokenizer)
    folder = saved_model(tmp_path / "model", tokenizer)
    assert "other token ids" in refusal("export", folder, "--format", "gguf", "--output-dir", tmp_path / "out")
    export(folder, "gguf", "--allow-drift")
    assert "other token ids" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("dtype", "kind", "error"), [("float16", "F16", 2e-4), ("bfloat16", "BF16", 2e-3), ("q8_0", "Q8_0", 2e-3)]
)
def test_connections_routers_and_norms_stay_float32(tmp_path, dtype, kind, error):
    folder = saved_model(tmp_path / "model")
    tensors = tensors_of(file := export(folder, "gguf", "--dtype", dtype))
    assert file.name == f"model-{kind}.gguf"
    for name, tensor in tensors.items():
        is_kept = re.search("hc_|gate_inp|probs_b|norm", name)
        is_narrow = dtype == "q8_0" and tensor.shape[0] % 32
        assert tensor.tensor_type.name == ("F32" if is_kept else "F16" if is_narrow else kind), name
    output = torch.tensor(dequantize(tensors["output.weight"].data, tensors["output.weight"].tensor_type))
    torch.testing.assert_close(output, weights(folder)["lm_head.weight"], rtol=0, atol=error)
    assert GGUFReader(file).get_field("tokenizer.chat_template").contents() == CHAT_TEMPLATE


def test_a_xing_folder_in_bf16_keeps_its_connections_and_routers(tmp_path):
    found = weights(export(saved_model(tmp_path / "model"), "xing4_0", "--dtype", "bfloat16"))
    for name, tensor in found.items():
        assert tensor.dtype == (torch.float32 if "_hc." in name or ".gate." in name else torch.bfloat16), name


def test_an_adapter_is_merged(tmp_path):
    base, ids = load_model(str(saved_model(tmp_path / "model", **THEIR_ORDER))), random_ids()
    before = base(ids).logits
    adapted = get_peft_model(base, lora_config(base))
    for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
        weight.data += 0.03 * torch.randn_like(weight)
    adapted.save_pretrained(tmp_path / "adapter")
    expected = adapted.eval()(ids).logits
    assert (expected - before).abs().max() > 0.1
    assert_same(float64_logits(export(tmp_path / "adapter", "xing4_0"), ids), expected)


@pytest.mark.parametrize(
    ("target", "fields", "reason"),
    [
        ("gguf", {"hc_mult": 2}, "hc_mult is 2"),
        ("xing4_0", {"hc_kind": "lite"}, "hc_kind is 'lite'"),
        ("gguf", {"hc_collapse": "learned"}, "hc_collapse is 'learned'"),
        ("xing4_0", {"rope_interleave": False}, "rope_interleave is False"),
        ("gguf", {"attention_bias": True}, "attention_bias is True"),
        ("gguf", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "plain RoPE"),
        ("gguf", {"vocab_size": 300}, "380 tokens, but the model's vocabulary has only 300"),
        ("xing4_0", None, "this model is mhc_llama"),
    ],
)
def test_what_the_format_cannot_hold_is_refused_before_any_write(tmp_path, refusal, target, fields, reason):
    folder = tmp_path / "model"
    saved_model(folder, **fields) if fields else saved(add_hyper_connections(stock("llama")), folder)
    assert reason in refusal("export", folder, "--format", target, "--output-dir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("part", "step", "reason"),
    [
        ("normalizer", normalizers.Lowercase(), "Lowercase"),
        ("pre_tokenizer", pre_tokenizers.Whitespace(), "other rules"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_not_match_is_refused(tmp_path, refusal, part, step, reason):
    setattr((tokenizer := small_tokenizer()).backend_tokenizer, part, step)
    folder = saved_model(tmp_path / "model", tokenizer)
    assert reason in refusal("export", folder, "--format", "gguf", "--output-dir", tmp_path / "out")


def test_no_file_of_the_users_is_lost(tmp_path, refusal):
    folder, other = saved_model(tmp_path / "model"), saved_model(tmp_path / "other")
    (other / "model-F32.gguf").write_text("mine")
    before = snapshot(tmp_path)
    assert "own folder" in refusal("export", folder, "--format", "xing4_0", "--output-dir", folder)
    assert "holds config.json" in refusal("export", folder, "--format", "xing4_0", "--output-dir", other)
    assert "holds model-F32.gguf" in refusal("export", folder, "--format", "gguf", "--output-dir", other)
    assert "is for --format gguf" in refusal(
        "export", folder, "--format=xing4_0", "--dtype=q8_0", "--output-dir", other
    )
    assert snapshot(tmp_path) == before


def test_an_overflow_leaves_no_file(tmp_path, refusal):
    model = load_model(str(folder := saved_model(tmp_path / "model")))
    model.lm_head.weight.data[0, 0] = -1e5
    model.save_pretrained(folder)
    flags = "--format", "gguf", "--dtype", "float16", "--allow-drift"
    message = refusal("export", folder, *flags, "--output-dir", tmp_path / "out")
    assert "lm_head.weight holds 1e+05" in message
    assert not list(tmp_path.rglob("*.gguf"))


def test_the_drift_of_quantisation_is_that_of_the_files_weights(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("mhc_training.data.sources.StateOfTheUnion.documents", lambda self: [sentences(1)[0]])
    folder = saved_model(tmp_path / "model", q_lora_rank=32, qk_nope_head_dim=32, first_k_dense_replace=9)
    file = export(folder, "gguf", "--dtype", "q8_0")
    stored = {name: torch.tensor(dequantize(each.data, each.tensor_type)) for name, each in tensors_of(file).items()}

    model, ids = load_model(str(folder)).requires_grad_(False), torch.tensor(small_tokenizer()(sentences(1)).input_ids)
    exact = model(ids).logits
    model.model.embed_tokens.weight.copy_(stored["token_embd.weight"])
    model.lm_head.weight.copy_(stored["output.weight"])
    places = {"attn_q_a": "q_a_proj", "attn_q_b": "q_b_proj", "attn_kv_a_mqa": "kv_a_proj_with_mqa"}
    places |= {"attn_output": "o_proj"} | {f"ffn_{each}": f"{each}_proj" for each in ("gate", "up", "down")}
    for index, layer in enumerate(model.model.layers):
        for theirs, ours in places.items():
            owner = layer.mlp if theirs.startswith("ffn") else layer.self_attn
            getattr(owner, ours).weight.copy_(stored[f"blk.{index}.{theirs}.weight"])
        keys, values = (stored[f"blk.{index}.attn_{each}_b.weight"] for each in "kv")
        layer.self_attn.kv_b_proj.weight.copy_(torch.cat([keys.mT, values], 1).flatten(0, 1))
    drift = (model(ids).logits - exact).abs().max().item()

    printed = re.search(r"weights in q8_0 moves the logits by .* and (\S+) at most", capsys.readouterr().out)
    assert float(printed[1]) == pytest.approx(drift, rel=0.05)
    assert drift > 1e-2


@pytest.mark.parametrize("legacy", [False, True])
def test_llamas_tokenizer_is_exported_and_its_one_difference_is_told(tmp_path, capsys, refusal, legacy):
    tokenizer = llama_tokenizer(tmp_path / "tokenizer", legacy=legacy)
    fields = GGUFReader(export(saved_model(tmp_path / "model", tokenizer), "gguf")).fields
    assert fields["tokenizer.ggml.add_space_prefix"].contents()
    assert "puts a space before a text that already starts with one" in capsys.readouterr().out

    tokenizer.add_tokens([AddedToken("<x>", rstrip=True)])
    folder = saved_model(tmp_path / "other", tokenizer)
    assert "other token ids" in refusal("export", folder, "--format", "gguf", "--output-dir", tmp_path / "out")


def test_the_sampling_defaults_are_kept(tmp_path):
    folder = saved_model(tmp_path / "model")
    GenerationConfig(do_sample=True, temperature=0.5, top_k=20, repetition_penalty=1.25).save_pretrained(folder)
    fields = GGUFReader(export(folder, "gguf")).fields
    found = {key.rpartition(".")[2]: field.contents() for key, field in fields.items() if ".sampling." in key}
    assert found == {"temp": 0.5, "top_k": 20, "penalty_repeat": 1.25}
