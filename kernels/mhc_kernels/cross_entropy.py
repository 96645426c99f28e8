"""The cross-entropy and its gradient in one launch, which makes no float32 copy of the logits."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from .backends import FUSED_DTYPES, choose_for_variant
from .comparison import TOKENS, Named, Random
from .launching import empty_like, filled_by
from .loss_arguments import CrossEntropyInputs, CrossEntropyOutputs
from .reference import widen


def loss_and_gradient(logits: Tensor, targets: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Returns the summed cross-entropy, and its gradient in the shape and dtype of `logits`. Autograd follows neither.

    Args:
        logits: `[tokens, V]`.
        targets: `[tokens]`, in int64. A token whose target is -100 is not scored.
        backend: As in `hyper_connect`. Float64 logits always take "reference".
    """
    is_scored = targets != -100
    # `gather` raises an error for any target other than -100 that is out of range.
    chosen = logits.gather(1, targets.where(is_scored, 0)[:, None])[:, 0]
    if logits.dtype in FUSED_DTYPES:
        vocabulary = operator.index(logits.shape[-1])
        backend = choose_for_variant(backend, CrossEntropyVariant, logits.device, logits.dtype, vocabulary)
    inputs = CrossEntropyInputs(logits, targets)
    if backend == "reference" or logits.dtype not in FUSED_DTYPES:
        log_sums, d_logits = plain_cross_entropy(inputs)
    else:
        log_sums, d_logits = fused_cross_entropy.suited_to(logits)(backend, inputs)
    return (log_sums - chosen).where(is_scored, 0).sum(), d_logits


def plain_cross_entropy(inputs: CrossEntropyInputs) -> CrossEntropyOutputs:
    logits, targets = widen(inputs.logits), inputs.targets[..., None]
    log_sums = logits.logsumexp(-1)
    d_logits = logits.softmax(-1).scatter_add_(-1, targets.clamp(min=0), logits.new_full(targets.shape, -1))
    return CrossEntropyOutputs(log_sums, d_logits.masked_fill_(targets < 0, 0).to(inputs.logits.dtype))


def _cross_entropy_sizes(inputs: CrossEntropyInputs) -> dict[str, int]:
    return {"logits": inputs.logits.numel(), "targets": inputs.logits.shape[:-1].numel()}


@filled_by(lambda launcher: launcher.cross_entropy, _cross_entropy_sizes)
def fused_cross_entropy(inputs: CrossEntropyInputs) -> CrossEntropyOutputs:
    logits = inputs.logits
    return CrossEntropyOutputs(logits.new_empty(logits.shape[:-1], dtype=torch.float32), empty_like(logits))


class CrossEntropyVariant(NamedTuple):
    """A `comparison.Variant`. The gradient is one of the launch's outputs, so it has no backward pass."""

    device: torch.device
    dtype: torch.dtype
    token_size: int  # V
    has_backward: bool = False

    @property
    def weight_names(self) -> tuple[str, ...]:
        return ()

    def obstacle(self) -> str | None:
        return None

    def random_inputs(self, random: Random) -> Named:
        targets = torch.linspace(0, self.token_size - 1, TOKENS, dtype=torch.float64, device="cpu").round()
        targets[1::5] = -100
        return {"logits": (3 * random(TOKENS, self.token_size)).to(self.dtype), "targets": targets}

    def random_upstream(self, outputs: Named, copies: int, random: Random) -> Named:
        return {}

    def fused(self, backend: str, inputs: Named) -> Named:
        named = CrossEntropyInputs(inputs["logits"], inputs["targets"].long())
        return fused_cross_entropy.directly(backend, named)._asdict()

    def in_float64(self, backend: str, inputs: Named) -> Named:
        return plain_cross_entropy(CrossEntropyInputs(inputs["logits"].detach(), inputs["targets"].long()))._asdict()
