"""A Transformers folder in Xing4.0's layout."""

import shutil
from pathlib import Path

from transformers import GenerationConfig, PreTrainedTokenizerBase

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.mtp import foreign_prefixes, with_prefix_swapped
from mhc_configuration.xing import to_xing
from modeling_mhc.io.lazy_weights import Weights
from modeling_mhc.io.loading import GENERATION_CONFIG
from modeling_mhc.io.storage import write_json
from modeling_mhc.xing import swap_layout, xing_key


def as_xing_runs(weights: Weights) -> Weights:
    return weights._replace(config=MHCDeepseekV3Config.from_dict(to_xing(weights.config)))


def write_xing(
    folder: Path, weights: Weights, tokenizer: PreTrainedTokenizerBase, generation: GenerationConfig, licence: Path
) -> None:
    tokenizer.save_pretrained(folder)
    write_json(folder / "config.json", to_xing(weights.config) | {"dtype": str(weights.dtype).removeprefix("torch.")})
    generation.to_json_file(folder / GENERATION_CONFIG)
    if licence.is_file():
        shutil.copyfile(licence, folder / licence.name)
    prefixes = foreign_prefixes(weights.config.num_hidden_layers, weights.config.num_mtp_layers)
    theirs = {ours: prefix for prefix, ours in prefixes.items()}
    names = {xing_key(with_prefix_swapped(name, theirs)): name for name in weights.shapes}
    shapes = {key: weights.shapes[name] for key, name in names.items()}
    Weights(weights.config, shapes, lambda key: swap_layout(key, weights.read(names[key]))).save(folder)
