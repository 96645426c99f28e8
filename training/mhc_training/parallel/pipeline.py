"""DeepSeek-V3 cut into stages, on torch's DualPipeV schedule. The whole state crosses from one stage to the next."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, ScheduleDualPipeV

from modeling_mhc.balancing import token_mask
from modeling_mhc.connections.protocol import State, as_state, shown
from modeling_mhc.decoder import last_hidden_state
from modeling_mhc.layers.attention_inputs import attention_inputs
from modeling_mhc.layers.running import PassOptions, plan_layers, run_layers
from modeling_mhc.layers.trial import states_between_layers
from modeling_mhc.loss import IGNORED, next_labels, summed_loss
from modeling_mhc.mtp.loss import summed_mtp_loss
from modeling_mhc.outputs import MtpInputs

from .layout import Layout

Batch = dict[str, Tensor]


class Score(NamedTuple):
    """The results of one batch. The losses are sums over its tokens."""

    loss: float
    mtp_loss: float
    res: list[Tensor]  # Each sublayer's H_res, if the kind has one.


class Stage(nn.Module):
    """Some of a model's layers. The first stage takes the tokens, and the last returns the sum of their losses.

    For multi-token prediction the embeddings travel behind the state, since FSDP2 cannot share a weight among stages.
    """

    def __init__(self, model: Any, layers: range, weight_dtype: torch.dtype, states: list[State]) -> None:
        super().__init__()
        decoder, self.config, self.weight_dtype = model.model, model.config, weight_dtype
        self.first_layer, self.is_last = layers.start, layers.stop == len(decoder.layers)
        self.has_maps, self.stream_dtype = decoder.kind.has_maps, decoder.stream_dtype
        self.trains_mtp = bool(model.mtp and model.config.mtp_loss_weight)
        embeddings = (torch.empty(0, 0, self.config.hidden_size, dtype=weight_dtype),) * self.trains_mtp
        # These tensors only describe the shapes that the stage receives and sends.
        self.first_state, self.last_state = (states[end] + embeddings for end in (layers.start, layers.stop))
        self.block_size, self.rotary_emb = decoder.recompute_block_size, decoder.rotary_emb
        self.layers = decoder.layers[layers.start : layers.stop]
        if layers.start == 0:
            self.embed_tokens, self.start_state = decoder.embed_tokens, decoder.start_state
        if self.is_last:
            self.hc_head, self.norm, self.lm_head = decoder.hc_head, decoder.norm, model.lm_head
            self.mtp, self.mtp_losses, self.loss_backend = model.mtp, list[Tensor](), model.loss_backend
        self.kept_res: list[Tensor] = []  # In evaluation, each micro-batch's H_res: `[sublayers, batch, seq, n, n]`.

    def forward(
        self,
        *state: Tensor,
        input_ids: Tensor,
        labels: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        loss_scale: float = 1.0,
        mtp_loss_weight: float = 0.0,
    ) -> Tensor | State:
        # Most routers are on a different rank from the loss, so their balance loss needs this micro-batch's scale.
        targets = next_labels(labels)
        count = labels[:, 1:].numel() if attention_mask is None else int(targets.ne(IGNORED).sum())
        balance_scale = loss_scale * count
        if self.first_layer:
            embeddings, streams = state[-1], shown(state[: len(state) - self.trains_mtp])
        else:
            embeddings = self.embed_tokens(input_ids)
            streams = shown(self.start_state(embeddings.to(self.stream_dtype or embeddings.dtype)))
        like_embeddings = input_ids.new_empty(*input_ids.shape, 0, dtype=self.weight_dtype)
        inputs = attention_inputs(self.config, self.rotary_emb, like_embeddings, attention_mask, position_ids)

        layers, keeps_maps = list(self.layers), self.has_maps and not self.training
        is_token = token_mask(attention_mask, labels.shape[1]) if self.training else None
        options = PassOptions(self.stream_dtype, self.block_size, is_token, balance_scale, keeps_maps=keeps_maps)
        ran = run_layers(layers, plan_layers(layers, options), streams, [inputs] * len(layers), options)
        if ran.maps:
            self.kept_res.append(torch.stack([maps.res.float() for maps in ran.maps]))
        if not self.is_last:
            state = as_state(ran.state) + (embeddings,) * self.trains_mtp
            # Clone the outputs, because the schedule cannot detach a view.
            return tuple(each.clone(memory_format=torch.contiguous_format) for each in state)

        hidden = last_hidden_state(self.hc_head, self.norm, ran.state)
        loss = summed_loss(self.lm_head, hidden, targets, self.loss_backend)
        if not self.trains_mtp:
            return loss
        mtp_inputs = MtpInputs(embeddings, as_state(ran.state), hidden, inputs["position_embeddings"])
        mtp_loss, _ = summed_mtp_loss(
            self.mtp,
            self.lm_head,
            mtp_inputs,
            targets,
            self.loss_backend,
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            balance_scale=balance_scale,
        )
        self.mtp_losses.append(mtp_loss.detach())
        return loss + mtp_loss_weight * mtp_loss


def cut_into_stages(model: Any, layout: Layout, row: int, weight_dtype: torch.dtype) -> dict[int, Stage]:
    """Returns this row's two stages. The model keeps only their modules, under their names in a checkpoint."""
    layers, states = layout.stage_layers(model), states_between_layers(model.config, model.model.stream_dtype)
    stages = {index: Stage(model, layers[index], weight_dtype, states) for index in layout.stages_of(row)}
    held = {module for stage in stages.values() for module in stage.modules()}
    for owner in (model, model.model, model.model.layers):
        for name, module in list(owner.named_children()):
            if module not in (*held, model.model, model.model.layers):
                setattr(owner, name, nn.Identity())
    return stages


class _ForwardStage(PipelineStage):
    """A stage for evaluation. Even with no loss, the schedule asks for gradients where the V turns."""

    def get_local_bwd_output(self, mb_index: int) -> tuple[()]:
        return ()

    def set_local_bwd_input(self, next_stage_bwd_outputs: object, mb_index: int) -> None:
        pass


class Pipeline:
    """Runs the stages. Each process brings batches of its own, and all of those go through every stage."""

    def __init__(self, stages: dict[int, Stage], mesh: DeviceMesh, device: torch.device) -> None:
        self.stages, self._mesh, self._device = stages, mesh, device
        self._schedule: ScheduleDualPipeV | None = None
        self._loss_scale = 1.0  # `train` sets this for each step.

    def train(self, batches: Sequence[Batch], loss_scale: float, mtp_loss_weight: float) -> tuple[Tensor, Tensor]:
        """Adds the gradients of `loss_scale` times the summed loss.

        The process that has the head gets that loss back, and the MTP loss.
        """
        self._loss_scale = loss_scale
        if self._schedule is None:
            self._schedule = self._make_schedule(batches, PipelineStage, lambda loss, _: loss * self._loss_scale)
        losses: list[Tensor] = []
        for_stages = {"loss_scale": loss_scale, "mtp_loss_weight": mtp_loss_weight}
        self._run(self._schedule, batches, is_training=True, losses=losses, return_outputs=False, **for_stages)
        total = sum((loss.detach() for loss in losses), torch.zeros((), device=self._device))
        return total, loss_scale * self._mtp_loss()

    def _mtp_loss(self) -> Tensor:
        total = torch.zeros((), device=self._device)
        for stage in self.stages.values():
            while stage.is_last and stage.mtp_losses:
                total += stage.mtp_losses.pop()
        return total

    def score(self, batch: Batch) -> Score:
        """Scores a batch. The losses are on the process that has the head, and H_res is for this process's batch."""
        halves = [{key: tensor.chunk(2)[half] for key, tensor in batch.items()} for half in range(2)]
        total = torch.zeros((), device=self._device)

        def add_loss(stage: Stage, args: object, output: Tensor) -> None:
            total.add_(output if stage.is_last else 0)

        first, second = self.stages.values()
        with second.register_forward_hook(add_loss):
            self._run(self._make_schedule(halves, _ForwardStage), halves, is_training=False, return_outputs=False)
        losses = float(total), float(self._mtp_loss())
        if not first.has_maps:
            return Score(*losses, [])
        res = first.kept_res[0].new_zeros(
            2 * first.config.num_hidden_layers, self._mesh.size() * len(batch["labels"]), *first.kept_res[0].shape[2:]
        )
        for stage in (first, second):
            res[2 * stage.first_layer :][: 2 * len(stage.layers)] = torch.cat(stage.kept_res, dim=1)
            stage.kept_res.clear()
        dist.all_reduce(res, group=self._mesh.get_group())
        return Score(*losses, list(res.chunk(self._mesh.size(), dim=1)[self._mesh.get_local_rank()]))

    def _run(self, schedule: ScheduleDualPipeV, batches: Sequence[Batch], is_training: bool, **options: Any) -> None:
        inputs: dict[str, Any] = {
            key: self._all_gather(torch.cat([each[key] for each in batches])) for key in batches[0]
        }
        for stage in self.stages.values():
            stage.train(is_training)
        schedule.step(*[inputs["input_ids"]] * (0 in self.stages), target=inputs["labels"], **inputs, **options)

    def _all_gather(self, own: Tensor) -> Tensor:
        parts = [torch.empty_like(own) for _ in range(self._mesh.size())]
        dist.all_gather(parts, own, group=self._mesh.get_group())
        return torch.cat(parts)

    def _make_schedule(
        self, batches: Sequence[Batch], kind: type[PipelineStage], loss_fn: Any = None
    ) -> ScheduleDualPipeV:
        ids, size, scheduled = batches[0]["input_ids"].to("meta"), self._mesh.size(), []

        def like(state: State) -> State:
            tensors = (each.new_empty(*ids.shape, *each.shape[2:], device="meta") for each in state)
            return tuple(each.requires_grad_(loss_fn is not None and each.is_floating_point()) for each in tensors)

        for index, stage in self.stages.items():
            # Giving the shapes saves the schedule a trial pass to infer them.
            loss = torch.empty((), dtype=torch.float32, device="meta")
            shapes: Any = {
                "input_args": like(stage.first_state) if index else ids,
                "output_args": loss if stage.is_last else like(stage.last_state),
            }
            whole_backward = None if _can_defer_weight_gradients(stage) else lambda: lambda: None
            scheduled.append(
                kind(
                    stage,
                    index,
                    2 * size,
                    self._device,
                    group=self._mesh.get_group(),
                    dw_builder=whole_backward,
                    **shapes,
                )
            )
        return ScheduleDualPipeV([*scheduled], size * len(batches), loss_fn, scale_grads=False)


def _can_defer_weight_gradients(stage: Stage) -> bool:
    """Returns False under checkpointing, which would rerun a layer for each weight, and before torch 2.13."""
    return torch.__version__ >= "2.13" and not any(layer.gradient_checkpointing for layer in stage.layers)
