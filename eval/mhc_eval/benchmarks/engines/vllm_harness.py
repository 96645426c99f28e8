"""The same harness with vLLM as its engine, which is given token ids and gives back ids and their probabilities.

lm-eval's own vLLM model has another protocol: its windows are shorter, and it decodes and stops by other rules.
"""

import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from transformers import PreTrainedConfig

from mhc_configuration.xing import XING
from modeling_mhc.io.adapted import merge
from modeling_mhc.io.loading import is_local, repo_and_revision
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.io.weights import find_shards

from .harness import Harness

_RESERVED_ARGS = {
    "dtype": "--dtype",
    "max_model_len": "--max-length",
    **dict.fromkeys(["model", "revision", "tokenizer", "tokenizer_revision"], "MODEL"),
    **dict.fromkeys(["generation_config", "logprobs_mode", "skip_tokenizer_init"], "the protocol"),
}
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_TOP_K = 50  # This is Transformers' default for sampling. A task may override it.


def prepare_vllm(vllm_args: dict[str, Any], process_count: int) -> None:
    if process_count > 1:
        raise ValueError(
            """vLLM starts its own processes. Run one command, with --vllm-args '{"tensor_parallel_size": N}'."""
        )
    if taken := sorted(vllm_args.keys() & _RESERVED_ARGS):
        raise ValueError(f"--vllm-args cannot set {taken[0]}, which comes from {_RESERVED_ARGS[taken[0]]}.")
    # Standard output is reserved for the results table.
    os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    importlib.import_module("vllm")


def check_vllm_model(source: ModelSource, max_length: int | None) -> None:
    config = source.load_config()
    if is_local(source.base):
        find_shards(Path(source.base))  # vLLM would not name a damaged file.
    # vLLM's own code for a stock model has a fixed table of positions, and would read past its end.
    context = None if hasattr(config, "hc_kind") else getattr(config.get_text_config(), "max_position_embeddings", None)
    if max_length and context and max_length > context:
        raise ValueError(f"vLLM cannot run {source.base} past its context of {context} tokens. Lower --max-length.")
    if hasattr(config, "mhc_connection"):
        raise ValueError(
            f"{source.base} has its own kind of connection, and --plugin does not reach vLLM's processes. "
            "Leave out --engine vllm."
        )


@contextmanager
def _where_vllm_finds(source: ModelSource, dtype: str) -> Iterator[dict[str, Any]]:
    """Provides a folder that vLLM can load. An adapter is first merged into its base, and Xing4.0 is converted."""
    repo, revision = repo_and_revision(source.base)
    if not source.adapter and PreTrainedConfig.get_config_dict(repo, revision=revision)[0].get("model_type") != XING:
        yield {"model": repo, "revision": revision, "tokenizer_revision": revision}
        return
    with tempfile.TemporaryDirectory() as folder:
        model, tokenizer = source.load(torch.device("cpu"), dtype)
        (merge(model, source.adapter) if source.adapter else model).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        del model
        yield {"model": folder}


class _VllmAnswers(HFLM):  # type: ignore[misc]
    """Takes the place of the two methods in which lm-eval runs a model."""

    engine: Any
    end_ids: list[int]

    def _run(self, prompts: list[list[int]], settings: list[dict[str, Any]], is_quiet: bool) -> Any:
        from vllm import SamplingParams

        given = [{"prompt_token_ids": ids} for ids in prompts]
        return self.engine.generate(given, [SamplingParams(**each) for each in settings], use_tqdm=not is_quiet)

    def _loglikelihood_tokens(
        self,
        requests: list[tuple[object, list[int], list[int]]],
        disable_tqdm: bool = False,
        override_bs: int | None = None,
    ) -> list[tuple[float, bool]]:
        """The last token is forced as the reply and is no part of the prompt, so a prompt may fill the context."""
        prompts = [(context + scored)[-self.max_length - 1 : -1] for _, context, scored in requests]
        settings = [
            {"temperature": 0, "max_tokens": 1, "allowed_token_ids": scored[-1:], "logprobs": 0, "detokenize": False}
            # vLLM cannot use its prefix cache if asked for the prompt's log-probabilities. A one-token continuation
            # does not need them.
            | {"prompt_logprobs": 0 if len(scored) > 1 else None}
            for *_, scored in requests
        ]
        answers, is_quiet = [], disable_tqdm or not sys.stderr.isatty()
        for (*_, scored), result in zip(requests, self._run(prompts, settings, is_quiet), strict=True):
            by_position = [*(result.prompt_logprobs or ()), *result.outputs[0].logprobs][-len(scored) :]
            tokens = [choices[token] for choices, token in zip(by_position, scored, strict=True)]
            answers.append((sum(token.logprob for token in tokens), all(token.rank == 1 for token in tokens)))
        return answers

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        settings = [self._generation_settings(request.args[1]) for request in requests]
        prompts = [
            self.tok_batch_encode([request.args[0]])[0][0, each["max_tokens"] - self.max_length :].tolist()
            for request, each in zip(requests, settings, strict=True)
        ]
        return [
            postprocess_generated_text(self.tok_decode(list(result.outputs[0].token_ids)), each["stop"], None)
            for result, each in zip(self._run(prompts, settings, disable_tqdm), settings, strict=True)
        ]

    def _generation_settings(self, of_task: dict[str, Any]) -> dict[str, Any]:
        options = dict(normalize_gen_kwargs(of_task, self.max_gen_toks))
        stops = handle_stop_sequences(options.pop("until"), self.tok_decode(self.eot_token_id, False))
        settings = {"max_tokens": options.pop("max_gen_toks"), "stop": list(filter(None, stops))}
        settings |= {"stop_token_ids": self.end_ids, "ignore_eos": True}
        # A stop string may be a special token.
        settings |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
        settings |= {"top_k": _TOP_K} if options.pop("do_sample") else {"temperature": 0}
        if unknown := sorted(options.keys() - set(_SAMPLING)):
            raise ValueError(
                f"This task generates with {unknown[0]}, which we cannot pass to vLLM. Leave out --engine vllm."
            )
        return settings | options


class VllmHarness(Harness, _VllmAnswers):
    def __init__(self, source: ModelSource, dtype: str, max_length: int | None, vllm_args: dict[str, Any]) -> None:
        from vllm import LLM

        config, tokenizer = source.load_config(), source.tokenizer_for_prompts()
        if dtype == "auto":  # vLLM would cast a float32 checkpoint to 16 bits.
            dtype = str(config.dtype or torch.float32).removeprefix("torch.")
        described = SimpleNamespace(config=config, device=torch.device("cpu"), dtype=getattr(torch, dtype))
        described.generation_config = source.load_generation_config()
        # `batch_size` is the number of text windows that are passed to vLLM at once.
        super().__init__(described, tokenizer, batch_size=1024, max_length=max_length)
        # vLLM counts a reply's last token towards the context, though that is never an input.
        os.environ["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
        settings = {"dtype": dtype, "max_model_len": self.max_length + 1, "generation_config": "vllm"}
        with _where_vllm_finds(source, dtype) as place:
            self.engine = LLM(**place, **settings, **vllm_args)
