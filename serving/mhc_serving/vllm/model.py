"""vLLM's Transformers back end around our own decoder.

The back end builds that decoder, and puts in vLLM's embedding, linear layers, attention and experts. The layers and
their connections run as they do anywhere else, on one sequence that holds all the tokens of a step.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from vllm.compilation.decorators import support_torch_compile
from vllm.model_executor.models.transformers import TransformersForCausalLM, TransformersMoEForCausalLM

from modeling_mhc.layers.warm_up import prepare_inference
from modeling_mhc.precision import in_float32

from .head_splitting import split_attention_by_head
from .kept_parts import set_aside
from .products import products_in
from .vllm_compat import BackendHooks, add_to_compile_key, compile_options

_compiled = support_torch_compile(
    dynamic_arg_dims={"input_ids": 0, "positions": 0, "inputs_embeds": 0}, **compile_options(support_torch_compile)
)


class _WithStreams(BackendHooks):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        settings = vllm_config.model_config
        if settings.trust_remote_code and hasattr(settings.hf_config, "mhc_connection"):
            # Register the user's own kind here too: so far its code has run only in the process that read the config.
            where = {"revision": settings.revision, "code_revision": settings.code_revision, "token": settings.hf_token}
            AutoConfig.from_pretrained(settings.hf_config_path or settings.model, trust_remote_code=True, **where)
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        for part in self._kept_parts:
            part.put_back()
            self.allocate(part.module, torch.float32 if part.is_float32 else settings.dtype)
        for layer in self.model.layers:
            layer.attn_hc.products_in = layer.ffn_hc.products_in = products_in
        self.skip_weights("mtp.")
        add_to_compile_key(vllm_config, "mhc_backend", self._prepare_kernels(settings.dtype))

    def before_replacing(self) -> None:
        decoder = self.model
        self._kept_parts = set_aside(decoder)
        if self.vllm_config.parallel_config.tensor_parallel_size > 1:
            split_attention_by_head(decoder, self.vllm_config.quant_config)
        # A rescaling RoPE might synchronise with the GPU at each step. `check_context` ensures that it never has to
        # rescale.
        kinds = decoder.rotary_emb.rope_type
        decoder.rotary_emb.rope_type = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"

    def _prepare_kernels(self, dtype: torch.dtype) -> str:
        """Tunes and checks the kernels before vLLM measures memory, traces or captures. Returns the backend's name."""
        with in_float32():  # While vLLM builds a model, torch's default dtype is the model's dtype.
            return prepare_inference(self.model.layers[0], dtype)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: object = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        """Maps token ids `[tokens]` or embeddings `[tokens, C]` to hidden states `[tokens, C]`."""
        given: Any = {"input_ids": input_ids} if inputs_embeds is None else {"inputs_embeds": inputs_embeds}
        batch = {name: tensor[None] for name, tensor in given.items()}
        decoded = self.model(**batch, position_ids=positions[None], use_cache=False, return_dict=True)
        return decoded.last_hidden_state[0]  # type: ignore[no-any-return]


@_compiled
class MHCForCausalLM(_WithStreams, TransformersForCausalLM):  # type: ignore[misc]
    """Any of our dense models."""


@_compiled
class MHCMoEForCausalLM(_WithStreams, TransformersMoEForCausalLM):  # type: ignore[misc]
    """Any of our models with experts."""
