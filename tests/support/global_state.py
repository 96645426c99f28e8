"""Run in a new process: importing our packages, and building and training a model, must change nothing global."""

import gc
import importlib
import os
import sys
import threading

import peft.tuners.tuners_utils
import peft.utils.transformers_weight_conversion  # noqa: F401
import torch
import torch._dynamo.config
import torch._inductor.config
from torch.optim import optimizer as optimizers
from transformers import DeepseekV3ForCausalLM, LlamaForCausalLM, Trainer  # noqa: F401

LIBRARIES = ("torch.nn.", "torch.optim.", "transformers.", "peft.", "accelerate.")


def functions():
    """Those of the libraries' modules and classes, by name."""
    found = {}
    for path, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if path.startswith(LIBRARIES) else ():
            members = vars(value) if isinstance(value, type) else {}
            for key, each in {name: value, **{f"{name}.{key}": each for key, each in members.items()}}.items():
                if isinstance(each, classmethod | staticmethod | type(functions)):
                    found[f"{path}.{key}"] = each
    return found


def settings():
    hooks = {name: len(each) for name, each in vars(torch.nn.modules.module).items() if name.endswith("_hooks")}
    return {
        "module hooks": hooks,
        "optimizer hooks": len(optimizers._global_optimizer_pre_hooks) + len(optimizers._global_optimizer_post_hooks),
        "import hooks": [each for each in sys.meta_path if "mhc" in type(each).__module__],
        "dynamo": repr(torch._dynamo.config.get_config_copy()),
        "environment": dict(os.environ),
        "threads": (torch.get_num_threads(), threading.active_count()),
        "dtype": torch.get_default_dtype(),
    }


def refuse(*_):
    raise AssertionError("Something searched all of Python's objects.")


before, functions_before = settings(), functions()
modeling, models = importlib.import_module("modeling_mhc"), importlib.import_module("support.small_models")
importlib.import_module("mhc_training.balancing")
gc.get_objects = gc.get_referrers = refuse
model = models.fresh_model(**models.BALANCED, num_mtp_layers=1)
modeling.add_hyper_connections(importlib.import_module("support.stock_models").stock("llama"))

changed = {name: (value, settings()[name]) for name, value in before.items() if value != settings()[name]}
assert not changed, changed
functions_now = functions()
replaced = [name for name, function in functions_before.items() if functions_now[name] is not function]
assert not replaced, replaced
assert not [name for name, module in model.named_modules() if module._forward_hooks or module._forward_pre_hooks]
