"""The connections around a sublayer. `protocol.py` says how a layer uses one.

`mhc_configuration/kinds.py` has the table of kinds. Importing a file here gives its kinds their builders.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.kinds import kind_of

from ..precision import in_float32
from .base import StreamConnection
from .collapse import LearnedCollapse, PlainCollapse
from .constraints import LiteConnection
from .mhc import HyperConnection
from .optimizer_hints import check_optimizer_hints
from .protocol import Connection
from .residual import ResidualConnection
from .rivals.depth_attention import DepthAttentionConnection
from .rivals.embedding_skip import EmbeddingSkipConnection
from .rivals.gated import GatedConnection
from .rivals.kronecker import KroneckerConnection
from .rivals.single_pass import SinglePassConnection
from .unconstrained import UnconstrainedConnection

__all__ = [
    "DepthAttentionConnection",
    "EmbeddingSkipConnection",
    "GatedConnection",
    "HyperConnection",
    "KroneckerConnection",
    "LiteConnection",
    "ResidualConnection",
    "SinglePassConnection",
    "UnconstrainedConnection",
]


def build_connection(config: ModelConfig, index: int) -> Connection:
    connection: Connection = _build_module(partial(kind_of(config).build, config, index), seed=index)
    if isinstance(connection, StreamConnection):
        connection.restrict(config.hc_pre, config.hc_post, config.hc_res)
    return connection


def build_head(config: ModelConfig, connection: Connection) -> nn.Module:
    """Builds the module that turns the last state into the final norm's input."""
    if connection.head is not None:
        return _build_module(partial(connection.head, config), seed=-1)  # type: ignore[no-any-return]
    # A single stream leaves nothing to learn: the final norm would undo any weight.
    is_learned = config.hc_collapse == "learned" and getattr(connection, "num_streams", 1) > 1
    return LearnedCollapse(config) if is_learned else PlainCollapse(type(connection))


def _build_module(build: Callable[[], Any], seed: int) -> Any:
    """Builds a module that keeps its constructor's initialisation, even if it is first built on the meta device."""
    module = _build_with_own_seed(build, seed)
    if not isinstance(module, StreamConnection):
        check_optimizer_hints(module)
        for path, part in module.named_modules():
            part.make_initial_values = partial(_initial_values, build, seed, path)
    return module


def _build_with_own_seed(build: Callable[[], Any], seed: int) -> Any:
    """Builds a module with its own random numbers, so that a seed gives the other weights whatever the kind."""
    with in_float32(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(hash((torch.initial_seed(), seed)))
        module = build()
    for weight in module.parameters():
        if not weight.ndim:  # FSDP2 does not support scalar parameters.
            weight.data = weight.data.reshape(1)
    return module


def _initial_values(build: Callable[[], Any], seed: int, path: str) -> dict[str, Tensor]:
    with torch.device("cpu"):
        part = _build_with_own_seed(build, seed).get_submodule(path)
    return dict(part.named_parameters(recurse=False)) | dict(part.named_buffers(recurse=False))
