"""Muon (Jordan et al., 2024) for the hidden matrices, with AdamW for the rest, as one optimizer.

`torch.optim.Muon` takes only 2-D weights, and the experts are stacked. This one has its arithmetic, with
`adjust_lr_fn="match_rms_adamw"` (arXiv 2502.16982), so that one learning rate and one weight decay serve both.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from mhc_configuration.mtp import MTP_COPIES, is_mtp_weight
from modeling_mhc.connections.base import is_connection_weight
from modeling_mhc.precision import FullPrecisionModule

from .optimization import Group

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_ADAMW_RMS = 0.2  # Muon's update is scaled to this RMS, which is typical of AdamW's.


# The row count of each matrix that is fused into one weight. For per-head matrices, the pattern repeats.
Parts = tuple[int, ...]


def hidden_matrices(model: Any) -> dict[nn.Parameter, Parts]:
    """Returns the layers' trained matrices, except those of routers and connections."""
    return {
        weight: _parts_of(f"{path}.{name}".removesuffix(".weight").rpartition(".")[2], weight.shape[-2], model.config)
        for path, module in model.named_modules()
        if ("layers." in path or (is_mtp_weight(path) and not path.endswith(MTP_COPIES)))
        and not isinstance(module, FullPrecisionModule)
        and not is_connection_weight(path)
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim > 1 and weight.requires_grad
    }


def _parts_of(name: str, rows: int, config: Any) -> Parts:
    match name:
        case "gate_up_proj":
            return rows // 2, rows // 2
        case "qkv_proj":
            keys = rows * config.num_key_value_heads // (config.num_attention_heads + 2 * config.num_key_value_heads)
            return rows - 2 * keys, keys, keys
        case "kv_a_proj_with_mqa":
            return config.kv_lora_rank, config.qk_rope_head_dim
        case "kv_b_proj" if config.qk_nope_head_dim:
            return config.qk_nope_head_dim, config.v_head_dim
    return (rows,)


def with_muon_groups(groups: list[Group], model: nn.Module) -> list[Group]:
    """Moves the hidden matrices out of the first of `parameter_groups`, into a last group that has `use_muon`."""
    (first, *others), hidden = groups, hidden_matrices(model)
    remaining = first | {"params": [weight for weight in first["params"] if weight not in hidden]}
    return [remaining, *others, first | {"params": list(hidden), "use_muon": True}]


class Muon(Optimizer):
    """A group that has `use_muon` takes Muon's step, and any other AdamW's."""

    def __init__(
        self, groups: list[Group], parts: dict[nn.Parameter, Parts], lr: float, betas: tuple[float, float], eps: float
    ) -> None:
        self._parts = parts
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0, "use_muon": False})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                (self._muon_step if group["use_muon"] else self._adamw_step)(weights, group)
        return loss

    def _muon_step(self, weights: list[Any], group: Group) -> None:
        for weight in weights:
            if not (state := self.state[weight]):
                state["momentum"] = torch.zeros_like(weight)
            nesterov = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(_update(nesterov, self._parts[weight]), alpha=group["lr"])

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


def _update(direction: Tensor, parts: Parts) -> Tensor:
    if isinstance(direction, DTensor):
        # Each rank orthogonalises whole experts from a stack. Any other matrix is gathered in full.
        mesh = direction.device_mesh
        whole: list[Placement] = [Replicate()] * mesh.ndim
        if direction.ndim == 3:
            in_place_of_rows = Replicate() if Shard(0) in direction.placements else Shard(0)
            whole = [in_place_of_rows if each == Shard(1) else each for each in direction.placements]
        local = _update(direction.redistribute(mesh, whole).to_local(), parts)
        update = DTensor.from_local(local, mesh, whole, shape=direction.shape, stride=direction.stride())
        return update.redistribute(mesh, direction.placements)
    by_head = direction.unflatten(-2, (direction.shape[-2] // sum(parts), sum(parts)))
    return torch.cat([_matrix_update(part) for part in by_head.split(parts, dim=-2)], dim=-2).flatten(-3, -2)


def _matrix_update(part: Tensor) -> Tensor:
    """Returns the update for `[..., heads, rows, columns]`, whose heads together make one matrix."""
    rows, columns = part.shape[-3] * part.shape[-2], part.shape[-1]
    matrices = _orthogonalised(part.reshape(part.numel() // (rows * columns), rows, columns))
    return matrices.reshape(part.shape).to(part.dtype).mul_(_ADAMW_RMS * max(rows, columns) ** 0.5)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Returns `[count, rows, columns]`, with each matrix's singular values brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:  # The products are cheaper for a wide matrix than a tall one.
        return _orthogonalised(matrices.mT).mT
    x: Tensor = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if x.is_cuda else x  # Most CPUs are slower in bfloat16.
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
