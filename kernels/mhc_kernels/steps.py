"""A connection's steps on whichever path: prepare the streams, read them, and write the branch's output back."""

from collections.abc import Callable

import torch
from torch import Tensor

from . import fused, reference
from .reference import MapMaker, Settings

# From a path and prepared streams to what `write_back` mixes, the branch's input, and the maps.
Reader = Callable[[str, Tensor], tuple[Tensor, Tensor, Tensor]]


def prepare(path: str, streams: Tensor) -> Tensor:
    """The streams in the form that the path saves them in."""
    return reference.widen(streams) if path == "reference" else streams.contiguous()


def read_mhc(
    path: str, x: Tensor, fn: Tensor, base: Tensor, scale: Tensor, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    if path != "reference":
        return fused.read(path, x, fn, base, scale, settings)
    return read_with(path, x, lambda x, _: reference.compute_maps(x, fn, base, scale, settings))


def read_with(path: str, x: Tensor, make_maps: MapMaker) -> tuple[Tensor, Tensor, Tensor]:
    if path != "reference":
        return fused.read_with(path, x, make_maps)
    with reference.without_autocast(x.device):
        maps = make_maps(x, reference.project).to(x.dtype)
    return x, reference.read(x, maps[..., : x.shape[-2]]), maps


def write_back(path: str, x: Tensor, branch_output: Tensor, maps: Tensor, dtype: torch.dtype) -> Tensor:
    if path != "reference":
        return fused.write(path, x, branch_output, maps)
    _, post, comb = reference.split_maps(maps, n=x.shape[-2])
    return reference.write(x, branch_output, post, comb).to(dtype)
