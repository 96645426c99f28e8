"""DeepSeek-V3's exact rule for the routing biases. `modeling_mhc/balancing.py` makes the gradient that it reads."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

from modeling_mhc.balancing import BIAS_GRADIENT_SCALE
from modeling_mhc.moe import MHCDeepseekV3TopkRouter

from .parallel.weights import own_part

_DEFAULT_BIAS_UPDATE_RATE = 0.001  # DeepSeek-V3's value.


class _AfterBackward(NamedTuple):
    """Copies of a bias and of its gradient, from before any clipping or optimizer could change them."""

    bias: Tensor
    gradient: Tensor


class ExpertBalancer:
    """Moves each routing bias by `-rate * sign(its excess load)`, as DeepSeek-V3 does, in place of the optimizer.

    Call `step()` once for each optimizer step, after the last backward pass and before any gradient clipping.

    Args:
        model: Our DeepSeek-V3, or a wrapper of it.
        rate: How far a bias moves in one step. The default is the config's `bias_update_rate`, or 0.001 if that is 0.
            A router whose weight is frozen keeps its bias.
        sequence_loss_weight: The weight of the sequence-wise balance loss, in place of the config's.

    Attributes:
        max_violation: (Largest load / mean load) - 1 at the last step, averaged over the layers. It is computed from
            the biases' gradient, so if you scale the loss, it is scaled too.
    """

    def __init__(self, model: nn.Module, rate: float | None = None, sequence_loss_weight: float = 1e-4) -> None:
        self._routers = routers_of(model)
        if rate is None:
            rate = next((router.config.bias_update_rate for router in self._routers), 0) or _DEFAULT_BIAS_UPDATE_RATE
        if not (0 <= rate < math.inf and 0 <= sequence_loss_weight < math.inf):
            raise ValueError(
                f"rate and sequence_loss_weight must be at least 0; got {rate} and {sequence_loss_weight}."
            )
        self.rate = rate
        for router in self._routers:
            router.sequence_loss_weight = sequence_loss_weight

        # DDP or FSDP2 may have wrapped the model already, and then does not average a new parameter's gradient.
        self._new_biases = set(make_biases_trainable(model))
        self._after_backward: dict[Tensor, _AfterBackward] = {}
        self.peak_gradients: dict[Tensor, Tensor] = {}  # Maps each bias to its busiest expert's gradient.
        self._hooks = [bias.register_post_accumulate_grad_hook(self._keep_copies) for bias in self._biases]

    @property
    def _biases(self) -> list[Tensor]:
        trained = [router.e_score_correction_bias for router in self._routers if router.weight.requires_grad]
        return [bias for bias in trained if bias.requires_grad]

    @property
    def max_violation(self) -> float | None:
        # The values are copied from the GPU only here, so that a training step never waits for them.
        peaks = [float(peak) for peak in self.peak_gradients.values()]
        return sum(peaks) / len(peaks) / BIAS_GRADIENT_SCALE if peaks else None

    def _keep_copies(self, bias: Any) -> None:
        self._after_backward[bias] = _AfterBackward(bias.detach().clone(), bias.grad.clone())
        if not isinstance(bias, DTensor):
            self.peak_gradients[bias] = bias.grad.max()

    @torch.no_grad()
    def step(self) -> None:
        """Moves the biases, and clears their gradients so that clipping and the optimizer skip them.

        Every rank must call it. If you call it after `optimizer.step()`, it first undoes that update of the biases.
        """
        for bias in self._biases:
            copies = self._after_backward.pop(bias, None)
            if bias.grad is not None:
                gradient = _global_gradient(bias.grad, is_averaged=bias not in self._new_biases)
            elif copies is not None:
                gradient = _global_gradient(copies.gradient, is_averaged=False)
            else:
                continue
            own_bias, own_experts = own_part(bias)
            # Undo the optimizer's update, unless the gradient was zeroed in place and so no longer gives the loads.
            if copies is not None:
                own_bias.copy_(own_part(copies.bias)[0].where(gradient.any().to(own_bias.device), own_bias))
            own_bias.sub_(_sign_ignoring_rounding(gradient)[own_experts].to(own_bias.device), alpha=self.rate)
            self.peak_gradients[bias], bias.grad = gradient.max(), None

    def remove(self) -> None:
        """Detaches the balancer. The config's settings apply again, and the optimizer updates the biases."""
        for hook in self._hooks:
            hook.remove()
        for router in self._routers:
            router.sequence_loss_weight = None


class ExpertBalancingCallback(TrainerCallback):
    """Runs an `ExpertBalancer` in Transformers' `Trainer`.

    Args:
        rate, sequence_loss_weight: As in `ExpertBalancer`.
    """

    def __init__(self, rate: float | None = None, sequence_loss_weight: float = 1e-4) -> None:
        self._arguments = rate, sequence_loss_weight
        self.balancer: ExpertBalancer | None = None

    def on_train_begin(self, *_: object, **kwargs: Any) -> None:
        self.on_train_end()  # An earlier `train` may have ended in an error.
        self.balancer = ExpertBalancer(kwargs["model"], *self._arguments)

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        assert self.balancer is not None
        self.balancer.step()

    def on_train_end(self, *_: object, **__: object) -> None:
        if self.balancer is not None:
            self.balancer.remove()


def routers_of(model: nn.Module) -> list[Any]:
    """Returns the routers that have a routing bias."""
    routers = [module for module in model.modules() if isinstance(module, DeepseekV3TopkRouter)]
    if not all(isinstance(router, MHCDeepseekV3TopkRouter) for router in routers):
        raise ValueError(
            "Transformers' own routers give their biases no gradient, so they cannot be balanced. Load the model with "
            'MHCDeepseekV3ForCausalLM.from_pretrained, and pass hc_kind="residual" to keep its architecture.'
        )
    return routers


def make_biases_trainable(model: nn.Module) -> list[Tensor]:
    """Turns the trained routers' biases into parameters, if a `bias_update_rate` of 0 has left them as buffers.

    Returns the new parameters.
    """
    trained = [router for router in routers_of(model) if router.weight.requires_grad]
    with_buffers = [router for router in trained if not isinstance(router.e_score_correction_bias, nn.Parameter)]
    for router in with_buffers:
        router.make_bias_trainable()
    return [router.e_score_correction_bias for router in with_buffers]


def _global_gradient(gradient: Tensor, is_averaged: bool) -> Tensor:
    """Returns the gradient of the global batch, for every expert."""
    if isinstance(gradient, DTensor):
        on_device: Any = gradient.to(gradient.device_mesh.device_type)  # FSDP2 may have offloaded it.
        return on_device.full_tensor()  # type: ignore[no-any-return]
    if not is_averaged and dist.is_initialized():
        dist.all_reduce(gradient.div_(dist.get_world_size()))
    return gradient


def _sign_ignoring_rounding(gradient: Tensor) -> Tensor:
    """Returns the sign, or 0 for the rounding error that summing micro-batches leaves on a balanced expert.

    The threshold is at most a millionth of the mean load, which is less than one token.
    """
    rounding = (1e-4 * gradient.abs().max()).clamp(max=1e-6 * BIAS_GRADIENT_SCALE)
    return gradient.sign() * (gradient.abs() > rounding)
