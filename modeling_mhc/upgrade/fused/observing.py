"""Lets a caller see what goes into a connection, while its layer stays on the fused kernels.

Any other hook makes the layer run Transformers' own code, since that hook may depend on the stock arguments.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ...connections.protocol import State, settled

OBSERVING_HOOKS = __name__


def observe_state(connection: nn.Module, see: Callable[[nn.Module, State], None]) -> RemovableHandle:
    """Calls `see(connection, state)` before each call of a connection, ours or Transformers' own.

    The state holds the streams, or for attention residuals the stack of finished blocks and then the other sources.
    """

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        state = settled(args[0]) if isinstance(args[0], tuple) else args
        # A fused read of attention residuals adds `output` inside the kernel, so add it here too.
        if (output := kwargs.get("output")) is not None:
            state = *state[:-1], state[-1].float() + output
        see(module, state)

    return connection.register_forward_pre_hook(hook, with_kwargs=True)
