"""DeepSeek-V3's expert balancing (arXiv 2412.19437). Transformers routes by the bias, but never updates it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, TrainingArguments
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter


class ExpertBalancer:
    """Counts each expert's tokens in training, and moves its routing bias towards an even load at each `step`.

    It also adds the gradient of the sequence-wise balance loss to the model's `loss`, whose value stays the same.

    Args:
        model: The module that the training loop calls, or one that this wraps and calls, as DDP does.
        rate: How far a bias moves in one step. A router whose weight is frozen keeps its bias.
        sequence_loss_weight: Of the sequence-wise loss.

    Attributes:
        max_violation: At the last step, largest load / mean load - 1, averaged over the layers.
        sequence_loss: That of the last forward pass, with its weight. Add it yourself if you pass no `labels`.
    """

    def __init__(self, model: nn.Module, rate: float = 0.001, sequence_loss_weight: float = 1e-4) -> None:
        if not (0 <= rate < math.inf and 0 <= sequence_loss_weight < math.inf):
            raise ValueError(
                f"rate and sequence_loss_weight must be at least 0; got {rate} and {sequence_loss_weight}."
            )
        self.rate, self.sequence_loss_weight = rate, sequence_loss_weight
        self._counts_routed = False
        self._group: Any = None  # The processes that have these routers. None is all.
        self._max_violation: Tensor | None = None
        self.sequence_loss: Tensor | float = 0.0
        self._routers = [module for module in model.modules() if isinstance(module, DeepseekV3TopkRouter)]
        self._loads: dict[int, Tensor] = {}  # Not buffers, which DDP would overwrite with the first rank's.
        self._routed: dict[int, tuple[Tensor, Tensor]] | None = None
        # Checkpointing runs the routers again in the backward pass, but outside the model's own call.
        self._hooks = [
            model.register_forward_pre_hook(self._begin_pass),
            model.register_forward_hook(self._end_pass, with_kwargs=True, always_call=True, prepend=True),
            *(router.register_forward_hook(partial(self._record, index)) for index, router in enumerate(self._routers)),
        ]

    @property
    def max_violation(self) -> float | None:
        # Read only when asked for, so that a step need not wait for the card.
        return None if self._max_violation is None else float(self._max_violation)

    def _begin_pass(self, model: nn.Module, args: object) -> None:
        self._routed = {} if model.training and torch.is_grad_enabled() else None

    def _record(self, index: int, router: Any, args: object, output: tuple[Tensor, Tensor, Tensor]) -> None:
        if self._routed is not None:
            if self.sequence_loss_weight and not torch.is_grad_enabled():
                raise ValueError(
                    "The sequence-wise balance loss has no gradient under reentrant checkpointing. "
                    "Pass use_reentrant=False, or set sequence_loss_weight to 0."
                )
            self._routed[index] = output[0], output[2]

    def _end_pass(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        routed, self._routed = self._routed, None
        if not routed or output is None:
            return None
        inputs = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
        is_token = _token_mask(inputs)
        loss: Tensor | float = 0.0
        for index, (logits, chosen) in routed.items():
            counts = _count_by_sequence(chosen, is_token.to(chosen.device), experts=logits.shape[-1])
            self._loads[index] = self._loads.get(index, 0) + counts.sum(0)
            if self.sequence_loss_weight:
                if not self._counts_routed:  # The paper's eq. 18 has the top scores without the bias.
                    top = logits.detach().topk(chosen.shape[-1]).indices
                    counts = _count_by_sequence(top, is_token.to(top.device), experts=logits.shape[-1])
                loss = loss + _sequence_loss(logits, counts, is_token.to(logits.device)).to(is_token.device)
        self.sequence_loss = loss = self.sequence_loss_weight * loss
        if not isinstance(loss, Tensor) or inputs.get("labels") is None:
            return None
        if (batch_items := inputs.get("num_items_in_batch")) is not None:
            # The model's loss is then this pass's share of the whole batch's, and ours must be too.
            loss = loss * (_scored_labels(inputs["labels"]) / batch_items).to(loss.device)
        gradient_only = loss - loss.detach()
        if isinstance(output, tuple):
            return output[0] + gradient_only.to(output[0].device), *output[1:]
        output.loss = output.loss + gradient_only.to(output.loss.device)
        return output

    @torch.no_grad()
    def step(self) -> None:
        """Call on every process after each optimizer step."""
        self.sequence_loss = 0.0
        if not self._loads:
            return
        routers = [self._routers[index] for index in self._loads]
        device = next(iter(self._loads.values())).device
        loads = torch.stack([load.to(device) for load in self._loads.values()])
        self._loads = {}
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.all_reduce(loads, group=self._group)
        totals, experts = loads.sum(-1, keepdim=True), loads.shape[-1]
        # sign(mean load - load), in integers so that a tie is exact.
        for router, direction in zip(routers, torch.sign(totals - experts * loads), strict=True):
            if router.weight.requires_grad:  # An adapter would not save the bias of a frozen one.
                bias = router.e_score_correction_bias
                bias.add_(direction.to(bias.device), alpha=self.rate)
        self._max_violation = (experts * loads.amax(-1, keepdim=True) / totals - 1).mean()

    def remove(self) -> None:
        """Takes its hooks off the model."""
        for hook in self._hooks:
            hook.remove()


def _token_mask(inputs: dict[str, Any]) -> Tensor:
    """`[batch, seq]`: 0 for padding, else 1."""
    tokens = inputs["inputs_embeds"] if inputs.get("input_ids") is None else inputs["input_ids"]
    mask = inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return mask[:, -tokens.shape[1] :].ne(0).long()
    return torch.ones(tokens.shape[:2], dtype=torch.long, device=tokens.device)


def _scored_labels(labels: Tensor) -> Tensor:
    return (labels[:, 1:] if labels.ndim == 2 else labels).ne(-100).sum()


def _count_by_sequence(chosen: Tensor, is_token: Tensor, experts: int) -> Tensor:
    """`[batch, experts]`. Not by bincount, which waits for the GPU."""
    weights = is_token.repeat_interleave(chosen.shape[-1], dim=1)
    return weights.new_zeros(len(weights), experts).scatter_add(1, chosen.reshape(weights.shape), weights)


def _sequence_loss(logits: Tensor, counts: Tensor, is_token: Tensor) -> Tensor:
    """sum_i f_i P_i, averaged over the sequences."""
    shares = torch.nn.functional.logsigmoid(logits.float()).softmax(-1).view(*is_token.shape, -1)
    mean_shares = (shares * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True).clamp(min=1)
    relative_loads = counts.shape[-1] * counts / counts.sum(-1, keepdim=True).clamp(min=1)
    return torch.sum(relative_loads * mean_shares, -1).mean()


class ExpertBalancingCallback(TrainerCallback):
    """Runs an `ExpertBalancer`, with these arguments, in Transformers' `Trainer`."""

    _counts_routed = False
    _make_balancer: Callable[..., ExpertBalancer] = ExpertBalancer

    def __init__(self, rate: float = 0.001, sequence_loss_weight: float = 1e-4) -> None:
        self._arguments = rate, sequence_loss_weight
        self.balancer: ExpertBalancer | None = None

    def on_train_begin(self, args: TrainingArguments, *_: object, **kwargs: Any) -> None:
        self.on_train_end()  # An earlier `train` may have ended in an error.
        self.balancer = self._make_balancer(kwargs["model"], *self._arguments)
        self.balancer._counts_routed = self._counts_routed
        if self.balancer._routers:
            check_label_smoothing(args, self.balancer.sequence_loss_weight)

    def on_optimizer_step(self, *_: object, **__: object) -> None:
        assert self.balancer is not None
        self.balancer.step()

    def on_train_end(self, *_: object, **__: object) -> None:
        if self.balancer is not None:
            self.balancer.remove()


class Format1Balancing(ExpertBalancingCallback):
    """For runs that began with a sequence-wise loss that counted the experts as they were chosen, with the bias."""

    _counts_routed = True


def check_label_smoothing(args: TrainingArguments, sequence_loss_weight: float) -> None:
    if args.label_smoothing_factor and sequence_loss_weight:
        raise ValueError(
            "With label_smoothing_factor, Trainer computes the loss itself and would leave out the sequence-wise "
            "balance loss. Set sequence_loss_weight to 0."
        )
