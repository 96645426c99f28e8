"""The variants of mHC's kernels, as `comparison.Variant` defines them. Each is checked before its first launch.

The float64 side gives the gradients in the form in which `autograd.py` passes them from one launch to the next.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import reference
from .autograd import Write, step, write_back
from .comparison import TOKENS, Named, Random
from .reference import FREE, MapSource, Norm, Settings, Weights, count_rows

MAX_FUSED_STREAMS = 8
_NORM_EPS = 1e-6


def too_many_streams(n: int) -> str | None:
    return f"it takes at most {MAX_FUSED_STREAMS} streams, not {n}" if n > MAX_FUSED_STREAMS else None


class StepVariant(NamedTuple):
    """A step on streams `[..., n, width]` of this device and dtype."""

    device: torch.device
    dtype: torch.dtype
    n: int
    width: int
    settings: Settings | None = None  # None if PyTorch computes the maps.
    output_dtype: torch.dtype | None = None  # This is None unless the previous write is fused into the step.
    norm_weight_dtype: torch.dtype | None = None  # None if no norm is fused into the step.
    norm_dtype: torch.dtype | None = None  # The dtype of the fused norm's output.
    has_backward: bool = False

    @property
    def token_size(self) -> int:
        return self.n * self.width

    @property
    def weight_names(self) -> tuple[str, ...]:
        return "fn", "base and scale", "norm weight"

    def obstacle(self) -> str | None:
        return too_many_streams(self.n)

    def random_inputs(self, random: Random) -> Named:
        n, width, inputs = self.n, self.width, _random_streams(self, random)
        if self.norm_weight_dtype is not None:
            inputs["norm weight"] = (1 + random(width) / 4).to(self.norm_weight_dtype)
        if self.settings is not None:
            is_free, rows = self.settings.gate == FREE, count_rows(n, self.settings.gate)
            fn = random(n + 2, width) if is_free else random(rows, n * width)
            inputs["fn"] = fn / fn.shape[1] ** 0.5
            # Base and scale share one error, since the three sums in scale's gradient may all happen to cancel.
            inputs["base and scale"] = torch.cat([random(rows), fn.new_tensor([0.5, 1.0, 2.0])])
        return inputs

    def random_upstream(self, outputs: Named, copies: int, random: Random) -> Named:
        upstream = {name: random(each.shape) for name, each in outputs.items()}
        dtypes = {"streams": self.dtype, "maps": torch.float32, "branch input": self.norm_dtype or self.dtype}
        # Scale this up to the size of pre's gradient, which would otherwise hide it.
        upstream["maps"] *= self.width**0.5
        # A norm's backward pass removes the gradient's component along its output, so give the gradient one.
        if self.norm_dtype is not None:
            upstream["branch input"] += outputs["branch input"]
        # The sum over the copies must fit in a float16 norm weight's gradient.
        return {name: (each / copies**0.5).to(dtypes[name]) for name, each in upstream.items()}

    def fused(self, backend: str, inputs: Named) -> Named:
        streams, last_maps = inputs["streams"], inputs["last maps"]
        last = streams if self.output_dtype is None else Write(streams, inputs["branch output"], last_maps)
        source: MapSource = self._weights(inputs) or (lambda x, project: last_maps)
        read = step(backend, last, source, self._norm(inputs), last_maps if self._is_delayed() else None)
        # Adding `last_maps` gives them a gradient in every variant.
        return {"streams": read.mixed, "branch input": read.branch_input, "maps": read.maps + last_maps}

    def in_float64(self, backend: str, inputs: Named) -> Named:
        x = inputs["streams"] if self.output_dtype is None else _written_in_float64(self, backend, inputs)
        last_maps, weights, norm = inputs["last maps"], self._weights(inputs), self._norm(inputs)
        maps = last_maps if weights is None else reference.compute_maps(x, *weights)
        hidden = reference.read(x, (last_maps if self._is_delayed() else maps)[..., : self.n])
        comb = reference.split_maps(maps, self.n)[2]
        return {
            "streams": _with_gradient_of((comb if backend == "cpu" else comb.detach()).mT @ x, x),
            "branch input": hidden if norm is None else reference.rms_norm(hidden, norm._replace(dtype=torch.float64)),
            "maps": maps + last_maps,
        }

    def _norm(self, inputs: Named) -> Norm | None:
        return None if self.norm_dtype is None else Norm(inputs["norm weight"], _NORM_EPS, self.norm_dtype)

    def _weights(self, inputs: Named) -> Weights | None:
        if self.settings is None:
            return None
        base, scale = inputs["base and scale"][:-3], inputs["base and scale"][-3:]
        return Weights(inputs["fn"], base, scale, self.settings)

    def _is_delayed(self) -> bool:
        return self.settings is not None and self.settings.is_delayed


class WriteVariant(NamedTuple):
    """A write on its own."""

    device: torch.device
    dtype: torch.dtype
    n: int
    width: int
    output_dtype: torch.dtype
    has_backward: bool = False

    @property
    def token_size(self) -> int:
        return self.n * self.width

    @property
    def weight_names(self) -> tuple[str, ...]:
        return ()

    def obstacle(self) -> str | None:
        return too_many_streams(self.n)

    def random_inputs(self, random: Random) -> Named:
        return _random_streams(self, random)

    def random_upstream(self, outputs: Named, copies: int, random: Random) -> Named:
        return {"streams": (random(outputs["streams"].shape) / copies**0.5).to(self.dtype)}

    def fused(self, backend: str, inputs: Named) -> Named:
        write = Write(inputs["streams"], inputs["branch output"], inputs["last maps"])
        return {"streams": write_back(backend, write, self.dtype)}

    def in_float64(self, backend: str, inputs: Named) -> Named:
        return {"streams": _written_in_float64(self, backend, inputs)}


def _random_streams(variant: StepVariant | WriteVariant, random: Random) -> Named:
    """Returns the streams, and what is to be written on them."""
    n, width = variant.n, variant.width
    maps = random(TOKENS, n * (n + 2))
    inputs = {
        "streams": random(TOKENS, n, width).to(variant.dtype),
        # Keep the maps away from 0: after a pre of nearly 0, a norm would magnify rounding errors.
        "last maps": (maps + maps.sign()) / (2 * n**0.5),
    }
    if variant.output_dtype is not None:
        inputs["branch output"] = random(TOKENS, width).to(variant.output_dtype)
    return inputs


def _written_in_float64(variant: StepVariant | WriteVariant, backend: str, inputs: Named) -> Tensor:
    """`cpu` adds comb's gradient in the read, and `triton` in the write."""
    x = inputs["streams"]
    _, post, comb = reference.split_maps(inputs["last maps"], variant.n)
    written = reference.write(x.detach(), inputs["branch output"], post, comb.detach() if backend == "cpu" else comb)
    return _with_gradient_of(written + x, written.to(variant.dtype))


def _with_gradient_of(source: Tensor, values: Tensor) -> Tensor:
    """Returns `values`, whose gradient goes to `source`."""
    return values.detach() + (source - source.detach())
