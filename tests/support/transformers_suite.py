"""Transformers' `ModelTesterMixin` on our DeepSeek-V3 and on the stock one. `make test-transformers` fetches it.

Its source distribution lacks two modules that the mixin imports and does not need.
"""

import os
import sys
import types
import unittest
from unittest import mock

import torch
import transformers
from transformers import DeepseekV3Config

import modeling_mhc
from modeling_mhc.xing import xing_conversions
from support.small_models import VOCAB, small_config

_ABSENT = {"exporters.test_export": "ExportTesterMixin", "generation.test_utils": "GenerationTesterMixin"}
for _name in ("", ".exporters", ".generation", *(f".{name}" for name in _ABSENT)):
    sys.modules[f"theirs{_name}"] = _module = types.ModuleType(f"theirs{_name}")
    _module.__path__ = [os.environ["TRANSFORMERS_TESTS"]]
    if _class := _ABSENT.get(_name[1:]):
        setattr(_module, _class, type(_class, (), {}))
_mixin = __import__("theirs.test_modeling_common", fromlist=["ModelTesterMixin"]).ModelTesterMixin
_generation_mixin = sys.modules["theirs.generation.test_utils"].GenerationTesterMixin
_HEADS = ("Model", "ForCausalLM", "ForSequenceClassification", "ForTokenClassification")


class Inputs:
    batch_size, seq_length, is_training, vocab_size = 3, 7, True, VOCAB
    num_hidden_layers, hidden_size, num_attention_heads = 2, 32, 2

    def __init__(self, is_ours):
        self.is_ours = is_ours

    def get_config(self):
        config = small_config(
            num_hidden_layers=2, q_lora_rank=8, pad_token_id=0, rms_norm_eps=1e-6, initializer_range=0.02
        )
        return config if self.is_ours else DeepseekV3Config(**config.to_diff_dict() | {"model_type": "deepseek_v3"})

    def prepare_config_and_inputs_for_common(self):
        ids = torch.randint(2, VOCAB, (self.batch_size, self.seq_length))
        return self.get_config(), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


class TestStock(_mixin, _generation_mixin, unittest.TestCase):
    all_model_classes = tuple(getattr(transformers, f"DeepseekV3{head}") for head in _HEADS)
    model_tester = Inputs(is_ours=False)


class TestOurs(_mixin, _generation_mixin, unittest.TestCase):
    all_model_classes = tuple(getattr(modeling_mhc, f"MHCDeepseekV3{head}") for head in _HEADS)
    model_tester = Inputs(is_ours=True)

    @unittest.skip("We accept past_key_values with no deprecation warning. test_model.py checks both names.")
    def test_bc_cache_name_forward(self):
        super().test_bc_cache_name_forward()

    def test_reverse_loading_mapping(self):
        """It expects saving to undo every conversion. We read Xing4.0's names, and save under our own."""
        theirs = sys.modules[_mixin.__module__]
        mapping_of, one_way = theirs.get_model_conversion_mapping, type(xing_conversions()[0])

        def two_way(*args, **kwargs):
            return [each for each in mapping_of(*args, **kwargs) if not isinstance(each, one_way)]

        with mock.patch.object(theirs, "get_model_conversion_mapping", two_way):
            super().test_reverse_loading_mapping()


for _case in (TestStock, TestOurs):  # The stock plan names both kinds of query projection, and a model has only one.
    _case.test_tp_plan_matches_params = unittest.expectedFailure(_mixin.test_tp_plan_matches_params)
del _case  # Or pytest would collect it as a third class.
