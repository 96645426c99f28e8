"""Nothing acts without being called."""

import inspect
from pathlib import Path

import pytest

import modeling_mhc
from support.processes import run_python
from support.small_models import BALANCED, assert_same, fresh_model, random_ids
from support.stock_models import stock


def test_importing_and_building_a_model_change_nothing_global():
    run_python("import support.global_state")


@pytest.mark.parametrize("family", ["deepseek_v3", "llama"])
def test_only_the_two_forward_passes_of_ours_lie_between_a_call_and_the_embedding(family):
    ours = fresh_model(**BALANCED, num_mtp_layers=1)
    model, frames = ours if family == "deepseek_v3" else modeling_mhc.add_hyper_connections(stock(family)), []
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: frames.extend(inspect.stack(0)))
    model.train()(ids := random_ids(), labels=ids)
    package = Path(modeling_mhc.__file__).parent
    assert [frame.function for frame in frames if Path(frame.filename).is_relative_to(package)] == ["forward"] * 2


def test_the_weight_of_the_mtp_loss_is_an_argument():
    model, ids = fresh_model(num_mtp_layers=1), random_ids()
    alone = model(ids, labels=ids, output_mtp_loss=True)
    assert_same(model.train()(ids, labels=ids, mtp_loss_weight=2.0).loss, alone.loss + 2 * alone.mtp_loss)
    assert model.config.mtp_loss_weight == 0.3
