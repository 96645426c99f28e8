"""`released_names.yaml` only ever grows."""

import yaml

from mhc_training.config.settings import parse_setting
from support.processes import ROOT
from support.public_surface import public_surface

RELEASED = yaml.safe_load((ROOT / "tests/project/released_names.yaml").read_text())
SETTINGS = """
    adam_beta1 adam_beta2 adam_epsilon bias_update_rate global_batch_size hc_eps hc_mult hc_scale_init hc_sinkhorn_iters
    learning_rate lora_rank max_eval_sequences max_grad_norm max_micro_batch_size max_steps rope_theta save_steps
    sequence_length sequence_loss_weight warmup_steps weight_decay
"""


def test_every_released_name_argument_default_and_flag_is_still_there():
    surface = public_surface()
    assert not RELEASED.keys() - surface.keys()
    for name, parameters in RELEASED.items():
        positional = [each for each in parameters if not each.startswith("*")]
        assert surface[name][: len(positional)] == positional, name
        assert {each.lstrip("*") for each in parameters} <= {each.lstrip("*") for each in surface[name]}, name


def test_every_released_setting_is_still_a_flag():
    assert [parse_setting(name, "1") for name in SETTINGS.split()] == [(name, 1) for name in SETTINGS.split()]
