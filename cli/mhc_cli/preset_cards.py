"""Writes the cards of the paper's presets, for `make cards`: python -m mhc_cli.preset_cards FOLDER"""

import dataclasses
import sys
from pathlib import Path

from mhc_hub.cards import preset_card
from mhc_training.recipe import RECIPES


def preset_cards() -> dict[str, str]:
    return {f"{name}.md": preset_card(name, dataclasses.asdict(RECIPES[name])) for name in ("3b", "9b", "27b", "3b-1t")}


if __name__ == "__main__":
    for file, card in preset_cards().items():
        Path(sys.argv[1], file).write_text(card, encoding="utf-8")
