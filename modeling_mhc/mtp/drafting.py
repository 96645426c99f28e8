"""The first block drafts one token ahead, for Transformers' assisted generation to verify."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache
from transformers.generation.candidate_generator import CandidateGenerator
from transformers.generation.stopping_criteria import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria
from transformers.masking_utils import create_causal_mask

from ..hf_compat import CACHE
from ..outputs import MtpInputs


def check_can_draft(model: Any) -> None:
    if not getattr(model, "mtp", None):
        raise ValueError(
            "This model has no multi-token prediction block to draft with. For a DeepSeek-V3 with connections, "
            "`mhc train --model M --num-mtp-layers 1 --mtp-only` adds one."
        )
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise ValueError(
            "An adapter that learns a prompt cannot verify drafts. Generate without multi-token prediction."
        )


class MtpDrafter(CandidateGenerator):
    requires_model_outputs = True
    num_drafting_tokens = 1

    def __init__(self, model: Any, generation_config: Any, logits_processor: Any, stopping_criteria: Any) -> None:
        check_can_draft(model)
        self._model, self._process, self._max_length = model, logits_processor, generation_config.max_length
        self._cache, self._drafted = DynamicCache(), 0
        self.model_kwargs_overrides = {"output_mtp_inputs": True}
        # Transformers would generate past a draft token that meets a custom stopping criterion, so we withhold it.
        # Withholding a sampled draft would bias the distribution, so with such criteria the draft is greedy.
        by_itself = EosTokenCriteria | MaxLengthCriteria | MaxTimeCriteria
        self._stops = [each for each in stopping_criteria if not isinstance(each, by_itself)]
        self._samples = generation_config.do_sample and not self._stops

    def get_candidates(self, input_ids: Tensor, **kwargs: Any) -> Any:
        if kwargs["is_first_iteration"] or input_ids.shape[1] + 1 >= self._max_length:
            return input_ids, None
        given, mask = kwargs["model_outputs"].mtp_inputs, kwargs["model_kwargs"].get("attention_mask")
        logits = self._next_logits(input_ids, given, mask, rejected=self._drafted - int(kwargs["n_last_matches"]))
        scores = self._process(input_ids, logits.to(input_ids.device, torch.float32))
        token = scores.softmax(-1).multinomial(1) if self._samples else scores.argmax(-1, keepdim=True)
        candidates = torch.cat([input_ids, token], -1)
        self._drafted = int(not any(stop(candidates, None) for stop in self._stops))
        return candidates if self._drafted else input_ids, scores[:, None] if self._samples else None

    def update_candidate_strategy(self, *_: Any, **__: Any) -> None:
        """Does nothing, since it always drafts one token."""

    def _next_logits(self, input_ids: Tensor, given: MtpInputs, mask: Any, rejected: int) -> Tensor:
        """Runs the block on the positions that the model has just taken, and returns the draft's logits."""
        model = self._model
        count = end = given.hidden.shape[1] - rejected
        if not self._cache.get_seq_length() and isinstance(mask, Tensor) and mask.ndim == 2:
            prompt_mask = mask[0, : input_ids.shape[1] - 1][-count:]
            count = max(1, int(prompt_mask.flip(0).cumprod(0).sum()))  # Leave out the left padding.
        ids, block = input_ids[:, -count:], model.mtp[0]
        embeddings, with_cache = model.get_input_embeddings()(ids), {CACHE: self._cache}

        def last_logits(own_head: nn.Module | None, hidden: Tensor) -> Any:
            return (model.lm_head if own_head is None else own_head)(hidden[:, -1])

        logits: Tensor = block(
            (embeddings, *(each[:, end - count : end] for each in block.source(given.state, given.hidden))),
            input_ids=ids,
            score=last_logits,
            attention_mask=create_causal_mask(
                config=model.config, inputs_embeds=embeddings, attention_mask=None, **with_cache
            ),
            position_embeddings=tuple(each[:, end - count : end] for each in given.position_embeddings),
            **with_cache,
        )[0]
        return logits
