"""Whole models with and without mHC: a training step, decoding, and the activations kept for the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile
from transformers import AutoModelForCausalLM, DeepseekV3Config, PreTrainedModel

from modeling_mhc import MHCDeepseekV3Config
from timing import Step


def build_models(
    preset: str, device: torch.device, dtype: torch.dtype, kinds: Sequence[str] = ("mhc",), **overrides: Any
) -> dict[str, PreTrainedModel]:
    """`residual` and the other kinds, on the same weights in memory, so that they route alike and cache alike."""
    models = {}
    for kind in ("residual", *kinds):
        with device:
            config = MHCDeepseekV3Config.from_preset(preset, hc_kind=kind, bias_update_rate=0.0, **overrides)
            models[kind] = AutoModelForCausalLM.from_config(config, dtype=dtype)
        models[kind].load_state_dict(models["residual"].state_dict(), strict=False, assign=True)
    return models


def as_stock(residual: PreTrainedModel) -> PreTrainedModel:
    """Gives Transformers' own DeepSeek-V3, on the same weights in memory."""
    fields = {name: value for name, value in residual.config.to_dict().items() if name != "model_type"}
    stock: PreTrainedModel = AutoModelForCausalLM.from_config(DeepseekV3Config(**fields))
    stock.load_state_dict(residual.state_dict(), assign=True)
    return stock


def random_tokens(model: PreTrainedModel, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.get_text_config().vocab_size, (batch, length), generator=torch.manual_seed(0)).to(
        model.device
    )


def training_step(model: PreTrainedModel, batch: int, length: int, **options: Any) -> Step:
    """Forward, backward and fused AdamW. The learning rate is zero, so that every round does the same work."""
    tokens = random_tokens(model, batch, length)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.0, fused=True)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False, **options).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def bf16_micro_step(model: PreTrainedModel, batch: int, length: int) -> Step:
    """As in `mhc train --bf16`: float32 weights under autocast, bf16 streams, and gradients that accumulate."""
    tokens = random_tokens(model.train(), batch, length)
    model.set_hc_stream_dtype(torch.bfloat16)

    def step() -> None:
        # A CUDA graph cannot hold autocast's cache, and no weight is cast twice in a pass.
        with torch.autocast(model.device.type, torch.bfloat16, cache_enabled=False):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()

    return step


def decoding_step(model: PreTrainedModel, context: int) -> Step:
    """One new token after `context` cached ones. Short rounds let the two models meet the same noise."""
    tokens = random_tokens(model.eval(), 1, context + 1)
    with torch.no_grad():
        cache = model(tokens[:, :-1], use_cache=True).cache

    @torch.no_grad()
    def step() -> None:
        model(tokens[:, -1:], cache=cache)
        cache.crop(-1)

    return step


def kept_bytes(model: PreTrainedModel, tokens: torch.Tensor) -> int:
    """What a forward pass on the CPU leaves allocated, by the allocator's own count."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        output = model.train()(tokens, use_cache=False)
    del output
    return sum(event.self_cpu_memory_usage for event in recording.events())


def extra_activations(pair: dict[str, PreTrainedModel], length: int) -> float:
    """What `mhc` keeps beyond `residual`, for each token and sublayer, in units of C elements."""
    model, config = pair["mhc"], pair["mhc"].config
    tokens = random_tokens(model, 1, length)
    extra = kept_bytes(model, tokens) - kept_bytes(pair["residual"], tokens)
    return extra / (length * 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize)
