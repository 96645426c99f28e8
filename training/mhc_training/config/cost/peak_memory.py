"""Finds a run's peak memory by taking one training step on tensors that have shapes and no data."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface

from mhc_configuration.upgraded import expert_width_field
from modeling_mhc.connections.protocol import backend_or_default
from modeling_mhc.hf_compat import enable_checkpointing

from ...parallel.layout import round_size
from ..building import fresh_model
from ..plan import Plan
from .holdings import Holding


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
    """Returns the output of a grouped product on fake tensors. Torch's own shape rule takes only bf16."""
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


def _attention_as_on_a_gpu(
    _: object, query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object
) -> Any:
    """Allocates as a GPU does, which never keeps the scores. A CPU does, unless queries and values have one size."""
    return _FusedAttention.apply(query.to(value.dtype), key.to(value.dtype), value).transpose(1, 2), None


AttentionInterface.register(_AS_ON_A_GPU := "mhc_as_on_a_gpu", _attention_as_on_a_gpu)


def _model_for(plan: Plan, on_a_gpu: bool) -> Any:
    options, args = plan.options, plan.args
    # The other implementations need a GPU or the data's values, and keep much the same tensors.
    attention = "eager" if plan.settings.get("attn_implementation") == "eager" else _AS_ON_A_GPU if on_a_gpu else "sdpa"
    experts = {"experts_implementation": "grouped_mm"} if expert_width_field(plan.config) else {}
    dtype = (plan.layout.is_split and args.autocast_dtype) or torch.float32
    model = fresh_model(plan, dtype, attn_implementation=attention, **experts)
    model.set_hc_backend("reference" if backend_or_default(None) == "reference" else "cpu")
    if args.recomputes_layers or (args.fsdp_plugin_args or {}).get("activation_checkpointing"):
        enable_checkpointing(model)
    return options.apply_tuning(model).train()


def _fake_weights(model: nn.Module) -> None:
    """Puts fake CPU tensors into a model from the meta device. PEFT cannot add its adapters to fake ones."""
    fakes: dict[Tensor, Tensor] = {}  # Reusing each fake tensor keeps tied weights tied.
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            fake = torch.empty(tensor.shape, dtype=tensor.dtype)
            if isinstance(tensor, nn.Parameter):
                fake = nn.Parameter(fake, tensor.requires_grad)
            setattr(module, name, fakes.setdefault(tensor, fake))


class Step(NamedTuple):
    """What one micro-batch allocates in the whole model."""

    peak_bytes: int
    kept_bytes: int  # The activations that the layers save for the backward pass.
    state_bytes: int  # The size of one token's state after the last layer.


def _holds_gradients(plan: Plan) -> bool:
    """Returns whether the run keeps its gradients throughout, so that a step's own are added and freed at once."""
    return plan.args.gradient_accumulation_steps > 1 or plan.layout.is_split


def step_on_fake_tensors(plan: Plan, on_a_gpu: bool) -> Step:
    args, live, marks = plan.args, _LiveBytes(), []
    states: list[Tensor] = []
    with torch.device("meta"):
        model = _model_for(plan, on_a_gpu)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
        _fake_weights(model)
        for weight in model.parameters() if _holds_gradients(plan) else ():
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
        model.get_decoder().norm.register_forward_hook(lambda *_: marks.append(live.now))
        model.get_decoder().hc_head.register_forward_pre_hook(
            lambda _, given: states.extend(each.new_empty(0, 0, *each.shape[2:]) for each in tree_leaves(given))
        )
        ids = torch.zeros(args.per_device_train_batch_size, plan.recipe.sequence_length, dtype=torch.long)
        with live:
            with torch.autocast("cpu", args.autocast_dtype, enabled=args.autocast_dtype is not None):
                loss = model(ids, labels=ids, use_cache=False, **plan.loss_options).loss
            loss.backward()
    # With MTP, the embeddings are also sent from each pipeline stage to the next.
    embeddings = plan.trains_mtp * plan.config.hidden_size * _weight_bytes(plan)
    return Step(live.peak, marks[0], embeddings + sum(each.shape[2:].numel() * each.itemsize for each in states))


def peak_tensor_bytes(plan: Plan, step: Step, rows: list[Holding]) -> int:
    """Returns the peak size of the tensors on the process that holds the most."""
    return int(max((_peak_in_pipeline if len(rows) > 1 else _peak)(plan, step, row) for row in rows))


def _peak(plan: Plan, step: Step, held: Holding) -> float:
    layout, accumulates = plan.layout, plan.args.gradient_accumulation_steps > 1
    state = held.state_bytes - (0 if accumulates else 4 * held.gradients)
    if not layout.is_split:
        # DDP keeps a second copy of the gradients.
        return state + step.peak_bytes + 4 * held.gradients * (layout.processes > 1)
    # Without accumulation, the gradient shards grow only as the activations are freed.
    passing = step.peak_bytes if accumulates else max(step.peak_bytes, 4 * held.gradients)
    second, largest = sorted([0, *(size for layer, size in held.gathered.items() if layer is not None)])[-2:]
    # FSDP2 gathers the root and two layers at a time. One layer also holds its full gradients, while another layer's
    # gradients are being reduced in float32.
    return state + passing + _weight_bytes(plan) * (held.gathered[None] + 2 * largest + second) + 4 * second


def _peak_in_pipeline(plan: Plan, step: Step, held: Holding) -> float:
    args, config, size = plan.args, plan.config, plan.layout.pipeline_size
    in_round = round_size(args.gradient_accumulation_steps)
    # During a round, both stages stay gathered, with their full gradients in float32. Gradient shards exist only if the
    # step had an earlier round.
    gathered = (_weight_bytes(plan) + 4) * sum(held.gathered.values())
    state = held.state_bytes - 4 * held.gradients * (in_round == args.gradient_accumulation_steps)
    # DualPipeV has 2 x size + 1 micro-batches under way on a process, each in one of its stages.
    stage_share = len(held.gathered.keys() - {None}) / 2 / config.num_hidden_layers
    activations = (2 * size + 1) * stage_share * step.kept_bytes + step.peak_bytes - step.kept_bytes
    streams = args.per_device_train_batch_size * plan.recipe.sequence_length * step.state_bytes
    # At each stage boundary, a micro-batch has a receive buffer, and its sent output is kept until the round ends.
    boundaries = 2 if None in held.gathered else 4
    return float(state + gathered + activations + 2 * boundaries * size * in_round * streams)


def _weight_bytes(plan: Plan) -> int:
    return (plan.args.autocast_dtype or torch.float32).itemsize
