"""The configuration of an mHC DeepSeek-V3, and its presets."""

from .config import MHCDeepseekV3Config

__all__ = ["MHCDeepseekV3Config"]
