"""vLLM calls `register` in each of its processes, whatever it serves. So it loads no model and no kernel."""

import logging

_MODELS = "mhc_serving.vllm.model"  # This is a string, so that vLLM imports the module only for an mHC model.


def register() -> None:
    try:
        _register()
    except Exception as error:  # An exception here would stop vLLM from starting, whatever model it serves.
        logging.getLogger("mhc_serving").warning(
            f"vLLM cannot serve mHC models, since mhc-transformers' plug-in failed: {type(error).__name__}: {error}"
        )


def _register() -> None:
    from transformers import AutoConfig
    from vllm import ModelRegistry

    from mhc_configuration.heads import stock_class_names
    from mhc_configuration.upgraded import CONFIGS

    from . import vllm_compat

    classes = {}
    for model_type, config in CONFIGS.items():
        architecture = f"MHC{stock_class_names(model_type)['AutoModelForCausalLM']}"
        classes[architecture] = "MHCMoEForCausalLM" if hasattr(config, "num_experts_per_tok") else "MHCForCausalLM"
    # Add the checks first, so that a failure cannot leave a model registered without them.
    vllm_compat.add_to_tables(classes)
    for architecture, name in classes.items():
        ModelRegistry.register_model(architecture, f"{_MODELS}:{name}")
    for model_type, config in CONFIGS.items():
        AutoConfig.register(model_type, config, exist_ok=True)
