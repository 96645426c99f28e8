"""A checkpoint's block survives all that is done with it."""

import json

import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForCausalLM

from mhc_cli.main import main
from mhc_hub.staging import stage
from modeling_mhc import MHCDeepseekV3ForCausalLM
from modeling_mhc.io.loading import load_model
from modeling_mhc.io.sources import ModelSource
from support.exports import saved_model
from support.runs import weights
from support.small_models import VOCAB, assert_same, random_ids, small_config, stirred_model, stock_model
from support.stock_models import saved
from support.xing import random_prediction_layer, write_xing


def run(*argv):
    assert main(list(map(str, argv))) == 0


def assert_identical(found, expected):
    assert expected
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def block_of(folder):
    tensors = {key.replace("model.layers.3.", "mtp.0."): each for key, each in weights(folder).items()}
    return {key: each for key, each in tensors.items() if key.startswith("mtp.")}


def edit_config(folder, **fields):
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | fields))


@pytest.fixture
def deepseek(tmp_path):
    """A stock DeepSeek-V3, whose block is its layer 3."""
    folder = saved(stock_model(small_config(num_hidden_layers=4)), tmp_path / "deepseek")
    save_file(weights(folder) | random_prediction_layer(3, 32, VOCAB), folder / "model.safetensors")
    edit_config(folder, num_hidden_layers=3, num_nextn_predict_layers=1)
    return folder


def test_xing_is_opened_saved_and_exported_with_every_tensor_the_same(tmp_path):
    xing = write_xing(tmp_path / "xing")
    model, tokenizer = ModelSource.find(str(xing), None).load(torch.device("cpu"), "auto")
    ids = random_ids(1)
    assert torch.equal(model.generate(ids, max_new_tokens=5, use_mtp=True), model.generate(ids, max_new_tokens=5))
    model.save_pretrained(tmp_path / "ours")
    tokenizer.save_pretrained(tmp_path / "ours")
    assert_identical({key: each for key, each in weights(tmp_path / "ours").items() if "mtp" in key}, block_of(xing))
    run("export", tmp_path / "ours", "--format", "xing4_0", "--output-dir", tmp_path / "again")
    assert_identical(weights(tmp_path / "again"), weights(xing))
    assert json.loads((tmp_path / "again/config.json").read_text())["num_nextn_predict_layers"] == 1
    stage(ModelSource.find(str(xing), None), tmp_path / "pushed", None)
    assert_identical(block_of(tmp_path / "pushed/repo"), block_of(xing))
    assert_identical(load_model(str(tmp_path / "pushed/repo")).state_dict(), model.state_dict())


def test_a_stock_deepseek_keeps_it_when_upgraded(deepseek, tmp_path):
    run("upgrade", deepseek, "--output-dir", tmp_path / "on disk")
    MHCDeepseekV3ForCausalLM.from_pretrained(deepseek).save_pretrained(tmp_path / "in memory")
    for folder in (tmp_path / "on disk", tmp_path / "in memory"):
        assert_identical({key: each for key, each in weights(folder).items() if "mtp" in key}, block_of(deepseek))
        model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert model.config.mtp_form == "plain"


def test_our_own_form_survives_the_xing_export_and_gguf_takes_only_the_plain_one(tmp_path, capsys):
    for form in ("streams", "plain"):
        model = load_model(str(folder := saved_model(tmp_path / form, num_mtp_layers=1, mtp_form=form)))
        run("export", folder, "--format", "xing4_0", "--output-dir", folder / "xing")
        assert_identical(load_model(str(folder / "xing")).state_dict(), model.state_dict())
        run("export", folder, "--format", "gguf", "--output-dir", folder / "gguf")
        assert ("block is left out" in capsys.readouterr().out) == (form == "streams")
        tensors = {each.name: each.data for each in GGUFReader(folder / "gguf/model-F32.gguf").tensors}
        assert any(name.startswith("blk.3.") for name in tensors) == (form == "plain")
    assert (tensors["blk.3.nextn.eh_proj.weight"] == model.mtp[0].eh_proj.weight.detach().numpy()).all()


@pytest.mark.parametrize(
    "fields",
    [{"num_nextn_predict_layers": 1}, {"num_nextn_predict_layers": 1, "mtp_form": "streams"}, {"num_mtp_layers": 1}],
)
def test_a_config_that_names_a_block_over_weights_with_none_opens_without(tmp_path, fields):
    folder = saved(model := stirred_model(), tmp_path)
    edit_config(folder, **fields)
    for auto_class in (AutoModelForCausalLM, MHCDeepseekV3ForCausalLM):
        loaded, report = auto_class.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values())
        assert_identical(loaded.state_dict(), model.state_dict())
    assert load_model(str(folder)).config.num_mtp_layers == 0


def test_a_block_is_added_or_left_out_on_request(tmp_path):
    model, ids = stirred_model(), random_ids()
    edit_config(folder := saved(model, tmp_path / "none"), num_nextn_predict_layers=1)
    for auto_class in (AutoModelForCausalLM, MHCDeepseekV3ForCausalLM):
        added = auto_class.from_pretrained(folder, num_mtp_layers=1)
        assert added.mtp[0].h_proj.weight.std().item() == pytest.approx(0.1, rel=0.1)
        assert torch.equal(added(ids).logits, model(ids).logits)
    folder = saved(added, tmp_path / "one")
    assert_identical(AutoModelForCausalLM.from_pretrained(folder).state_dict(), added.state_dict())
    assert AutoModelForCausalLM.from_pretrained(folder, num_mtp_layers=0).mtp is None
    assert_same(AutoModel.from_pretrained(folder)(ids)[0], model.model(ids)[0])


def test_its_copies_of_the_embedding_and_the_head_follow_a_new_vocabulary(deepseek, tmp_path):
    model = MHCDeepseekV3ForCausalLM.from_pretrained(deepseek)
    model.resize_token_embeddings(VOCAB + 4)
    found, before = weights(saved(model, tmp_path / "resized")), block_of(deepseek)
    for own, shared in (("embed_tokens", "model.embed_tokens"), ("shared_head.head", "lm_head")):
        expected = torch.cat([before[f"mtp.0.{own}.weight"], found[f"{shared}.weight"][VOCAB:]])
        assert torch.equal(found[f"mtp.0.{own}.weight"], expected)


def test_an_offloaded_model_drafts(tmp_path):
    xing, ids = write_xing(tmp_path / "xing"), random_ids(1)
    places = {"model": "cpu", "lm_head": "disk"}
    model = MHCDeepseekV3ForCausalLM.from_pretrained(xing, device_map=places, offload_folder=tmp_path / "offload")
    whole = load_model(str(xing))
    assert torch.equal(model.generate(ids, max_new_tokens=5, use_mtp=True), whole.generate(ids, max_new_tokens=5))
    assert_same(*(each(ids, labels=ids, output_mtp_loss=True).mtp_loss for each in (model, whole)))
