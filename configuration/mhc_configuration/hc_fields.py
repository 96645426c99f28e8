"""Defines the config fields that every model with connections has, whatever its architecture."""

import copy
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from huggingface_hub.dataclasses import strict
from huggingface_hub.errors import StrictDataclassError

from .checks import FORMAT_VERSION, check_common_fields, check_format_version, check_limits
from .hc_options import options_after, resolve_options
from .kinds import bind_kind, entries_to_store, marked_model_type
from .migrations import check_not_replaced, migrate_connection
from .remote_code.saving import auto_map, save_code
from .xing import XING, from_xing

ModelConfig = Any  # Both a `ConnectionFields` and a stock config. Python has no intersection type.
_Class = TypeVar("_Class", bound=type)


def checked(cls: _Class) -> _Class:
    """Applies `strict`, and unwraps its exceptions so that each refusal is a `ValueError`."""

    def unwrapping(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> None:
            try:
                method(*args, **kwargs)
            except StrictDataclassError as error:
                cause = error.__cause__ or error
                raise cause if isinstance(cause, ValueError) else ValueError(str(cause)) from None

        return call

    strict(cls)
    for name in ("__setattr__", "validate"):
        setattr(cls, name, unwrapping(getattr(cls, name)))
    return cls


@dataclasses.dataclass(init=False, repr=False, eq=False, kw_only=True)
class ConnectionFields:
    """Mixes the connections' fields into a stock config. The resulting class is named MHC + the stock name.

    Args:
        hc_kind: "mhc", "hc", "lite", "identity", "single_pass", "kronecker", "gated", "depth_attention",
            "embedding_skip", a registered name, or "residual" for the stock model's single stream, which ignores the
            other `hc_` fields.
        hc_options: The values of the `options` with which a kind of your own was registered, by name. Those that you
            leave out get their defaults.
        hc_pre, hc_post, hc_res: Whether each map is "dynamic", "static" (learned, but the same for every token) or
            "fixed" (pre = 1/n, post = 1, res = I).
        hc_mult: The number of streams, from 1 to 8.
        hc_sinkhorn_iters: Sinkhorn rounds, from 1 to 100.
        hc_eps: Added to the read weights, to the softmax and to each of Sinkhorn's divisors.
        hc_sinkhorn_order: Whether each round normalises H_res "columns_first" or, as Xing4.0 does, "rows_first".
        hc_eps_placement: "everywhere", or "divisors" to add `hc_eps` to Sinkhorn's divisors alone.
        hc_clamp_min, hc_clamp_max: Bounds on the logits of H_res.
        hc_scale_init: The initial value of each connection's `scale`.
        hc_collapse: How the streams become one before the final norm: "mean", or DeepSeek-V4's "learned" head.
        mhc_format_version: The layout of the checkpoint. One newer than this release's is refused.
    """

    model_type: ClassVar[str]

    hc_kind: str = "mhc"
    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    hc_eps: float = 1e-6
    hc_scale_init: float | int = 0.01
    hc_collapse: str = "mean"
    hc_sinkhorn_order: str = "columns_first"
    hc_eps_placement: str = "everywhere"
    hc_clamp_min: float | int | None = None
    hc_clamp_max: float | int | None = None
    hc_pre: str = "dynamic"
    hc_post: str = "dynamic"
    hc_res: str = "dynamic"
    hc_options: dict[str, Any] | None = None
    mhc_format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        check_limits(self)  # Check first, since a stock config builds a list with an entry for every layer.
        super().__post_init__(**kwargs)  # type: ignore[misc]

    def validate_fields(self) -> None:
        """`strict` runs this after construction and before saving."""
        self.hc_options = self.hc_options or {}  # The migration may run a user's class, which expects a dict.
        migrate_connection(self)
        check_common_fields(self)
        resolve_options(self)
        bind_kind(self)

    def to_json_file(self, json_file_path: str | os.PathLike[str], use_diff: bool = True) -> None:
        """Writes the config as Transformers does. For a kind of your own, it also stores what the class computes."""
        stored = copy.copy(self)
        vars(stored).update(entries_to_store(self))
        super(ConnectionFields, stored).to_json_file(json_file_path, use_diff)  # type: ignore[misc]

    def to_diff_dict(self) -> dict[str, Any]:
        """Returns the fields that are saved."""
        fields: dict[str, Any] = super().to_diff_dict()  # type: ignore[misc]
        if "source" in fields.get("mhc_connection", ()):
            fields["model_type"] = marked_model_type(self.model_type, self.hc_kind)
        return fields

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        # The config saves the code, since a model's `save_pretrained` uploads before an override could add a file.
        self.validate_fields()
        self.mhc_format_version = FORMAT_VERSION
        save_code(self, Path(save_directory))
        self.auto_map = auto_map(self)
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Does nothing.

        Loading as remote code calls this, and saving would then copy single files out of the package.
        """

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Drops the mark of a model that was saved with its source, or Transformers would warn of another type."""
        fields, unused = super().get_config_dict(*args, **kwargs)  # type: ignore[misc]
        return fields | ({"model_type": plain_model_type(fields)} if "model_type" in fields else {}), unused

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        # Check the version first: a newer format may hold values that this release would reject as invalid.
        check_format_version(config_dict.get("mhc_format_version"))
        check_not_replaced(config_dict)
        if "model_type" in config_dict:
            config_dict = config_dict | {"model_type": plain_model_type(config_dict)}
        if "model_type" in config_dict and not describes(config_dict, cls):
            wanted = f"{cls.model_type} or {cls.model_type.removeprefix('mhc_')}"
            raise ValueError(f"This config is of another architecture: {config_dict['model_type']}, and not {wanted}.")
        if config_dict.get("model_type") == XING:
            config_dict = from_xing(config_dict)
        own = {key: value for key, value in config_dict.items() if key != "model_type"}
        if kwargs.keys() & {"hc_kind", "hc_options"}:
            kwargs["hc_options"] = options_after(own, kwargs)
        result: Any = super().from_dict(own, **kwargs)  # type: ignore[misc]
        # Transformers sets `from_pretrained`'s overrides after it has validated.
        (result[0] if isinstance(result, tuple) else result).validate()
        return result


def plain_model_type(config_dict: dict[str, Any]) -> str:
    """Returns the model type, without the mark of a model that was saved with its source."""
    return str(config_dict.get("model_type")).partition("+")[0]


def describes(config_dict: dict[str, Any], config_class: type[ConnectionFields]) -> bool:
    """Returns whether a config is of this architecture, with or without connections. Kimi K2 counts as DeepSeek-V3."""
    types = {vars(cls).get("model_type") for cls in config_class.__mro__} - {None, ""}
    model_type, classes = plain_model_type(config_dict), config_dict.get("architectures") or ()
    return model_type in types or (
        "deepseek_v3" in types and (model_type == XING or "DeepseekV3ForCausalLM" in classes)
    )
