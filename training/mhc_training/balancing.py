"""Loss-free expert balancing (arXiv 2408.15664). Transformers routes by the bias but never updates it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter


class ExpertBalancer:
    """Counts each expert's tokens in training, and moves its routing bias towards an even load at each `step`."""

    def __init__(self, model: nn.Module, rate: float) -> None:
        self.rate = rate
        self.routers = [module for module in model.modules() if isinstance(module, DeepseekV3TopkRouter)]
        # Not buffers, which DDP would overwrite with the first rank's.
        self.loads: dict[int, Tensor] = {}
        self.max_violation: float | None = None
        self._counting = False
        # Checkpointing runs the routers again in the backward pass, but outside the model's own call.
        self._hooks = [
            model.register_forward_pre_hook(self._start_counting),
            model.register_forward_hook(self._stop_counting, always_call=True),
            *(router.register_forward_hook(partial(self._count, index)) for index, router in enumerate(self.routers)),
        ]

    def _start_counting(self, model: nn.Module, args: object) -> None:
        self._counting = model.training

    def _stop_counting(self, *_: object) -> None:
        self._counting = False

    def _count(self, index: int, router: Any, args: object, output: tuple[Tensor, Tensor, Tensor]) -> None:
        if self._counting:
            chosen = output[2].flatten()
            # Not bincount, which waits for the GPU.
            load = self.loads.get(index, chosen.new_zeros(router.num_experts))
            self.loads[index] = load.scatter_add(0, chosen, torch.ones_like(chosen))

    @torch.no_grad()
    def step(self) -> None:
        """Call after each optimizer step. Sets `max_violation`: largest load / mean load - 1, averaged over layers."""
        if not self.loads:
            return
        loads = torch.stack([self.loads.pop(index) for index in range(len(self.routers))])
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(loads)
        totals, experts = loads.sum(-1, keepdim=True), loads.shape[-1]
        # sign(mean load - load), in integers so that a tie is exact.
        for router, direction in zip(self.routers, torch.sign(totals - experts * loads), strict=True):
            router.e_score_correction_bias.add_(direction, alpha=self.rate)
        self.max_violation = float((experts * loads.amax(-1, keepdim=True) / totals - 1).mean())

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()
