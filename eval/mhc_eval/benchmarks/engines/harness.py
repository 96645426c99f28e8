"""lm-eval's Hugging Face model, made to fit short contexts, to count what it cuts, and to share work exactly."""

import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
from accelerate import PartialState
from accelerate.utils import gather_object
from lm_eval.api.instance import Instance
from lm_eval.models.utils import normalize_gen_kwargs
from transformers import PreTrainedTokenizerBase

from .thoughts import add_empty_thought, is_thought, with_thought_closed
from .tokens import TrainedTokens

Question = tuple[str, int]  # A subtask's name, and the question's index in it.

_MAX_CPU_BATCH = 8
_START_OF_A_REPLY = 16  # This many tokens are enough to tell a reasoning block from an answer.


class Harness(TrainedTokens):
    """With `processes`, each one answers its share of the questions, and all get every answer.

    lm-eval sees one process. Its own sharing would draw other few-shot examples on each number of processes.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase,
        batch_size: int | str = 1,
        max_length: int | None = None,
        processes: PartialState | None = None,
    ) -> None:
        super().__init__(model, tokenizer, batch_size=batch_size, max_length=max_length, enable_thinking=False)
        self.processes = processes
        self.is_chat = False  # Whether the prompts have gone through the chat template.
        self.cut_prompts: set[Question] = set()
        self.answer_limit: int | None = None  # Set when the context allows shorter answers than a task asks for.

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return with_thought_closed(super().apply_chat_template(chat_history, add_generation_prompt))

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[Any]:
        if self.is_chat and requests and self._would_think(requests[0]):
            add_empty_thought(requests)
        fitted, longest = [], 1
        for request in requests:
            context, continuation = request.args
            length = len(self.tok_encode(context + continuation))
            longest = max(longest, length)
            if length > self.max_length:
                # The last token is never an input, so it may lie beyond the context.
                if length > self.max_length + 1:
                    self.cut_prompts.add(_question(request))
                # lm-eval refuses a continuation that is longer than the context, so its start is left unscored.
                while len(self.tok_encode(continuation)) >= self.max_length and len(continuation) > 1:
                    start = max(1, len(continuation) // 20)
                    context, continuation = context + continuation[:start], continuation[start:]
                    self.cut_prompts.add(_question(request))
            fitted.append(dataclasses.replace(request, arguments=(context, continuation)))
        return self._share(super().loglikelihood, fitted, longest)

    def _would_think(self, request: Instance) -> bool:
        options = {"until": [], "do_sample": False, "max_gen_toks": min(_START_OF_A_REPLY, self.max_length // 2)}
        probe = dataclasses.replace(request, arguments=(request.args[0], options))
        return bool(request.args[0]) and is_thought(self._share(super().generate_until, [probe], self.max_length)[0])

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[Any]:
        answers = self._generate(requests)
        if self.is_chat and (places := [place for place, answer in enumerate(answers) if is_thought(answer)]):
            add_empty_thought(again := [requests[place] for place in places])
            for place, answer in zip(places, self._generate(again), strict=True):
                answers[place] = answer
            if 2 * sum(map(is_thought, answers)) > len(answers):
                raise ValueError(
                    f"On {requests[0].task_name} the model starts to think even after an empty thought, so it has no "
                    "answers to score. Run it with lm_eval, which can wait for a think_end_token."
                )
        return list(map(self.without_special_tokens, answers))

    def _generate(self, requests: list[Instance]) -> list[str]:
        fitted, longest = [], 1
        for request in requests:
            context, options = request.args
            options = dict(normalize_gen_kwargs(options, self.max_gen_toks))
            length, wanted = len(self.tok_encode(context)), options["max_gen_toks"]
            # lm-eval reserves the answer's maximum length, even if that leaves no room for the prompt.
            if wanted > self.max_length // 2:
                options["max_gen_toks"] = self.answer_limit = self.max_length // 2
            if length + options["max_gen_toks"] > self.max_length:
                self.cut_prompts.add(_question(request))
            longest = max(longest, length + options["max_gen_toks"])
            fitted.append(dataclasses.replace(request, arguments=(context, options)))
        return self._share(super().generate_until, fitted, longest)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[Any]:
        return self._share(super().loglikelihood_rolling, requests, self.max_length)

    def _share(self, answer: Callable[..., list[Any]], requests: list[Instance], longest: int) -> list[Any]:
        rank, count = (self.processes.process_index, self.processes.num_processes) if self.processes else (0, 1)
        # Requests are grouped by question, since a question's choices can share one forward pass.
        owners = {key: index % count for index, key in enumerate(dict.fromkeys(map(_question, requests)))}
        own = [index for index, request in enumerate(requests) if owners[_question(request)] == rank]
        is_quiet = rank > 0 or not sys.stderr.isatty()
        with self._sized_batches(min(longest, self.max_length)):
            answers = answer([requests[index] for index in own], disable_tqdm=is_quiet) if own else []
        numbered = list(zip(own, answers, strict=True))
        everyones = dict(gather_object(numbered) if count > 1 else numbered)
        return [everyones[index] for index in range(len(requests))]

    @contextmanager
    def _sized_batches(self, length: int) -> Iterator[None]:
        """lm-eval's `auto` grows a batch until memory runs out, which on a CPU gets the process killed."""
        asked: Any = self.batch_size
        if asked == "auto" and self.device.type == "cpu":
            logits = 3 * 4 * length * len(self.tokenizer)  # The logits, their softmax and a copy are all float32.
            share = psutil.virtual_memory().available // (4 * (self.processes.num_processes if self.processes else 1))
            self.batch_size_per_gpu = max(1, min(_MAX_CPU_BATCH, share // logits))
        try:
            yield
        finally:
            self.batch_size_per_gpu = asked


def _question(request: Instance) -> Question:
    return request.task_name, request.doc_id
