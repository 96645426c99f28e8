"""Defines `check_connection`, which tests a kind in a very small model."""

import tempfile
from typing import Any

import torch
from torch import Tensor

from mhc_configuration import MHCDeepseekV3Config

from ..connections.base import is_connection_weight
from ..connections.protocol import shown
from ..layers.trial import states_between_layers
from ..model import MHCDeepseekV3ForCausalLM

_SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3}
_LENGTH = 7


def check_connection(kind: str, **fields: Any) -> None:
    """Tests a kind's shapes, causality, cached decoding, gradients, bfloat16, and saving and loading.

    It returns nothing if all is well, and otherwise raises a `ValueError` that names the fault.

    Args:
        kind: The name of a built-in or registered kind.
        fields: Any config fields, such as `hc_mult=2` or `hc_options={"rank": 8}`.
    """
    dense = {"first_k_dense_replace": 99, "bias_update_rate": 0.0, "initializer_range": 0.1}
    config = MHCDeepseekV3Config.from_preset("tiny", **_SIZES | dense | fields, hc_kind=kind)
    states_between_layers(config)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        model, ids = MHCDeepseekV3ForCausalLM(config).eval(), torch.randint(config.vocab_size, (2, _LENGTH))
        for weight in _own_weights(model).values():  # Perturb the weights, since their initial values hide many bugs.
            weight.data += 0.1 * torch.randn_like(weight)
        for find_fault in (_leak, _cached_decoding, _save_and_load, _gradients, _bfloat16):
            if fault := find_fault(model, ids):
                raise ValueError(f"The kind {kind!r} {fault}.")


def _own_weights(model: Any) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if is_connection_weight(name)}


def _differ(first: Tensor, second: Tensor) -> bool:
    return not torch.allclose(first, second, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def _leak(model: Any, ids: Tensor) -> str | None:
    logits, other = model(ids).logits, ids.clone()
    if not logits.isfinite().all():
        return "gives logits that are not finite"
    other[0, 4:] = (ids[0, 4:] + 1) % model.config.vocab_size
    changed = model(other).logits
    if _differ(changed[0, :4], logits[0, :4]):
        return "lets a later token change an earlier one's logits"
    return "lets one sequence of a batch change another's logits" if _differ(changed[1], logits[1]) else None


@torch.no_grad()
def _cached_decoding(model: Any, ids: Tensor) -> str | None:
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    decoded = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3, eos_token_id=None, **options)
    if _differ(torch.stack(decoded.logits, dim=1), model(decoded.sequences).logits[:, _LENGTH - 1 : -1]):
        return "gives different logits with a cache than on the whole sequence. A token may use only its own state"
    return None


@torch.no_grad()
def _save_and_load(model: Any, ids: Tensor) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        # Change the seed, or a random tensor that is not saved would get the same values again.
        torch.default_generator.manual_seed(1)
        if _differ(type(model).from_pretrained(folder)(ids).logits, model(ids).logits):
            return "gives different logits after a save and load. Keep each of its tensors as a parameter or a buffer"
    return None


def _gradients(model: Any, ids: Tensor) -> str | None:
    """Checks gradients against finite differences in float64.

    Transformers' layers round to float32, so are left out.
    """
    decoder, weights = model.double().model, {k: each for k, each in _own_weights(model).items() if each.requires_grad}
    model.set_hc_backend("reference")

    def connections_alone(embeddings: Tensor, *_: Tensor) -> Any:
        state = decoder.start_state(embeddings)
        for connection in (each for layer in decoder.layers for each in (layer.attn_hc, layer.ffn_hc)):
            x, carry, write = connection(state)
            state = write(carry, x.sin() / 2)
        return decoder.hc_head(shown(state))

    embeddings = torch.randn(1, 2, model.config.hidden_size, dtype=torch.float64, requires_grad=True)
    inputs = embeddings, *weights.values()
    gradients = torch.autograd.grad(connections_alone(embeddings).sum(), inputs, allow_unused=True)
    for name, gradient in zip(weights, gradients[1:], strict=True):
        if gradient is None:
            return f"gives {name} no gradient, so DDP would fail on it as an unused parameter"
    # The finite-difference step is large enough for a kind that computes in float32.
    if not torch.autograd.gradcheck(
        connections_alone, inputs, eps=1e-3, atol=1e-4, fast_mode=True, raise_exception=False
    ):
        return "has gradients that do not match finite differences. Check for a detached tensor"
    return _write_with_a_weight(model, ids)


def _write_with_a_weight(model: Any, ids: Tensor) -> str | None:
    layer, embeddings = model.model.layers[0], model.model.embed_tokens(ids).detach()
    carry = layer.attn_hc.read(layer.start_state(embeddings))[1]
    if any(each.requires_grad for each in layer.attn_hc.write(tuple(each.detach() for each in carry), embeddings)):
        return "uses a parameter in `write`, where FSDP2 may have freed it. Use it in `read`, and carry the result"
    return None


@torch.no_grad()
def _bfloat16(model: Any, ids: Tensor) -> str | None:
    try:
        return None if model.float().bfloat16()(ids).logits.isfinite().all() else "is not finite in bfloat16"
    except RuntimeError as error:
        return f"fails in bfloat16 ({error})"
