"""One GGUF file. Its header lists every tensor, so the shapes go first and the data follows a tensor at a time."""

import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import (
    GGML_QUANT_SIZES,
    GGML_QUANT_VERSION,
    ExpertGatingFuncType,
    GGMLQuantizationType,
    GGUFReader,
    GGUFWriter,
    Keys,
    LlamaFileType,
    RopeScalingType,
    dequantize,
    quantize,
)
from torch import Tensor

from mhc_configuration.xing import XING
from modeling_mhc.io.lazy_weights import Weights, rounded, stays_float32

from .gguf_tensors import gguf_tensors

TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}
_FINGERPRINT = "mhc.source_fingerprint"


class GgufFile:
    """A GGUF file in preparation. Nothing is on the disk until `write`."""

    def __init__(self, weights: Weights, dtype: str, title: str, fingerprint: str) -> None:
        self.weights, self.name = weights, f"model-{TYPES[dtype]}.gguf"
        self.writer = writer = GGUFWriter(None, XING)
        writer.add_name(title)
        writer.add_string(_FINGERPRINT, fingerprint)
        writer.add_file_type(LlamaFileType[f"{'ALL' if dtype == 'float32' else 'MOSTLY'}_{TYPES[dtype]}"])
        writer.add_quantization_version(GGML_QUANT_VERSION)
        _add_architecture(writer, weights.config)
        self.types: dict[str, GGMLQuantizationType] = {}
        for name, shape in weights.shapes.items():
            for key, part in gguf_tensors(weights.config, name, shape):
                self.types[key] = kind = _type_for(name, part, GGMLQuantizationType[TYPES[dtype]])
                block, block_bytes = GGML_QUANT_SIZES[kind]
                writer.add_tensor_info(key, part.shape, np.dtype("float32"), part.numel() // block * block_bytes, kind)

    def add_sampling(self, generation: Any) -> None:
        """Stores those of the generation config's settings that llama.cpp takes as its defaults."""
        setters: dict[str, Any] = {
            "temperature": self.writer.add_sampling_temp,
            "top_k": self.writer.add_sampling_top_k,
            "top_p": self.writer.add_sampling_top_p,
            "min_p": self.writer.add_sampling_min_p,
            "repetition_penalty": self.writer.add_sampling_penalty_repeat,
        }
        for field, value in generation.to_diff_dict().items():
            if field in setters and value is not None:
                setters[field](value)

    def as_stored(self) -> Weights:
        """Returns the weights with the values that they will have in the file."""

        def read(name: str) -> Tensor:
            tensor = self.weights.read(name).to(torch.float32, copy=True)
            # Each part that is rounded is a view, and q8_0 forms its blocks along the rows of that view.
            for key, part in gguf_tensors(self.weights.config, name, tensor):
                if (kind := self.types[key]) != GGMLQuantizationType.F32:
                    encoded = _encoded(name, part, kind).view(np.uint8)
                    part.copy_(torch.from_numpy(dequantize(encoded, kind)))
            return tensor

        return self.weights._replace(read=read)

    def write(self, folder: Path) -> None:
        folder.mkdir()
        try:
            self.writer.write_header_to_file(folder / self.name)
            self.writer.write_kv_data_to_file()
            self.writer.write_ti_data_to_file()
            for name in self.weights.shapes:
                for key, part in gguf_tensors(self.weights.config, name, self.weights.read(name)):
                    self.writer.write_tensor_data(_encoded(name, part, self.types[key]))
        finally:
            self.writer.close()


def _type_for(name: str, tensor: Tensor, wanted: GGMLQuantizationType) -> GGMLQuantizationType:
    if tensor.ndim == 1 or stays_float32(name):
        return GGMLQuantizationType.F32
    return GGMLQuantizationType.F16 if tensor.shape[-1] % GGML_QUANT_SIZES[wanted][0] else wanted


def _encoded(name: str, tensor: Tensor, kind: GGMLQuantizationType) -> Any:
    if kind == GGMLQuantizationType.F16:
        return rounded(name, tensor, torch.float16).contiguous().numpy()
    if kind == GGMLQuantizationType.BF16:
        return tensor.bfloat16().contiguous().view(torch.int16).numpy()
    return quantize(tensor.float().contiguous().numpy(), kind)


def _add_architecture(writer: GGUFWriter, config: Any) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(layers := config.num_hidden_layers + config.num_mtp_layers)
    if config.num_mtp_layers:
        writer.add_nextn_predict_layers(config.num_mtp_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    # Latent attention is run as multi-query attention, whose one key is the latent and the rotary part.
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(config.q_lora_rank)
    writer.add_kv_lora_rank(config.kv_lora_rank)
    writer.add_key_length(config.kv_lora_rank + config.qk_rope_head_dim)
    writer.add_value_length(config.kv_lora_rank)
    writer.add_key_length_mla(config.qk_nope_head_dim + config.qk_rope_head_dim)
    writer.add_value_length_mla(config.v_head_dim)

    rope = config.rope_parameters
    writer.add_rope_dimension_count(config.qk_rope_head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_type(RopeScalingType.YARN)
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_beta_fast(rope.get("beta_fast") or 32)
        writer.add_rope_scaling_yarn_beta_slow(rope.get("beta_slow") or 1)
        writer.add_rope_scaling_yarn_log_mul(0.1 * rope["mscale_all_dim"])

    writer.add_leading_dense_block_count(min(config.first_k_dense_replace, layers))
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_expert_count(config.n_routed_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_shared_count(config.n_shared_experts)
    if config.topk_group < config.n_group:
        writer.add_expert_group_count(config.n_group)
        writer.add_expert_group_used_count(config.topk_group)
    writer.add_expert_weights_scale(config.routed_scaling_factor)
    writer.add_expert_weights_norm(bool(config.norm_topk_prob))
    writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)

    writer.add_uint32(f"{XING}.hyper_connection.count", config.hc_mult)
    writer.add_uint32(f"{XING}.hyper_connection.sinkhorn_iterations", config.hc_sinkhorn_iters)
    writer.add_float32(f"{XING}.hyper_connection.epsilon", config.hc_eps)


def exports_among(paths: list[Path], fingerprint: str, chat_template: str | dict[str, str] | None) -> dict[str, Path]:
    """Returns the GGUF files that were exported from this model, keyed by a name that is safe in a command."""
    found: dict[str, Path] = {}
    template = chat_template.get("default") if isinstance(chat_template, dict) else chat_template
    for path in paths:
        try:
            fields = list(map(GGUFReader(path).get_field, (_FINGERPRINT, Keys.Tokenizer.CHAT_TEMPLATE)))
        except (ValueError, IndexError) as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from error
        if [None if field is None else field.contents() for field in fields] != [fingerprint, template or None]:
            logging.getLogger("mhc_serving").warning(f"Leaving out {path}, which is not an export of this model.")
        else:
            found.setdefault(re.sub(r"[^\w.+-]", "_", path.name), path)
    return found
