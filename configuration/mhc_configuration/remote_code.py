"""The code saved with a checkpoint, for tools such as `lm_eval` that cannot be told to import our package."""

FILE_NAME = "modeling_mhc_deepseek_v3.py"

_CLASSES = {
    "AutoConfig": "MHCDeepseekV3Config",
    "AutoModel": "MHCDeepseekV3Model",
    "AutoModelForCausalLM": "MHCDeepseekV3ForCausalLM",
    "AutoModelForSequenceClassification": "MHCDeepseekV3ForSequenceClassification",
}
AUTO_MAP = {auto: f"{FILE_NAME.removesuffix('.py')}.{name}" for auto, name in _CLASSES.items()}

SOURCE = f'''"""Leads `trust_remote_code=True` to the installed mhc-transformers."""

try:
    from modeling_mhc import {", ".join(_CLASSES.values())}
except ModuleNotFoundError as error:
    raise ImportError("This model needs the mhc-transformers package.") from error
'''
