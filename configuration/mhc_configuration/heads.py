"""Each architecture has the task heads that its stock one has, under the stock names with MHC before them."""

from typing import Any

from transformers.models.auto import modeling_auto

CLASS_NAMES: dict[str, Any] = {
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForTokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForQuestionAnswering": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
}


def stock_class_names(model_type: str) -> dict[str, str]:
    """Returns the names of the stock task heads, keyed by the name of the Auto class."""
    stock_type = model_type.removeprefix("mhc_")
    return {auto: str(names[stock_type]) for auto, names in CLASS_NAMES.items() if stock_type in names}
