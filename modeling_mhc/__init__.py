"""DeepSeek-V3 with manifold-constrained hyper-connections. Importing this registers it with the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from mhc_configuration import MHCDeepseekV3Config

from .connection import HyperConnection
from .constraints import Constraint
from .decoder import MHCDeepseekV3Model
from .heads import MHCDeepseekV3ForCausalLM, MHCDeepseekV3ForSequenceClassification
from .kinds import register_constraint

__all__ = [
    "Constraint",
    "HyperConnection",
    "MHCDeepseekV3Config",
    "MHCDeepseekV3ForCausalLM",
    "MHCDeepseekV3ForSequenceClassification",
    "MHCDeepseekV3Model",
    "register_constraint",
]

AutoConfig.register(MHCDeepseekV3Config.model_type, MHCDeepseekV3Config)
AutoModel.register(MHCDeepseekV3Config, MHCDeepseekV3Model)
AutoModelForCausalLM.register(MHCDeepseekV3Config, MHCDeepseekV3ForCausalLM)
AutoModelForSequenceClassification.register(MHCDeepseekV3Config, MHCDeepseekV3ForSequenceClassification)
