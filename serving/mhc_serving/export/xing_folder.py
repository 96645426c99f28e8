"""A Transformers folder in Xing4.0's layout."""

import shutil
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.mtp import foreign_prefixes, with_prefix_swapped
from mhc_configuration.xing import to_xing
from modeling_mhc.io.lazy_weights import Weights
from modeling_mhc.io.storage import write_json
from modeling_mhc.xing import swap_layout, xing_key

CARRIED_FILES = ("generation_config.json", "LICENSE")


def as_xing_runs(weights: Weights) -> Weights:
    return weights._replace(config=MHCDeepseekV3Config.from_dict(to_xing(weights.config)))


def write_xing(folder: Path, weights: Weights, tokenizer: PreTrainedTokenizerBase, source: Path) -> None:
    tokenizer.save_pretrained(folder)
    write_json(folder / "config.json", to_xing(weights.config) | {"dtype": str(weights.dtype).removeprefix("torch.")})
    for file in CARRIED_FILES:
        if (source / file).is_file():
            shutil.copyfile(source / file, folder / file)
    prefixes = foreign_prefixes(weights.config.num_hidden_layers, weights.config.num_mtp_layers)
    theirs = {ours: prefix for prefix, ours in prefixes.items()}
    names = {xing_key(with_prefix_swapped(name, theirs)): name for name in weights.shapes}
    shapes = {key: weights.shapes[name] for key, name in names.items()}
    Weights(weights.config, shapes, lambda key: swap_layout(key, weights.read(names[key]))).save(folder)
