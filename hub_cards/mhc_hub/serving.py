"""Runs Transformers' OpenAI-compatible server on a model that is loaded as by our other commands."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import GenerationConfig
from transformers.utils.import_utils import is_serve_available

from modeling_mhc.hf_compat import ServerHooks
from modeling_mhc.io.loading import load_config
from modeling_mhc.io.sources import ModelSource

if not is_serve_available():
    raise ImportError('The server needs more packages. In your clone of mhc-transformers: pip install ".[serve]"')

from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

_LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"


class Served(NamedTuple):
    source: ModelSource
    device: torch.device
    dtype: str
    prepare: Callable[[], None]  # For the model's process, if the server starts one.


class _Loader(ServerHooks, getattr(model_manager, _LOADER)):  # type: ignore[misc]
    """The stock one looks for a model's class in `transformers` alone."""

    served: Served

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.served = type(self).served  # So that it is pickled.
        super().__init__(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.served.prepare()

    def load_config(self, model_id: str) -> tuple[Any, GenerationConfig]:
        config = load_config(self.served.source.base)
        try:
            return config, GenerationConfig.from_pretrained(self.served.source.base)
        except OSError:  # The file is optional.
            return config, GenerationConfig.from_model_config(config)

    def load_processor(self, model_id: str) -> Any:
        return self.served.source.load_tokenizer()

    def load_model(self) -> Any:
        source, device, dtype, _ = self.served
        model, _ = source.load(device, dtype)
        model = model.merge_and_unload() if source.adapter else model
        model.generation_config = self.load_config(source.base)[1]
        return model


def serve(name: str, served: Served, host: str, port: int) -> None:
    logger = logging.getLogger("mhc_hub")
    logger.info(f"Serving at http://{host}:{port}/v1, once the model has loaded. Requests name it as {name!r}.")
    if not served.source.load_tokenizer().chat_template:
        logger.info("Its tokenizer has no chat template, so use /v1/completions and not /v1/chat/completions.")
    _Loader.served = served
    with mock.patch.object(model_manager, _LOADER, _Loader):
        Serve(force_model=name, host=host, port=port, device=str(served.device), dtype=served.dtype)
