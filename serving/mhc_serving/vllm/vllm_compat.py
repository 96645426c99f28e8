"""Every name of vLLM's that its manual for plug-ins does not give, and each difference between its versions.

`make test-vllm` fails if one stops working. The plug-in imports this file at every start of vLLM, so it stays light.
"""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import model as model_settings
from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig
from vllm.transformers_utils.model_arch_config_convertor import (
    MODEL_ARCH_CONFIG_CONVERTORS,
    ModelArchConfigConvertorBase,
)

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.upgraded import like_stock

from . import limits

_MLA_LATENT = 512, 64  # vLLM's kernels for latent attention are built for DeepSeek's kv_lora_rank and qk_rope_head_dim.


class _Checks(VerifyAndUpdateConfig):  # type: ignore[misc]
    @staticmethod
    def verify_and_update_model_config(model_config: Any) -> None:
        limits.check_role(is_drafter=model_config.runner == "draft")
        limits.check_architecture(model_config.hf_config)

    @staticmethod
    def verify_and_update_config(vllm_config: Any) -> None:
        config, stages = vllm_config.model_config.hf_config, vllm_config.parallel_config.pipeline_parallel_size
        limits.check_context(config, vllm_config.model_config.max_model_len)
        limits.check_engine(config, stages, has_adapters=vllm_config.lora_config is not None)


class _LatentAttentionSizes(ModelArchConfigConvertorBase):  # type: ignore[misc]
    """A latent of another size is expanded, and cached as plain keys and values."""

    def is_deepseek_mla(self) -> bool:
        config = self.hf_text_config
        return (config.kv_lora_rank, config.qk_rope_head_dim) == _MLA_LATENT and not envs.VLLM_MLA_DISABLE

    def get_head_size(self) -> int:
        config = self.hf_text_config
        return int(
            config.qk_rope_head_dim + (config.kv_lora_rank if self.is_deepseek_mla() else config.qk_nope_head_dim)
        )


def add_to_tables(architectures: Iterable[str]) -> None:
    MODELS_CONFIG_MAP.update(dict.fromkeys(architectures, _Checks))
    MODEL_ARCH_CONFIG_CONVERTORS[MHCDeepseekV3Config.model_type] = _LatentAttentionSizes
    like_stock(model_settings._FLOAT16_NOT_SUPPORTED_MODELS)


def compile_options(support_torch_compile: Any) -> dict[str, bool]:
    """Where it can be asked, vLLM traces Transformers' code at each start, as it does for its own back end."""
    return (
        {"use_aot_compile": False} if "use_aot_compile" in inspect.signature(support_torch_compile).parameters else {}
    )


def add_to_compile_key(vllm_config: Any, name: str, value: str) -> None:
    """Extends the key of vLLM's compile cache, which goes by settings and has no guard on what was traced."""
    if isinstance(vllm_config.additional_config, dict):
        vllm_config.additional_config = vllm_config.additional_config | {name: value}


class BackendHooks:
    """Gives public names to vLLM's private hooks.

    It comes before vLLM's Transformers backend among the base classes.
    """

    model: Any  # Our decoder.
    vllm_config: Any

    def before_replacing(self) -> None:
        """Runs once the decoder is built, just before vLLM puts its own modules into it."""

    def allocate(self: Any, module: nn.Module, dtype: Any) -> None:
        """Allocates the parameters that vLLM has not seen."""
        self.init_parameters(module, dtype)

    def skip_weights(self: Any, *prefixes: str) -> None:
        self.ignore_unexpected_prefixes.extend(prefixes)

    def _decorate_for_torch_compile(self) -> None:
        """Skips vLLM's decorator, which would rewrite the decoder's class for every model in this process."""

    def pipeline_parallel(self) -> None:
        """Calls `before_replacing`. vLLM calls this method at that moment, even with a single stage."""
        self.before_replacing()

    def set_aux_hidden_state_layers(self, layers: object) -> None:
        limits.refuse_inner_states()
