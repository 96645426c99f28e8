"""Opening a checkpoint of Xing4.0."""

import json

import pytest
import sentencepiece.sentencepiece_model_pb2
import torch
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from modeling_mhc import MHCDeepseekV3ForCausalLM, MHCDeepseekV3Model
from modeling_mhc.io.loading import load_model, load_tokenizer
from support.kernel_cases import BACKENDS, device_for
from support.runs import rows, sentences, weights, write_json_lines
from support.small_models import assert_same, random_ids
from support.xing import AWKWARD_TEXTS, float64_logits, sentencepiece_model, write_xing


@pytest.fixture
def xing(tmp_path):
    return write_xing(tmp_path / "xing")


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_backend_gives_the_logits_of_the_definition(tmp_path, backend):
    # With these values, the clamp and each eps affect the result.
    folder = write_xing(tmp_path, mhc_h_res_clamp_min=-4, mhc_h_res_clamp_max=3, hc_eps=1e-2, hc_sinkhorn_iters=3)
    model, ids = MHCDeepseekV3ForCausalLM.from_pretrained(folder).to(device_for(backend)), random_ids(1, 6)
    model.set_hc_backend(backend)
    assert_same(model(ids.to(model.device)).logits.cpu(), float64_logits(folder, ids))


def test_the_released_settings_need_their_own_sinkhorn(xing):
    expected = float64_logits(xing, ids := random_ids())
    assert_same(load_model(str(xing))(ids).logits, expected)
    usual = MHCDeepseekV3ForCausalLM.from_pretrained(xing, hc_sinkhorn_order="columns_first")
    assert (usual(ids).logits - expected).abs().max() > 1e-3


def test_it_loads_in_bf16_without_a_head_and_offloaded(xing, tmp_path):
    ids, whole = random_ids(), load_model(str(xing))
    decoder = MHCDeepseekV3Model.from_pretrained(xing, dtype=torch.bfloat16)
    assert torch.equal(decoder.layers[1].ffn_hc.fn, whole.model.layers[1].ffn_hc.fn)
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "cpu"}
    places |= {"model.rotary_emb": "cpu", "model.hc_head": "cpu"}
    offloaded = MHCDeepseekV3ForCausalLM.from_pretrained(xing, device_map=places, offload_folder=tmp_path / "offload")
    assert_same(offloaded(ids).logits, whole(ids).logits)


def test_it_is_saved_in_our_layout(xing, tmp_path):
    load_model(str(xing)).save_pretrained(saved := tmp_path / "saved")
    config = json.loads((saved / "config.json").read_text())
    assert (config["model_type"], config["mhc_format_version"]) == ("mhc_deepseek_v3", 4)
    assert not [key for key in weights(saved) if "hc_hc" in key or ".hc_" in key or "layers.3." in key]
    ids = random_ids()
    assert_same(AutoModelForCausalLM.from_pretrained(saved)(ids).logits, float64_logits(xing, ids))


def test_its_tokenizer_gives_sentencepieces_ids_also_once_saved(xing, tmp_path):
    original = sentencepiece.SentencePieceProcessor(model_file=str(xing / "tokenizer.model"))
    load_tokenizer(str(xing)).save_pretrained(tmp_path / "saved")
    for tokenizer in map(load_tokenizer, map(str, (xing, tmp_path / "saved"))):
        for text in AWKWARD_TEXTS + sentences(5):
            assert tokenizer(text).input_ids == original.encode(text)
            assert tokenizer.decode(original.encode(text)) == text
        chat = tokenizer.apply_chat_template([{"role": "user", "content": "the union"}])["input_ids"]
        assert chat == [original["<_user>"], *original.encode("the union"), original["<_bot>"]]


def test_a_tokenizer_that_normalises_is_refused(xing):
    model = sentencepiece.sentencepiece_model_pb2.ModelProto.FromString(sentencepiece_model())
    model.normalizer_spec.remove_extra_whitespaces = True
    (xing / "tokenizer.model").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match=r"not a Xing4\.0 tokenizer"):
        load_tokenizer(str(xing))


@pytest.mark.usefixtures("quick_reports")
def test_the_commands_open_it(xing, tmp_path, capsys, refusal):
    data = write_json_lines(tmp_path / "text.jsonl", sentences(100))
    training = ["--max-steps", 2, "--sequence-length", 16, "--global-batch-size", 2]
    for command in (
        ["generate", xing, "--prompt", "the union", "--chat", "--max-new-tokens", 3],
        ["inspect", xing, "--data", data, "--max-tokens", 32, "--output-dir", tmp_path / "report"],
        ["train", "--model", xing, "--data", data, *training, "--output-dir", tmp_path / "run"],
        ["push", xing, "me/model", "--dry-run"],
    ):
        assert main(list(map(str, command))) == 0
    assert rows(tmp_path / "run")[-1]["step"] == 2
    assert load_model(str(tmp_path / "run")).config.hc_sinkhorn_order == "rows_first"
    assert "already has hyper-connections" in refusal("upgrade", xing, "--output-dir", tmp_path / "upgraded")
