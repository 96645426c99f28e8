"""The configuration of an mHC DeepSeek-V3, and its presets."""

from .deepseek_v3 import MHCDeepseekV3Config

__all__ = ["MHCDeepseekV3Config"]
