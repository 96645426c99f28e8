"""Writes a report: one HTML file that needs nothing else, and each of its figures as an image."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from modeling_mhc.io.storage import write_whole

Table = list[list[str]]  # The first row is the header.


class Section(NamedTuple):
    name: str  # Of its image.
    title: str
    caption: str
    figure: Figure


def write_page(folder: Path, title: str, lines: Sequence[str], table: Table, sections: Sequence[Section]) -> None:
    images = {}
    for section in sections:
        section.figure.savefig(png := io.BytesIO(), format="png", dpi=130)
        write_whole(folder / f"{section.name}.png", png.getvalue())
        images[section.name] = base64.b64encode(png.getvalue()).decode()
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True)
    page = template.render(title=title, lines=lines, table=table, sections=sections, images=images)
    write_whole(folder / "report.html", page.encode(errors="replace"))  # A file's name need not be Unicode.
