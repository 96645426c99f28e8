"""Checks that a stock layer or decoder does what ours does in its place. Another Transformers may have changed it."""

import copy
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..hf_compat import has_foreign_forward, use_eager_attention


def stock_class(ours: Any) -> Any:
    """Returns the Transformers class that one of ours stands in for."""
    return ours.__bases__[-1]


def check_class(module: nn.Module, expected: Iterable[type], children: set[str] | None = None) -> None:
    name, expected = type(module).__name__, list(expected)
    if type(module) not in expected:
        raise ValueError(f"This model has a {name} where Transformers' own {expected[0].__name__} should be.")
    if has_foreign_forward(module):
        raise ValueError(f"Another library has replaced the forward pass of this model's {name}.")
    if children is not None and (odd := children ^ {child for child, _ in module.named_children()}):
        raise ValueError(f"This model's {name} has missing or unexpected submodules: {', '.join(sorted(odd))}.")


def check_same_forward(our_class: Any, shape: tuple[int, ...], parts: dict[str, Any]) -> None:
    """Runs our class and the stock one on made-up sublayers, and compares their results and the sublayers' arguments.

    `parts` has the layer's other attributes.
    """
    stock = stock_class(our_class)
    parameters = list(inspect.signature(stock.forward).parameters.values())[2:]
    arguments = {each.name: each.name for each in parameters if each.kind != each.VAR_KEYWORD} | {"other": "other"}

    def run(layer_class: Any) -> tuple[Tensor, list[object]]:
        given: list[object] = []

        def attention(hidden_states: Tensor, **kwargs: Any) -> Any:
            given.append(kwargs)
            return hidden_states.sin(), "second"

        def mlp(hidden_states: Tensor, **kwargs: Any) -> Tensor:
            given.append(kwargs)
            return hidden_states.cos()

        norms = {"input_layernorm": torch.tanh, "post_attention_layernorm": torch.sigmoid}
        layer = object.__new__(layer_class)
        vars(layer).update(norms | parts, self_attn=attention, mlp=mlp)
        output = layer_class.forward(layer, made_up(*shape), **arguments)
        streams, *rest = output if isinstance(output, tuple) else (output,)
        return streams.reshape(shape), [*given, *rest]

    with refused_unless_same(stock):
        (expected, expected_rest), (actual, actual_rest) = run(stock), run(our_class)
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)
        if actual_rest != expected_rest:
            raise AssertionError(f"Its sublayers were given {expected_rest}, and ours {actual_rest}.")


def check_same_decoder(our_class: Any, decoder: Any) -> None:
    """Runs a stock decoder on made-up layers, and compares the masks and positions that they get with ours."""
    config, given = copy.deepcopy(decoder.config), []
    use_eager_attention(config)  # Eager attention's masks are plain tensors, which can be compared.
    if getattr(config, "sliding_window", None):
        config.sliding_window = 2
    embeddings, padding = made_up(1, 6, 4), torch.tensor([[0, 1, 1, 1, 1, 1]], device="cpu")
    compared = "attention_mask", "position_ids", "position_embeddings"

    def layer(hidden_states: Tensor, **inputs: Any) -> Tensor:
        given.append([inputs[name] for name in compared])
        return hidden_states

    def rotary_emb(hidden_states: Tensor, position_ids: Tensor, layer_type: str = "") -> Tensor:
        return position_ids + len(layer_type)

    def stand_in(decoder_class: Any) -> Any:
        parts = {
            "config": config,
            "layers": [layer] * len(decoder.layers),
            "rotary_emb": rotary_emb,
            "norm": torch.tanh,
        }
        instance = object.__new__(decoder_class)
        vars(instance).update(vars(decoder) | parts)
        return instance

    with refused_unless_same(type(decoder)):
        stock_forward = inspect.unwrap(type(decoder).forward)
        output = stock_forward(stand_in(type(decoder)), inputs_embeds=embeddings, attention_mask=padding)
        ours = stand_in(our_class)._attention_inputs(embeddings, padding, None, None)[: config.num_hidden_layers]
        torch.testing.assert_close([[inputs[name] for name in compared] for inputs in ours], given)
        torch.testing.assert_close(embeddings.tanh(), output.last_hidden_state)


@contextmanager
def refused_unless_same(stock: type) -> Iterator[None]:
    """Runs a comparison with a stock class on the CPU, and turns its failure into a refusal."""
    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
            yield
    except Exception as error:  # A changed class may raise any exception on our stand-in parts.
        raise ValueError(
            f"{stock.__name__} in Transformers {transformers.__version__} does not compute what this release of "
            "mhc-transformers expects of it."
        ) from error


def made_up(*shape: int) -> Tensor:
    """Returns arbitrary values, and leaves the random state alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=torch.float32)
