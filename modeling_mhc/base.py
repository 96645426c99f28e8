"""Defines what every model of ours has: loading, initialisation, dtypes, the backend and recomputation."""

import copy
import logging
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, initialization

from mhc_configuration.mtp import WHERE, is_mtp_weight
from mhc_kernels.backends import check_backend
from mhc_kernels.recompute import best_block_size

from .config_edits import check_config_edits
from .connections.base import CONNECTION_NAMES, InexactError, StreamConnection, is_connection_weight
from .connections.collapse import LearnedCollapse
from .connections.protocol import BackendModule, backend_or_default
from .hf_compat import ModelHooks, declare_modules
from .layers.trial import check_upgrade
from .precision import check_float16

_ROUTER = "gate.weight"
_STREAM_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_is_loading: ContextVar[bool] = ContextVar("is_loading", default=False)


class StreamModel(ModelHooks):
    """The mixin that all our models share. It comes before a stock model among the base classes."""

    config: Any
    base_model: Any
    recompute_block_size: int | None = None
    stream_dtype: torch.dtype | None = None

    def post_init(self) -> None:
        super().post_init()
        self.declare_connections()

    def declare_connections(self) -> None:
        layers = {type(module).__name__ for module in self.modules() if hasattr(module, "attn_hc")}
        weights = [name for name, _ in self.named_parameters()]
        in_float32 = {part for part in (*CONNECTION_NAMES, _ROUTER) if any(part in name for name in weights)}
        declare_modules(self, layers, in_float32)
        self.loss_backend = backend_or_default(None)
        self.config_as_built = copy.deepcopy(self.config)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        """Resizes the embeddings and the head, as in Transformers."""
        embedding = super().resize_token_embeddings(*args, **kwargs)
        for model in (self, self.base_model):
            model.config_as_built.vocab_size = self.config.vocab_size
        return embedding

    def set_hc_backend(self, backend: str) -> None:
        """Chooses the kernels for every connection and for `skip_logits`. The choice is not saved.

        Args:
            backend: "auto", "reference" (plain PyTorch), "cpu" or "triton".
        """
        check_backend(backend)
        for module in self.modules():
            if isinstance(module, BackendModule):
                module.backend = backend
            elif isinstance(module, StreamModel):
                module.loss_backend = backend

    def set_hc_stream_dtype(self, dtype: torch.dtype | None) -> None:
        """Sets the dtype of the residual streams, whatever that of the weights. The choice is not saved.

        Args:
            dtype: A floating-point dtype, or None to follow the embeddings. Under autocast the embeddings are float32,
                so pass `torch.bfloat16` there.
        """
        if dtype is not None and dtype not in _STREAM_DTYPES:
            raise ValueError(f"dtype must be None or one of {', '.join(map(str, _STREAM_DTYPES))}; got {dtype!r}.")
        check_float16(dtype, self.config.rms_norm_eps)
        self.base_model.stream_dtype = dtype

    def enable_stream_recompute(self, block_size: int | None = None) -> None:
        """Saves activation memory by recomputing the streams in the backward pass.

        The gradients do not change, and no attention or MLP runs twice.

        Args:
            block_size: The streams are stored every this many sublayers. The default is the paper's, which needs the
                least memory.
        """
        if block_size is None:
            block_size = best_block_size(2 * self.config.num_hidden_layers, self.config.hc_mult)
        if type(block_size) is not int or block_size < 1:
            raise ValueError(f"block_size must be a whole number of sublayers, at least 1; got {block_size!r}.")
        self.base_model.recompute_block_size = block_size

    def disable_stream_recompute(self) -> None:
        """Turns stream recomputation off, which is the default. The streams of every sublayer are then kept."""
        self.base_model.recompute_block_size = None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """As in Transformers. A stock checkpoint gets connections with which it computes the same function."""
        name, wants_report = pretrained_model_name_or_path, kwargs.pop("output_loading_info", False)
        code_revision = kwargs.pop("code_revision", None)
        # An Auto class passes `config`, and has already run the checkpoint's code.
        if kwargs.get("trust_remote_code") and "config" not in kwargs:
            where = {key: kwargs[key] for key in WHERE if key in kwargs}
            if "mhc_connection" in PreTrainedConfig.get_config_dict(name, **where)[0]:
                # This runs the checkpoint's code, which registers its connection.
                AutoConfig.from_pretrained(name, trust_remote_code=True, code_revision=code_revision, **where)
        token = _is_loading.set(True)
        try:
            loaded: Any = super().from_pretrained(name, *args, output_loading_info=True, **kwargs)
        except SafetensorError as error:
            raise SafetensorError(
                f"{_damaged_file(str(name))} cannot be read, and may be truncated: {error}"
            ) from error
        finally:
            _is_loading.reset(token)
        model, report = loaded
        connections = {
            key for key, _ in model.named_parameters() if is_connection_weight(key) and not is_mtp_weight(key)
        }
        if connections and connections <= set(report["missing_keys"]):
            check_upgrade(model.config)
            logging.getLogger("modeling_mhc").warning(
                f"{name} has no hyper-connections, so it was upgraded in memory. The weights listed as missing under "
                f"attn_hc and ffn_hc are not random. It computes the same function as before."
            )
            model.forget_source()
        return (model, report) if wants_report else model

    def forget_source(self) -> None:
        """Clears the model's name.

        Otherwise an adapter would name the stock model as its base, which has no connections.

        The config keeps the name. From it TRL loads the tokenizer, and a reference model, which has the same function.
        """
        self.name_or_path = ""

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Does nothing, as in the config, which saves the checkpoint's code."""

    def init_own_weights(self, module: Any) -> bool:
        for name, value in (values := initial_values_of(module, exact=_is_loading.get()) or {}).items():
            initialization.copy_(getattr(module, name), value)  # This skips tensors that were loaded from a checkpoint.
        return bool(values) or "make_initial_values" in vars(module)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        """Saves as in Transformers, but refuses a model that its config does not describe, as it would load as another.

        That is one whose connections were replaced by hand, or whose config was edited in a field that it has copied.
        """
        check_config_edits(self, self.config_as_built)
        for name, layer in self.named_modules():
            for connection in (layer.attn_hc, layer.ffn_hc) if hasattr(layer, "attn_hc") else ():
                # Look inside PEFT's wrapper, if there is one.
                classes = type(getattr(connection, "original_module", connection)).__mro__
                if (own := next(each for each in classes if not each.__name__.startswith("FSDP"))) is not layer.kind:
                    raise ValueError(
                        f"{name} has a {own.__name__}, but would be reloaded as hc_kind {self.config.hc_kind!r}. "
                        'Decorate that subclass of Connection with @register_connection("name"), build the model '
                        'with hc_kind="name", and load this model\'s state_dict into it.'
                    )
        return super().save_pretrained(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # Find the target dtype with an empty tensor, so that float16 is refused before any weight is rounded.
        check_float16(fn(torch.empty(0, dtype=torch.float32, device="cpu")).dtype, self.config.rms_norm_eps)
        return super()._apply(fn, recurse)


def initial_values_of(module: Any, exact: bool) -> dict[str, Tensor] | None:
    """Returns the initial values of a module's own tensors, if it is a connection or a part of one.

    With `exact`, they are those that keep a trained model's function, if the kind has any.
    """
    if not isinstance(module, StreamConnection | LearnedCollapse):
        return module.make_initial_values() if "make_initial_values" in vars(module) else None
    try:
        return module.initial_values(exact)
    except InexactError:
        return module.initial_values()


def _damaged_file(name: str) -> str:
    for path in sorted(Path(name).glob("*.safetensors")):
        try:
            safe_open(path, "pt")
        except SafetensorError:
            return str(path)
    return f"A weights file of {name}"
