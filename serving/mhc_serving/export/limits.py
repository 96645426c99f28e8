"""Lists what each format cannot express."""

from collections.abc import Iterator
from typing import Any

from transformers import AutoModelForCausalLM

from mhc_configuration import MHCDeepseekV3Config
from modeling_mhc.io.sizes import saved_auto_class


def check_exportable(name: str, config: Any, target: str) -> None:
    if reason := export_obstacle(config, target):
        raise ValueError(f"{name} cannot be exported as {target}: {reason}. `mhc serve` runs it as it is.")


def export_obstacle(config: Any, target: str) -> str | None:
    """Returns the first reason why the format cannot hold a model of this config, if there is one."""
    return next(_obstacles(config, target), None)


def _obstacles(config: Any, target: str) -> Iterator[str]:
    if not isinstance(config, MHCDeepseekV3Config):
        yield f"that format supports only DeepSeek-V3 with mHC, and this model is {config.model_type}"
        return
    if saved_auto_class(config) is not AutoModelForCausalLM:
        yield f"that format supports only causal language models, and this is an {saved_auto_class(config).__name__}"
    required = {"hc_kind": "mhc", "hc_mult": 4, "hc_collapse": "mean", "hidden_act": "silu", "rope_interleave": True}
    required |= dict.fromkeys(("hc_pre", "hc_post", "hc_res"), "dynamic")
    if target == "gguf":
        required["attention_bias"] = False
    for field, value in required.items():
        if getattr(config, field) != value:
            yield f"its {field} is {getattr(config, field)!r}, and that format supports only {value!r}"
    if getattr(config, "quantization_config", None):
        yield "it is quantised"
    if target == "gguf":
        for field in ("qk_nope_head_dim", "n_shared_experts"):
            if not getattr(config, field):
                yield f"its {field} is 0, and llama.cpp needs at least 1"
        if not _has_plain_rope(rope := config.rope_parameters):
            yield f"llama.cpp supports only plain RoPE, or YaRN with mscale and mscale_all_dim at 1, not {rope}"


def _has_plain_rope(rope: Any) -> bool:
    scales = rope.get("mscale"), rope.get("mscale_all_dim"), rope.get("attention_factor"), rope.get("truncate", True)
    return bool(rope["rope_type"] == "default" or (rope["rope_type"] == "yarn" and scales == (1, 1, None, True)))
