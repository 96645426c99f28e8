"""Our entries in PEFT's tables, and every private name of PEFT that the project relies on."""

import re
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mhc_configuration.upgraded import CONFIGS, like_stock

from ..connections.protocol import Connection, settled
from ..precision import FullPrecisionModule

_QUERIES_AND_VALUES = ["q_proj", "v_proj", "qkv_proj", "q_b_proj", "kv_b_proj"]
_OF_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


def register(peft: Any) -> None:
    for name, table in vars(peft.utils.constants).items():
        if name.startswith("TRANSFORMERS_MODELS_TO_"):  # Each method's default targets.
            like_stock(table)
    for model_type in CONFIGS:  # PEFT has none for some of the stock families.
        peft.utils.constants.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.setdefault(
            model_type, _QUERIES_AND_VALUES
        )
    _remember_stored_weights(peft.config.PeftConfigMixin, peft.utils.load_peft_weights)
    _allow_mixed_batches(peft.utils.other.ModulesToSaveWrapper)


def register_experts(conversion: Any) -> None:
    """PEFT then takes a target such as `up_proj` to mean the stacked experts too."""
    like_stock(conversion._MODEL_TO_CONVERSION_PATTERN)
    convert = conversion._convert_peft_config_moe

    @wraps(convert)
    def convert_unless_settled(config: Any, model: Any) -> None:
        if model.config.model_type not in CONFIGS or (config.target_modules and not _is_settled(config)):
            convert(config, model)

    conversion._convert_peft_config_moe = convert_unless_settled


def _is_settled(config: Any) -> bool:
    """Whether its stored weights fit its targets as they are. The config alone cannot tell."""
    names: dict[str, Tensor] = getattr(config, "_read_stored_weights", dict)()
    takes_router_for_linear = any(target.rpartition(".")[2] == "gate" for target in config.target_modules)
    return bool(names) and not (takes_router_for_linear or any(map(_OF_ONE_EXPERT.search, names)))


def _remember_stored_weights(config_class: Any, load_weights: Callable[..., Any]) -> None:
    from_pretrained = config_class.from_pretrained.__func__

    def remembering(
        cls: type, /, pretrained_model_name_or_path: str, subfolder: str | None = None, **options: Any
    ) -> Any:
        config = from_pretrained(cls, pretrained_model_name_or_path, subfolder, **options)
        folder = Path(name := str(pretrained_model_name_or_path), subfolder or "")
        if not folder.is_dir() or any(folder.glob("adapter_model.*")):
            where = {key: options[key] for key in ("revision", "cache_dir", "local_files_only") if key in options}
            token = options.get("token")
            config._read_stored_weights = partial(load_weights, name, "cpu", subfolder=subfolder, token=token, **where)
        return config

    config_class.from_pretrained = classmethod(remembering)


def _allow_mixed_batches(wrapper_class: Any) -> None:
    """PEFT shares out a batch among adapters' saved modules only if they are of a few of torch's own classes."""
    stock_forward = wrapper_class.forward

    @wraps(stock_forward)
    def forward(wrapper: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        original, names = wrapper.original_module, kwargs.get("adapter_names")
        if names is None or not isinstance(original, FullPrecisionModule):
            return stock_forward(wrapper, state, *args, **kwargs)
        own, state = dict(wrapper.modules_to_save), settled(state)
        results = {name: own.get(name, original)(state, *args) for name in dict.fromkeys(names)}

        def each_rows_own(*tensors: Tensor) -> Tensor:
            if tensors[0].shape[:1] != (len(names),):
                return tensors[0]
            return torch.stack([tensors[list(results).index(name)][row] for row, name in enumerate(names)])

        if not isinstance(original, Connection):
            return each_rows_own(*results.values())
        inputs, carries, writes = zip(*results.values(), strict=True)
        return each_rows_own(*inputs), tuple(map(each_rows_own, *carries)), writes[0]

    wrapper_class.forward = forward
