"""A model's weights, handed out one tensor at a time."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..connections.base import is_connection_weight
from .weights import StoredWeights, check_weights, saved_shapes, write_weights


class Weights(NamedTuple):
    config: Any
    shapes: dict[str, Tensor]  # Meta tensors. A tied weight is listed once.
    read: Callable[[str], Tensor]

    def cast(self, dtype: torch.dtype) -> "Weights":
        dtypes = {name: torch.float32 if stays_float32(name) else dtype for name in self.shapes}
        shapes = {name: shape.to(dtypes[name]) for name, shape in self.shapes.items()}
        return Weights(self.config, shapes, lambda name: rounded(name, self.read(name), dtypes[name]))

    def save(self, folder: Path) -> None:
        write_weights(folder, self.config.model_type, self.shapes, ((name, self.read(name)) for name in self.shapes))

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.shapes.values())).dtype


def weights_on_disk(name: str, stored: StoredWeights, model: Any) -> Weights:
    check_weights(name, stored.headers, model, skip=lambda key: False)
    shapes = {key: shape.to(stored.dtype(key)) for key, shape in saved_shapes(model).items()}
    for key, shape in shapes.items():
        if not shape.is_floating_point() or shape.itemsize < 2:
            raise ValueError(f"{name} is quantised: {key} is {shape.dtype}. Use an unquantised copy.")
    return Weights(model.config, shapes, stored.read)


def weights_in_memory(model: Any) -> Weights:
    tensors = saved_shapes(model)
    return Weights(model.config, {name: tensor.to("meta") for name, tensor in tensors.items()}, tensors.__getitem__)


def stays_float32(name: str) -> bool:
    """Returns True for connections and routers. Rounding them would change the mixing and the choice of experts."""
    return is_connection_weight(name) or bool(re.search(r"\.gate\.(weight|e_score_correction_bias)$", name))


def rounded(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if (
        dtype == torch.float16
        and (largest := float(torch.stack(tensor.aminmax()).abs().max())) > torch.finfo(dtype).max
    ):
        raise ValueError(f"{name} holds {largest:.3g}, which is too large for float16. Use bfloat16.")
    return tensor.to(dtype)
