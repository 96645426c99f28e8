"""Muon (Jordan et al., 2024) for the hidden matrices, with AdamW for the rest, as one optimizer.

`torch.optim.Muon` takes only 2-D weights, and the experts are stacked. This one has its arithmetic, with
`adjust_lr_fn="match_rms_adamw"` (arXiv 2502.16982), so that one rate and one weight decay serve both parts.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from modeling_mhc.precision import FullPrecisionModule

from .optimization import Group

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5
_ADAMW_RMS = 0.2  # Of a typical AdamW update.


def hidden_matrices(model: nn.Module) -> dict[nn.Parameter, int]:
    """The layers' trained matrices but for routers and connections, each with how many it joins along its rows."""
    return {
        weight: 2 if name == "gate_up_proj" else 1
        for path, module in model.named_modules()
        if "layers." in path and not isinstance(module, FullPrecisionModule)
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim > 1 and weight.requires_grad
    }


def with_muon_groups(groups: list[Group], model: nn.Module) -> list[Group]:
    """Moves the hidden matrices out of the first of `parameter_groups`, into groups that have `joined`."""
    (first, *others), hidden = groups, hidden_matrices(model)
    moved = [
        first | {"params": [weight for weight in hidden if hidden[weight] == joined], "joined": joined}
        for joined in sorted(set(hidden.values()))
    ]
    return [first | {"params": [weight for weight in first["params"] if weight not in hidden]}, *others, *moved]


class Muon(Optimizer):
    """A group whose `joined` is above 0 takes Muon's step, and any other AdamW's."""

    def __init__(self, groups: list[Group], lr: float, betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0, "joined": 0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                (self._muon_step if group["joined"] else self._adamw_step)(weights, group)
        return loss

    def _muon_step(self, weights: list[Any], group: Group) -> None:
        for weight in weights:
            if not (state := self.state[weight]):
                state["momentum"] = torch.zeros_like(weight)
            nesterov = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(_update(nesterov, group["joined"]), alpha=group["lr"])

    def _adamw_step(self, weights: list[Any], group: Group) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update(
                    step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                )
        means, squares, steps = ([state[key] for state in states] for key in ("exp_avg", "exp_avg_sq", "step"))
        gradients, (beta1, beta2) = [weight.grad for weight in weights], group["betas"]
        options: Group = {key: group[key] for key in ("lr", "eps", "weight_decay")}
        options |= {"amsgrad": False, "maximize": False}
        adamw(weights, gradients, means, squares, [], steps, beta1=beta1, beta2=beta2, **options)


def _update(direction: Tensor, joined: int) -> Tensor:
    if isinstance(direction, DTensor):
        # Each process takes whole experts of a stack. Any other matrix is gathered.
        mesh = direction.device_mesh
        whole: list[Placement] = [Replicate()] * mesh.ndim
        if direction.ndim == 3:
            in_place_of_rows = Replicate() if Shard(0) in direction.placements else Shard(0)
            whole = [in_place_of_rows if each == Shard(1) else each for each in direction.placements]
        local = _update(direction.redistribute(mesh, whole).to_local(), joined)
        update = DTensor.from_local(local, mesh, whole, shape=direction.shape, stride=direction.stride())
        return update.redistribute(mesh, direction.placements)
    rows, columns = direction.shape[-2] // joined, direction.shape[-1]
    matrices = _orthogonalised(direction.reshape(direction.numel() // (rows * columns), rows, columns))
    return matrices.reshape(direction.shape).to(direction.dtype).mul_(_ADAMW_RMS * max(rows, columns) ** 0.5)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """`[count, rows, columns]`, with each one's singular values brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:  # The products are cheaper the wide way round.
        return _orthogonalised(matrices.mT).mT
    x: Tensor = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if x.is_cuda else x  # Most CPUs are slower in it.
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
