"""Finds a run's peak memory by taking one training step on tensors that have shapes and no data."""

import copy
import weakref
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from modeling_mhc.connections.base import backend_or_default

from ..arguments import MUON
from ..muon import hidden_matrices
from .plan import Plan


class _LiveBytes(TorchDispatchMode):
    """Counts the storages that are made while it is on, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, operator: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        self._known.update(arg.untyped_storage() for arg in tree_leaves((args, kwargs)) if isinstance(arg, Tensor))
        is_grouped = operator is torch.ops.aten._grouped_mm.default
        result = _grouped_product(*args[:3]) if is_grouped else operator(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and (storage := tensor.untyped_storage()) not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def _grouped_product(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    """Torch's own rule for the shape takes bf16 alone."""
    return left.new_empty(*([len(offsets)] if right.ndim == 2 else []), len(left), right.shape[-1])


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        batch, heads, length, _ = query.shape
        output = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))


class _AttentionAsOnACard(TorchFunctionMode):
    """A CPU keeps the whole matrix of scores unless queries and values have one size. A card never does."""

    def __torch_function__(self, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            return _FusedAttention.apply(*(tensor.to(args[2].dtype) for tensor in args[:3]))
        return function(*args, **kwargs or {})


def _model_for(plan: Plan) -> Any:
    options, args = plan.options, plan.args
    # The other implementations need a card or the data's values, and keep much the same tensors.
    attention = "eager" if plan.settings.get("attn_implementation") == "eager" else "sdpa"
    experts = {"experts_implementation": "grouped_mm"} if hasattr(plan.config, "moe_intermediate_size") else {}
    dtype = (args.is_sharded and args.autocast_dtype) or torch.float32
    model = AutoModelForCausalLM.from_config(
        copy.deepcopy(plan.config), dtype=dtype, attn_implementation=attention, **experts
    )
    model.set_hc_backend("reference" if backend_or_default(None) == "reference" else "cpu")
    model.set_hc_stream_dtype(plan.stream_dtype)
    if options.stream_recompute:
        model.enable_stream_recompute()
    if args.activation_checkpointing or (args.fsdp_plugin_args or {}).get("activation_checkpointing"):
        model.activation_checkpointing_enable()
    return options.apply_tuning(model).train()


def _step_bytes(plan: Plan, model: Any) -> int:
    """The peak of what one forward and backward pass allocates."""
    args = plan.args
    ids = torch.zeros(args.per_device_train_batch_size, plan.recipe.sequence_length, dtype=torch.long)
    with _LiveBytes() as live, nullcontext() if args.device.type == "cpu" else _AttentionAsOnACard():
        with torch.autocast("cpu", args.autocast_dtype, enabled=args.autocast_dtype is not None):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
    return int(live.peak)


def optimizer_moments(plan: Plan, model: Any, trained: int) -> int:
    """How many numbers the optimizer keeps: Muon one for a weight, and any other is taken to keep AdamW's two."""
    return 2 * trained - (sum(map(torch.numel, hidden_matrices(model))) if plan.args.optim == MUON else 0)


def peak_tensor_bytes(plan: Plan) -> int:
    """On each process."""
    args = plan.args
    with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
        model = _model_for(plan)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        # Such a run has its gradients all along, and a step's own are added to them and freed at once.
        holds_gradients = args.gradient_accumulation_steps > 1 or args.is_sharded
        for weight in trained if holds_gradients else ():
            weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
        step = _step_bytes(plan, model)

    total, trained_count = model.num_parameters(), sum(weight.numel() for weight in trained)
    accumulates = args.gradient_accumulation_steps > 1
    state = 4 * (total + accumulates * trained_count + optimizer_moments(plan, model, trained_count))
    if not args.is_sharded:
        buckets = 4 * trained_count * (args.world_size > 1)  # DDP's copy of the gradients.
        return int(state + buckets + step)
    if not accumulates:  # The gradients' shards then grow as the activations go.
        step = max(step, 4 * trained_count // args.world_size)
    layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    sizes = [sum(weight.numel() for weight in layer.parameters()) for layer in layers]
    second, largest = sorted([0, *sizes])[-2:]
    # The root and two layers are gathered at a time. One has its gradients, while another's are reduced in float32.
    gathered = model.dtype.itemsize * (total - sum(sizes) + 2 * largest + second) + 4 * second
    return int(state // args.world_size + gathered + step)
