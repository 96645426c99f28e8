"""Our entries in PEFT's tables."""

from peft.utils import constants, transformers_weight_conversion

from mhc_configuration.upgraded import CONFIGS, like_stock

_QUERIES_AND_VALUES = ["q_proj", "v_proj", "qkv_proj", "q_b_proj", "kv_b_proj"]


def register_with_peft() -> None:
    """Copies what PEFT knows of each stock model type to ours."""
    for name, table in vars(constants).items():
        if name.startswith("TRANSFORMERS_MODELS_TO_"):  # These tables hold each PEFT method's default target modules.
            like_stock(table)
    for model_type in CONFIGS:  # PEFT has no default LoRA targets for some stock families.
        constants.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(model_type, _QUERIES_AND_VALUES)
    # With this, PEFT takes a target such as `up_proj` to mean the stacked experts too.
    like_stock(vars(transformers_weight_conversion)["_MODEL_TO_CONVERSION_PATTERN"])
