"""Measures how far an export's arithmetic and rounding move the logits. One layer is in memory at a time."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from modeling_mhc.io.lazy_weights import Weights
from modeling_mhc.io.sizes import skeleton


def describe_drift(own: Tensor, exported: Tensor, cause: str) -> str:
    if torch.equal(own, exported):
        return f"On {len(own)} tokens of sample text, {cause} gives the same logits."
    difference, changed = (own - exported).abs(), int((own.argmax(-1) != exported.argmax(-1)).sum())
    return (
        f"On {len(own)} tokens of sample text, {cause} moves the logits by {difference.mean():.1e} on "
        f"average and {difference.max():.1e} at most. The likeliest token changes at {changed} of them."
    )


@torch.no_grad()
def logits_of(weights: Weights, ids: list[int], latent_norm_eps: float | None = None) -> Tensor:
    """Computes the logits in float32, on the CPU."""
    model = skeleton(weights.config).float().eval()
    decoder, tied = model.model, model.all_tied_weights_keys
    decoder.rotary_emb = type(decoder.rotary_emb)(model.config)

    def load(prefix: str, module: nn.Module, args: object) -> None:
        names = {key: tied.get(f"{prefix}.{key}", f"{prefix}.{key}") for key in module.state_dict()}
        module.load_state_dict({key: weights.read(name).float() for key, name in names.items()}, assign=True)

    def unload(module: nn.Module, args: object, output: object) -> None:
        module.to("meta")

    module: Any
    for prefix, module in model.named_modules():
        if module in (decoder.embed_tokens, *decoder.layers, decoder.norm, model.lm_head):
            module.register_forward_pre_hook(partial(load, prefix))
            module.register_forward_hook(unload)
        elif latent_norm_eps is not None and prefix.endswith("_a_layernorm"):
            module.variance_epsilon = latent_norm_eps
    logits: Tensor = model(torch.tensor([ids]), use_cache=False).logits[0]
    return logits
