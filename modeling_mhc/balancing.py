"""DeepSeek-V3's expert balancing (arXiv 2412.19437). Transformers routes by the bias, but never updates it."""

import logging
import math
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds", "labels")
_NO_GRADIENT = (
    "The sequence-wise balance loss has no gradient under reentrant checkpointing. "
    "Pass use_reentrant=False, or set sequence_loss_weight to 0."
)

_balancers: "weakref.WeakValueDictionary[int, ExpertBalancer]" = weakref.WeakValueDictionary()
# DataParallel runs its replicas in threads. `open` is the pass being counted, if there is one.
_this_thread = threading.local()


class _Pass:
    """One call of a model. Checkpointing runs the routers again in the backward pass, but outside of it."""

    def __init__(self, balancer: "ExpertBalancer", model: nn.Module) -> None:
        self.balancer, self.model = balancer, model
        self.routed: dict[Any, tuple[Tensor, Tensor]] = {}  # Each router's logits, and the experts that it chose.
        self.has_gradient = True


def _open_pass() -> _Pass | None:
    return getattr(_this_thread, "open", None)


def _record(router: Any, args: object, output: tuple[Tensor, Tensor, Tensor]) -> None:
    if (current := _open_pass()) is not None:
        current.routed[router] = output[0], output[2]
        current.has_gradient &= torch.is_grad_enabled()


class ExpertBalancer:
    """Balances a model's experts at these rates, in place of those in its config, and reports how even they are.

    It counts each expert's tokens in training, and moves the routing bias towards an even load at each optimizer step.
    It also adds the gradient of the sequence-wise balance loss to the model's `loss`, whose value stays the same.

    Args:
        model: The module that the training loop calls, or one that this wraps and calls, as DDP does.
        rate: How far a bias moves in one step: by default the config's `bias_update_rate`, or 0.001 if that is 0.
            A router whose weight is frozen keeps its bias.
        sequence_loss_weight: Of the sequence-wise loss.

    Attributes:
        max_violation: At the last step, largest load / mean load - 1, averaged over the layers.
        sequence_loss: That of the last forward pass, with its weight. Add it yourself if you pass no `labels`.
    """

    _group: Any = None  # The processes that have these routers. None is all.
    _max_violation: Tensor | None = None
    _routers_in_use = 0
    sequence_loss: Tensor | float = 0.0

    def __init__(self, model: nn.Module, rate: float | None = None, sequence_loss_weight: float = 1e-4) -> None:
        if rate is None:
            configs = (getattr(module, "config", None) for module in model.modules())
            rate = next(filter(None, (getattr(config, "bias_update_rate", 0) for config in configs)), 0.001)
        if not (0 <= rate < math.inf and 0 <= sequence_loss_weight < math.inf):
            raise ValueError(
                f"rate and sequence_loss_weight must be at least 0; got {rate} and {sequence_loss_weight}."
            )
        self.rate, self.sequence_loss_weight = rate, sequence_loss_weight
        self._attach(model)

    def _attach(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # With no cycle, `del model` frees the card's memory at once.
        _balancers[id(self)] = self
        self._hooks = [
            model.register_forward_pre_hook(self._begin_pass),
            model.register_forward_hook(self._end_pass, with_kwargs=True, always_call=True, prepend=True),
        ]
        for router in self._routers:
            # On the router, so that no two balancers can both use a count. DDP would overwrite a buffer.
            router.loads_by_device = {}
            self._hooks.append(router.register_forward_hook(_record))
        # Or `torch.compile` could not trace a checkpointed layer, in which a router is recorded.
        if hasattr(torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint"):
            torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": self._model(), "sequence_loss": 0.0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _model=weakref.ref(state["_model"]))
        _balancers[id(self)] = self

    @property
    def _routers(self) -> list[Any]:
        """Looked up anew, since PEFT trains a copy of a router."""
        model = self._model()
        return [] if model is None else _routers_of(model)

    @property
    def max_violation(self) -> float | None:
        # Read only when asked for, so that a step need not wait for the card.
        return None if self._max_violation is None else float(self._max_violation)

    def _begin_pass(self, model: nn.Module, args: object) -> None:
        _this_thread.open = _Pass(self, model) if model.training and torch.is_grad_enabled() else None

    def _end_pass(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        if (ended := _open_pass()) is None or ended.balancer is not self:
            return None
        _this_thread.open = None
        if not ended.routed or output is None:
            return None
        inputs = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
        is_token = _token_mask(inputs)
        for router, (logits, chosen) in ended.routed.items():
            load = _count_by_sequence(chosen, is_token, experts=logits.shape[-1]).sum(0)
            router.loads_by_device[load.device] = router.loads_by_device.get(load.device, 0) + load
        if not self.sequence_loss_weight:
            return None
        losses = [self._loss_of(logits, chosen, is_token) for logits, chosen in ended.routed.values()]
        loss = self.sequence_loss_weight * sum(losses[1:], losses[0])
        self._keep(loss, ended.has_gradient)
        return _with_gradient_of(loss, output, inputs)

    def _loss_of(self, logits: Tensor, chosen: Tensor, is_token: Tensor) -> Tensor:
        chosen = logits.detach().topk(chosen.shape[-1]).indices  # The paper's eq. 18 leaves out the bias.
        counts = _count_by_sequence(chosen, is_token, experts=logits.shape[-1])
        return _sequence_loss(logits, counts, is_token.to(logits.device)).to(is_token.device)

    def _keep(self, loss: Tensor, has_gradient: bool) -> None:
        if not has_gradient:
            raise ValueError(_NO_GRADIENT)
        self.sequence_loss = loss

    def step(self) -> None:
        """Moves the biases by the tokens counted so far, on every process. A torch optimizer's step does so itself."""
        self.sequence_loss = 0.0
        self._move_biases()

    @torch.no_grad()
    def _move_biases(self) -> None:
        routers = [router for router in self._routers if router.loads_by_device]
        if not routers:
            return
        device = next(iter(routers[0].loads_by_device))
        by_router: list[Any] = [sum(load.to(device) for load in each.loads_by_device.values()) for each in routers]
        loads = torch.stack(by_router)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(loads, group=self._group)
        totals, experts = loads.sum(-1, keepdim=True), loads.shape[-1]
        # sign(mean load - load), in integers so that a tie is exact.
        for router, direction in zip(routers, torch.sign(totals - experts * loads), strict=True):
            router.loads_by_device.clear()
            if router.weight.requires_grad:  # An adapter would not save the bias of a frozen one.
                bias = router.e_score_correction_bias
                bias.add_(direction.to(bias.device), alpha=self.rate)
        self._routers_in_use = len(routers)
        self._max_violation = (experts * loads.amax(-1, keepdim=True) / totals - 1).mean()

    def _follow(self, optimizer: torch.optim.Optimizer) -> None:
        trained = next((each for each in self._routers if each.loads_by_device and each.weight.requires_grad), None)
        if trained is not None and _steps(optimizer, trained.weight):
            self._move_biases()

    def remove(self) -> None:
        """Takes its hooks off the model, which goes back to the rates in its config."""
        _balancers.pop(id(self), None)
        for hook in self._hooks:
            hook.remove()


class OwnBalancer(ExpertBalancer):
    """The one that a model has by itself. It goes by the config, and gives way to any other."""

    def __init__(self, model: Any) -> None:
        self._config = model.config
        self._attach(model)

    rate: Any = property(lambda self: self._config.bias_update_rate)
    sequence_loss_weight: Any = property(lambda self: self._config.sequence_loss_weight)

    def _begin_pass(self, model: nn.Module, args: object) -> None:
        if not (model.training and (self.rate or self.sequence_loss_weight)):
            return
        # Not any open pass, since Ctrl-C leaves one behind.
        outer = _open_pass()
        is_inside = outer is not None and outer.model is not model and model in outer.model.modules()
        if not is_inside and any(router.weight.requires_grad for router in _routers_of(model)):
            super()._begin_pass(model, args)

    def _keep(self, loss: Tensor, has_gradient: bool) -> None:
        """Nobody could read it, and it would hold on to the graph. The biases balance the experts without it."""
        if not (has_gradient or torch.compiler.is_compiling()):
            logger: Any = logging.getLogger("modeling_mhc")
            logger.warning_once(_NO_GRADIENT)


def _routers_of(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, DeepseekV3TopkRouter)]


def _steps(optimizer: torch.optim.Optimizer, weight: Tensor) -> bool:
    """DeepSpeed and FSDP1 give the optimizer flat copies. One side is then a plain tensor, and there is no telling."""
    held = [each for group in optimizer.param_groups for each in group["params"]]
    return any(each is weight for each in held) or not all(isinstance(each, nn.Parameter) for each in (weight, *held))


def _after_step(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    # The first to come uses up the counts: the user's latest, and else the model's own.
    for balancer in sorted(_balancers.values(), key=lambda each: not isinstance(each, OwnBalancer))[::-1]:
        balancer._follow(optimizer)


def _before_step(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """As early as the passes are over: within ZeRO's step, only one process's own optimizer has a given weight."""
    if not any(map(callable, (*args, *kwargs.values()))):  # A closure would make further passes.
        _after_step(optimizer, args, kwargs)


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)


def _token_mask(inputs: dict[str, Any]) -> Tensor:
    """`[batch, seq]`: 0 for padding, else 1."""
    tokens = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask[:, -tokens.shape[1] :].ne(0).long()
    return torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device)


def _count_by_sequence(chosen: Tensor, is_token: Tensor, experts: int) -> Tensor:
    """`[batch, experts]`. Not by bincount, which waits for the GPU."""
    weights = is_token.to(chosen.device).repeat_interleave(chosen.shape[-1], dim=1)
    return weights.new_zeros(len(weights), experts).scatter_add(1, chosen.reshape(weights.shape), weights)


def _sequence_loss(logits: Tensor, counts: Tensor, is_token: Tensor) -> Tensor:
    """sum_i f_i P_i, averaged over the sequences."""
    shares = torch.nn.functional.logsigmoid(logits.float()).softmax(-1).view(*is_token.shape, -1)
    mean_shares = (shares * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True).clamp(min=1)
    relative_loads = counts.shape[-1] * counts / counts.sum(-1, keepdim=True).clamp(min=1)
    return torch.sum(relative_loads * mean_shares, -1).mean()


def _with_gradient_of(loss: Tensor, output: Any, inputs: dict[str, Any]) -> Any:
    """The output, whose own loss keeps its value. None if it has no loss."""
    labels, own = inputs.get("labels"), output[0] if isinstance(output, tuple) else getattr(output, "loss", None)
    if labels is None or own is None or own.ndim:
        return None
    if (batch_items := inputs.get("num_items_in_batch")) is not None:
        # The model's loss is then this pass's share of the whole batch's, and ours must be too.
        scored = (labels[:, 1:] if labels.ndim == 2 else labels).ne(-100).sum()
        loss = loss * (scored / batch_items).to(loss.device)
    total = own + (loss - loss.detach()).to(own.device)
    if isinstance(output, tuple):
        return total, *output[1:]
    output.loss = total
    return output
