"""Expert balancing in a pipeline, where the routers and the loss are on different processes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..balancing import ExpertBalancer
from .sharding import Meshes


class _AlsoMinimising(torch.autograd.Function):
    """Gives a stage's own loss a gradient whenever its output gets one."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, loss: Tensor) -> Tensor:
        ctx.one = torch.ones_like(loss)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return grad, ctx.one


class StageBalancer(ExpertBalancer):
    """For the routers of one process's stages."""

    def __init__(self, *arguments: Any, stages: Iterable[nn.Module], meshes: Meshes, micro_batches: int) -> None:
        super().__init__(*arguments)
        self._group, self._meshes, self._micro_batches = meshes.data.get_group(), meshes, micro_batches
        for stage in stages:
            self._hooks.append(stage.register_forward_pre_hook(self._begin_pass))
            self._hooks.append(stage.register_forward_hook(self._end_stage, with_kwargs=True, prepend=True))

    def _end_stage(self, stage: nn.Module, args: object, kwargs: dict[str, Any], output: Tensor) -> Any:
        self.sequence_loss = 0.0
        self._end_pass(stage, (), kwargs, output)
        loss: Tensor | float = self.sequence_loss
        if not isinstance(loss, Tensor):
            return None
        first, *rest = output if isinstance(output, tuple) else (output,)
        first = _AlsoMinimising.apply(first, loss / self._micro_batches)
        return (first, *rest) if isinstance(output, tuple) else first

    def step(self) -> None:
        """The violation is that of all stages."""
        super().step()
        sums = torch.zeros(2, device=self._meshes.pipeline.device_type)
        if self._routers_in_use:
            assert self._max_violation is not None
            sums[0], sums[1] = self._routers_in_use * self._max_violation, self._routers_in_use
        torch.distributed.all_reduce(sums, group=self._meshes.pipeline.get_group())
        self._max_violation = sums[0] / sums[1] if self._routers_in_use or sums[1] else None
