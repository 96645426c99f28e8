"""Writes a report: one HTML file that needs nothing else, and each of its figures as PNG, PDF and SVG."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
from matplotlib.figure import Figure

from modeling_mhc.io.output_folder import OutputFolder

Table = list[list[str]]  # The first row is the header.
# The date is left out, so that the same numbers give the same files.
_METADATA: dict[str, dict[str, None]] = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
_FOR_PAPERS: Any = {"pdf.fonttype": 42, "svg.hashsalt": "mhc"}  # Publishers refuse the default Type 3 fonts.


class Section(NamedTuple):
    name: str  # The image's file name, without its extension.
    title: str
    caption: str
    figure: Figure


def report_folder(path: Path, owner: str, files: Sequence[str], figures: Sequence[str]) -> OutputFolder:
    """Returns the report's folder, and refuses at once if a file of the user's has one of the report's names."""
    folder = OutputFolder(path, owner)
    folder.check_free([*files, "report.html", *(f"{name}.{form}" for name in figures for form in _METADATA)])
    return folder


def write_page(
    folder: OutputFolder, title: str, lines: Sequence[str], table: Table, sections: Sequence[Section]
) -> None:
    drawn = {(each.name, form): _draw(each.figure, form) for each in sections for form in _METADATA}
    figures = {name: name.rpartition(".")[::2] for name in folder.files if name.rpartition(".")[2] in _METADATA}
    folder.remove(*(name for name, parts in figures.items() if parts not in drawn))
    for parts, content in drawn.items():
        folder.write(".".join(parts), content)
    images = {each.name: base64.b64encode(drawn[each.name, "png"]).decode() for each in sections}
    template = jinja2.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"), autoescape=True)
    page = template.render(title=title, lines=lines, table=table, sections=sections, images=images)
    folder.write("report.html", page.encode(errors="replace"))  # A file's name need not be Unicode.


def _draw(figure: Figure, form: str) -> bytes:
    with matplotlib.rc_context(_FOR_PAPERS):
        figure.savefig(content := io.BytesIO(), format=form, dpi=130, metadata=_METADATA[form])
    figure.set_layout_engine(None)  # The layout is slow to compute, so the other formats reuse the first one's.
    return content.getvalue()
