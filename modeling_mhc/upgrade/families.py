"""Each upgraded family's classes: its stock ones, with the forward passes that all our models share."""

from typing import Any, NamedTuple

import transformers

from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.heads import stock_class_names
from mhc_configuration.upgraded import UPGRADED_CONFIGS

from ..base import StreamModel
from ..heads import StreamCausalLM, with_stream_outputs
from ..hf_compat import change_class, load_experts_as, register_model
from ..layers.layer import StreamLayer
from ..outputs import TASK_OUTPUTS
from .decoders import DECODERS
from .layers import LAYERS


class Family(NamedTuple):
    layer: Any
    models: dict[str, Any]  # By the name of the Auto class.

    @property
    def decoder(self) -> Any:
        return self.models["AutoModel"]


def connect_decoder(decoder: Any, family: Family) -> None:
    change_class(decoder, family.decoder)
    for index, layer in enumerate(decoder.layers):
        change_class(layer, family.layer)
        layer.add_connections(decoder.config, index)
    decoder._connect_layers()


class UpgradedModel(StreamModel):
    def post_init(self) -> None:
        """Adds the connections. The stock constructor calls this last."""
        self.config.validate_fields()  # The config may have been edited since it was created.
        if not isinstance(self.base_model.layers[0], StreamLayer):  # Most heads have already built our decoder.
            connect_decoder(self.base_model, FAMILY_CLASSES[self.config.model_type.removeprefix("mhc_")])
        super().post_init()
        self.base_model.declare_connections()


def _family(config: ModelConfig) -> Family:
    """Generates a family's classes, since the heads that it has depend on the version of Transformers."""
    models = {}
    for auto, name in stock_class_names(config.model_type).items():
        stock = getattr(transformers, name)
        members: dict[str, Any] = {"config_class": config, "stock_class": stock, "__module__": __name__}
        bases: tuple[type, ...] = UpgradedModel, stock
        if auto in TASK_OUTPUTS:
            members["forward"] = with_stream_outputs(stock.forward, TASK_OUTPUTS[auto])
        else:
            bases = DECODERS[config.model_type] if auto == "AutoModel" else StreamCausalLM, *bases
        # Pickle and a checkpoint's code look the class up by name in this module.
        models[auto] = globals()[f"MHC{name}"] = type(f"MHC{name}", bases, members)
        register_model(auto, config, models[auto])
    load_experts_as(config.model_type.removeprefix("mhc_"))
    return Family(LAYERS[config.model_type], models)


FAMILY_CLASSES = {config.model_type.removeprefix("mhc_"): _family(config) for config in UPGRADED_CONFIGS}
