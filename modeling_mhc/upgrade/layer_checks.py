"""Checks that a stock layer does what our forward pass does in its place. Another Transformers may have changed it."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from ..hf_compat import has_foreign_forward

SUBLAYERS = {"self_attn", "mlp", "input_layernorm", "post_attention_layernorm"}


def stock_class(ours: Any) -> Any:
    """The class of Transformers' that one of ours stands in for."""
    return ours.__bases__[-1]


def check_class(module: nn.Module, expected: Iterable[type], children: set[str] | None = None) -> None:
    name, expected = type(module).__name__, list(expected)
    if type(module) not in expected:
        raise ValueError(f"This model has a {name} where Transformers' own {expected[0].__name__} should be.")
    if has_foreign_forward(module):
        raise ValueError(f"Another library has replaced the forward pass of this model's {name}.")
    if children is not None and (odd := children ^ {child for child, _ in module.named_children()}):
        raise ValueError(f"This model's {name} is not as expected: it differs in {', '.join(sorted(odd))}.")


def check_same_forward(
    our_class: Any, shape: tuple[int, ...], parts: Callable[[bool], dict[str, Any]], returns: int = 2
) -> None:
    """Runs it and its stock class on made-up sublayers, and compares their results and what the sublayers were given.

    `parts(is_ours)` has the layer's other attributes. The attention returns `returns` values, or a bare tensor for 0.
    """
    stock = stock_class(our_class)
    parameters = list(inspect.signature(stock.forward).parameters.values())[2:]
    arguments = {each.name: each.name for each in parameters if each.kind != each.VAR_KEYWORD} | {"other": "other"}

    def run(layer_class: Any) -> tuple[Tensor, list[object]]:
        given: list[object] = []

        def attention(hidden_states: Tensor, **kwargs: Any) -> Any:
            given.append(kwargs)
            return (hidden_states.sin(), "second", "third")[:returns] if returns else hidden_states.sin()

        def mlp(hidden_states: Tensor, **kwargs: Any) -> Tensor:
            given.append(kwargs)
            return hidden_states.cos()

        norms = {"input_layernorm": torch.tanh, "post_attention_layernorm": torch.sigmoid}
        layer = object.__new__(layer_class)
        vars(layer).update(norms | parts(layer_class is our_class), self_attn=attention, mlp=mlp)
        output = layer_class.forward(layer, made_up(*shape), **arguments)
        streams, *rest = output if isinstance(output, tuple) else (output,)
        return streams.reshape(shape), [*given, *rest]

    try:
        with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
            (expected, expected_rest), (actual, actual_rest) = run(stock), run(our_class)
        is_same, cause = expected_rest == actual_rest and torch.allclose(actual, expected, atol=1e-4), None
    except Exception as error:  # Whatever a changed layer raises on these parts.
        is_same, cause = False, error
    if not is_same:
        raise ValueError(
            f"{stock.__name__} in Transformers {transformers.__version__} does not compute what this release of "
            "mhc-transformers expects of it."
        ) from cause


def made_up(*shape: int) -> Tensor:
    """Values with no pattern that matters, which leave the random state alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=torch.float32)
