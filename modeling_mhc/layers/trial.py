"""Takes a few made-up tokens through a kind's connections alone, with no attention and no MLP."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..connections import build_connection, build_head
from ..connections.base import InexactError, StreamConnection
from ..connections.protocol import BackendModule, State, checked_state, shown
from ..precision import in_float32

TRIAL_TOKENS = 2, 3


class Sublayer(NamedTuple):
    state: State  # The state before the sublayer.
    input: Tensor
    residual: Tensor  # The sublayer's input in a plain residual network.


@torch.no_grad()
def _trial(config: Any, dtype: torch.dtype) -> Iterator[Sublayer]:
    """Yields each sublayer's state and input, and last the head's."""
    generator, sublayers = torch.Generator().manual_seed(0), 2 * config.num_hidden_layers
    shape = sublayers + 1, *TRIAL_TOKENS, config.hidden_size
    residual, *outputs = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(dtype)
    for index, output in enumerate(outputs):
        with torch.device("cpu"):
            connection = build_connection(config, index).eval()
        connection.backend = "reference"
        if index == 0:
            state = checked_state(connection.start(residual, config), residual, f"{type(connection).__name__}.start")
        x, carry, write = connection(state)
        yield Sublayer(state, x, residual)
        state, residual = write(carry, output), residual + output
    with torch.device("cpu"), in_float32():
        head = build_head(config, connection)
        if isinstance(head, BackendModule):
            head.backend = "reference"
        hidden = head(shown(state))
    for source, result in (("hidden", connection.hidden(state)), ("head", hidden)):
        if not isinstance(result, Tensor) or result.shape != residual.shape:
            got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"{type(connection).__name__}.{source} must give {list(residual.shape)}; got {got}.")
    yield Sublayer(state, hidden, residual)


def states_between_layers(config: Any, dtype: torch.dtype = torch.float32) -> list[State]:
    """Returns the state of `TRIAL_TOKENS` before each layer and after the last. Wrong shapes are refused."""
    return [sublayer.state for sublayer in _trial(config, dtype)][::2]


def check_upgrade(config: Any) -> None:
    """Raises if no initialisation of this kind keeps a trained model's function."""
    with torch.device("meta"):
        connection = build_connection(config, 0)
    if isinstance(connection, StreamConnection):
        connection.initial_values(exact=True)
    elif connection.has_own_norm or not all(
        torch.allclose(each.input, each.residual, rtol=1e-4, atol=1e-4) for each in _trial(config, torch.float32)
    ):
        raise InexactError(
            f"A trained model cannot be upgraded to hc_kind {config.hc_kind!r}: it does not start as a plain "
            "residual connection, so the logits would change. Train from scratch, or choose another hc_kind."
        )
