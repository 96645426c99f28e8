"""Writes a report: one HTML file that needs nothing else, and each of its figures as an image."""

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.io.storage import is_versioned

Table = list[list[str]]  # The first row is the header.


class Section(NamedTuple):
    name: str  # Of its image.
    title: str
    caption: str
    figure: Figure


def report_folder(path: Path, owner: str, numbers: str, figures: Iterable[str]) -> OutputFolder:
    """`numbers` is the report's JSON file. It refuses at once if a file of the user's is in the way."""
    names = [numbers, "report.html", *(f"{name}.png" for name in figures)]
    folder = OutputFolder(path, owner, lambda: names if is_versioned(path / numbers) else [])
    folder.check_free(names)
    return folder


def write_page(
    folder: OutputFolder, title: str, lines: Sequence[str], table: Table, sections: Sequence[Section]
) -> None:
    images = {}
    folder.remove(
        *(name for name in folder.files if name.endswith(".png") and name[:-4] not in [each.name for each in sections])
    )
    for section in sections:
        section.figure.savefig(png := io.BytesIO(), format="png", dpi=130)
        folder.write(f"{section.name}.png", png.getvalue())
        images[section.name] = base64.b64encode(png.getvalue()).decode()
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True)
    page = template.render(title=title, lines=lines, table=table, sections=sections, images=images)
    folder.write("report.html", page.encode(errors="replace"))  # A file's name need not be Unicode.
