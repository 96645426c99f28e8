"""Our weights as llama.cpp's `xing4_0` architecture names and shapes them."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from mhc_configuration.mtp import MTP_COPIES, is_mtp_weight
from modeling_mhc.io.lazy_weights import Weights
from modeling_mhc.io.sizes import skeleton
from modeling_mhc.io.weights import saved_shapes
from modeling_mhc.xing import swap_layout

_PROJECTIONS = ("gate", "up", "down")
_OUTSIDE_LAYERS = {
    "model.embed_tokens.weight": "token_embd",
    "model.norm.weight": "output_norm",
    "lm_head.weight": "output",
}
_IN_A_LAYER = {
    "input_layernorm.weight": "attn_norm",
    "self_attn.q_a_proj.weight": "attn_q_a",
    "self_attn.q_a_layernorm.weight": "attn_q_a_norm",
    "self_attn.q_b_proj.weight": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa.weight": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm.weight": "attn_kv_a_norm",
    "self_attn.o_proj.weight": "attn_output",
    "post_attention_layernorm.weight": "ffn_norm",
    "mlp.gate.weight": "ffn_gate_inp",
    "mlp.experts.down_proj": "ffn_down_exps",
    **{f"mlp.{each}_proj.weight": f"ffn_{each}" for each in _PROJECTIONS},
    **{f"mlp.shared_experts.{each}_proj.weight": f"ffn_{each}_shexp" for each in _PROJECTIONS},
    **{f"{place}_hc.{each}": f"hc_{place}_{each}" for place in ("attn", "ffn") for each in ("fn", "base", "scale")},
    **{
        f"{part}.weight": f"nextn.{part.replace('.', '_')}"
        for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm", *MTP_COPIES)
    },
}


def gguf_tensors(config: Any, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Converts one of our tensors into those that llama.cpp expects."""
    if name in _OUTSIDE_LAYERS:
        yield f"{_OUTSIDE_LAYERS[name]}.weight", tensor
        return
    number, _, part = name.removeprefix("model.layers.").removeprefix("mtp.").partition(".")
    index = int(number) + config.num_hidden_layers * is_mtp_weight(name)
    if part == "self_attn.kv_b_proj.weight":  # llama.cpp attends in the latent space, and so moves k_b to the query.
        heads = tensor.unflatten(0, (config.num_attention_heads, -1))
        yield f"blk.{index}.attn_k_b.weight", heads[:, : config.qk_nope_head_dim].mT
        yield f"blk.{index}.attn_v_b.weight", heads[:, config.qk_nope_head_dim :]
    elif part == "mlp.experts.gate_up_proj":
        yield from zip(
            (f"blk.{index}.ffn_{each}_exps.weight" for each in ("gate", "up")), tensor.chunk(2, 1), strict=True
        )
    elif part == "mlp.gate.e_score_correction_bias":
        yield f"blk.{index}.exp_probs_b.bias", tensor
    else:
        yield f"blk.{index}.{_IN_A_LAYER[part]}.weight", swap_layout(name, tensor)


def as_llama_cpp_runs(weights: Weights) -> Weights:
    """Describes the model as llama.cpp runs it: Sinkhorn by rows first, eps after the softmax, no clamp, plain MTP."""
    config = copy.deepcopy(weights.config)
    config.hc_sinkhorn_order, config.hc_eps_placement = "rows_first", "everywhere"
    config.hc_clamp_min = config.hc_clamp_max = None
    if config.mtp_form != "plain":
        config.num_mtp_layers = 0
    if config.q_lora_rank is not None:
        return Weights(config, {name: weights.shapes[name] for name in saved_shapes(skeleton(config))}, weights.read)
    config.q_lora_rank = config.hidden_size
    return Weights(config, saved_shapes(skeleton(config)), _with_query_compression(weights.read, config.hidden_size))


def _with_query_compression(read: Callable[[str], Tensor], width: int) -> Callable[[str], Tensor]:
    """Adds the query compression that llama.cpp demands.

    With its weight moved into the projections, a second norm changes little.
    """

    def read_compressed(name: str) -> Tensor:
        if name.endswith(("input_layernorm.weight", "q_a_layernorm.weight")):
            return torch.ones(width)
        if name.endswith("q_a_proj.weight"):
            return torch.eye(width)
        if name.endswith(("q_b_proj.weight", "kv_a_proj_with_mqa.weight")):
            norm = read(f"{name.partition('self_attn')[0]}input_layernorm.weight")
            return read(name.replace("q_b_proj", "q_proj")).float() * norm.float()
        return read(name)

    return read_compressed
