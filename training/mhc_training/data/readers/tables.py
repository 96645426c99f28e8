"""Reads CSV and TSV as spreadsheets save them. Every cell is text, so `NA` and `007` stay as they are.

The header is the first row that has the text field, or a prompt and a completion. The separator is the one under which
those fields appear.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from .conversations import Document, read_conversation
from .decoding import Line, whole_lines
from .fields import chat_fields, choose_field, content_fields, describe_missing_field
from .reading import MAX_RECORD, Reading, ReadingError, listed

MAX_TITLE_ROWS = 10
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # A single column may have unquoted commas, so it is split on a character that text never has.
_EXCEL_SEPARATOR = re.compile(r'"?sep=(.)"?\n?')


class _Row(NamedTuple):
    """A row near the start of a file, as one of the separators would split it."""

    line: int  # The number of the row's first line.
    cells: list[str]
    separator: str

    @property
    def names(self) -> list[str]:
        """The cells as a header's names. Quotes that follow a space were not parsed as quotes."""
        return [name.strip('"') for name in _trimmed(self.cells)]

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows the separator, as in a table that was typed by hand."""
        return len(self.cells) > 1 and self.cells[1].startswith(" ")


class _Header(NamedTuple):
    line: int
    separator: str
    length: int  # The number of cells, including empty ones on the right.
    skips_spaces: bool  # Whether the spaces after a separator belong to it, and not to the next cell.


def read_table(reading: Reading, is_tsv: bool) -> Iterator[Document]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines, start = itertools.tee(whole_lines(reading))
    header = _find_header(reading, start)
    del start  # As long as `start` exists, `tee` buffers every line for it.
    if header is None:
        return

    rows = _rows(reading, itertools.dropwhile(lambda line: line[0] < header.line, lines), header, is_tsv)
    names = _trimmed(next(rows)[1])
    fields = chat_fields(reading, names)
    column = names.index(fields[0] if fields else choose_field(reading, f"line {header.line}", names))
    for number, cells in rows:
        if len(cells) != len(names) and (len(cells) < len(names) or _width(cells) > len(names)):
            raise reading.error(
                f"line {number}",
                f"the header on line {header.line} has {len(names)} cells and this row has {len(cells)}. "
                "A cell that holds a separator or a line break needs double quotes.",
            )
        repeats_header = len(names) > 1 and cells[column].strip() == names[column] and _trimmed(cells) == names
        if repeats_header:  # Concatenated files repeat the header at the start of each part.
            continue
        if fields:
            yield read_conversation(reading, f"line {number}", dict(zip(names, cells, strict=False)), fields)
        else:
            yield cells[column]


def _width(cells: list[str]) -> int:
    """Counts the cells, without the empty ones that spreadsheets leave on the right."""
    return next((width for width in range(len(cells), 0, -1) if cells[width - 1].strip()), 0)


def _trimmed(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells[: _width(cells)]]


def _quoting(reading: Reading) -> Literal[0, 3]:
    return csv.QUOTE_NONE if reading.quoting == "none" else csv.QUOTE_MINIMAL


def _find_header(reading: Reading, lines: Iterator[Line]) -> _Header | None:
    """Finds the header, or returns None for a file that is all blank."""
    lines = itertools.dropwhile(lambda line: not line[1].strip(), lines)
    if (first := next(lines, None)) is None:
        return None
    declared = _EXCEL_SEPARATOR.fullmatch(first[1])
    separators = declared[1] if declared else _SEPARATORS
    copies = itertools.tee(lines if declared else itertools.chain([first], lines), len(separators))
    starts = [_first_rows(reading, copy, separator) for copy, separator in zip(copies, separators, strict=True)]

    found = [row for rows in starts for row in rows if content_fields(reading, row.names)]
    # A line with only the field's name may be inside a quoted cell, so it must start a row under every separator.
    row_starts = set.intersection(*({row.line for row in rows} for rows in starts))
    found = [row for row in found if len(row.cells) > 1 or row.line in row_starts]
    if not found:
        raise _no_header(reading, [row for rows in starts for row in rows], first[0])

    header = min(found, key=_earliest_then_widest)
    rows = starts[separators.index(header.separator)]
    titles, table = rows[: rows.index(header)], rows[rows.index(header) :]
    if titles:
        _check_titles(reading, titles, header)
        reading.note(f"header on line {header.line}")
    separator = header.separator if len(header.cells) > 1 or declared else _NO_SEPARATOR
    skips_spaces = header.is_spaced and 2 * sum(row.is_spaced for row in table) >= len(table)
    return _Header(header.line, separator, len(header.cells), skips_spaces)


def _first_rows(reading: Reading, lines: Iterator[Line], separator: str) -> list[_Row]:
    """Returns the rows that could be titles or the header. Faults are left for the pass that reads the table."""
    rows: list[_Row] = []
    taken: list[Line] = []
    with suppress(csv.Error):
        for cells in csv.reader(_texts(lines, taken), delimiter=separator, quoting=_quoting(reading)):
            if _width(cells):
                rows.append(_Row(taken[0][0], cells, separator))
            if len(rows) > MAX_TITLE_ROWS:
                break
            taken.clear()
    return rows


def _earliest_then_widest(row: _Row) -> tuple[int, int]:
    return row.line, -len(row.cells)


def _check_titles(reading: Reading, titles: list[_Row], header: _Row) -> None:
    """Refuses an ambiguous header. Below a row that is as wide, a cell that reads "text" may be data."""
    if reading.text_fields or len(header.names) == 1 or len(chat_fields(reading, header.names)) > 1:
        return
    for title in titles:
        # pandas leaves the index column unnamed.
        names_every_column = len(title.names) >= len(header.names) and all(title.names[1:])
        is_prose = title.is_spaced and not header.is_spaced
        if names_every_column and not is_prose:
            raise reading.error(
                f"line {header.line}",
                f"this row has a cell 'text', but line {title.line} could be the header too, with the fields "
                f"{listed(title.names)}. Pass --text-field with one of those, or --text-field text for this row.",
            )


def _no_header(reading: Reading, rows: list[_Row], first_line: int) -> ReadingError:
    """Lists the cells of the first row that is split as a table's are, or else those of the very first."""
    split = [row for row in rows if len(row.names) > 1 and not row.is_spaced]
    shown = min(split or rows, key=_earliest_then_widest, default=_Row(first_line, [], _NO_SEPARATOR))
    advice = f"If this row is not a header, add one. At most {MAX_TITLE_ROWS} title rows may come before it."
    return reading.error(f"line {shown.line}", f"{describe_missing_field(reading, shown.names)} {advice}")


def _texts(lines: Iterable[Line], taken: list[Line]) -> Iterator[str]:
    """Feeds `csv.reader`, and adds each line to `taken`, so that a row's own lines are known."""
    for line in lines:
        taken.append(line)
        yield line[1]


def _rows(reading: Reading, lines: Iterable[Line], header: _Header, is_tsv: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not blank, each with the number of its first line."""
    separator = header.separator
    # Many programs write TSV with no quoting, so there a quote that joins whole rows may be text.
    may_be_unquoted = not reading.quoting and (separator == "\t" or (separator == _NO_SEPARATOR and is_tsv))
    taken: list[Line] = []
    reader = csv.reader(
        _texts(lines, taken),
        delimiter=separator,
        skipinitialspace=header.skips_spaces,
        strict=True,
        quoting=_quoting(reading),
    )
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = _with_quotes_as_text(reading, taken[0], separator, error)
        if may_be_unquoted and len(taken) > 1:
            _check_one_row(reading, taken, header)
        if _width(cells) or cells == [""]:  # A row that is just "" is an empty document, not a blank line.
            yield taken[0][0], cells
        taken.clear()


def _with_quotes_as_text(reading: Reading, line: Line, separator: str, error: csv.Error) -> list[str]:
    """Rereads a row with quotes as text. In a TSV or a single column, a cell may merely start with a quotation."""
    number, text = line
    cells = text.removesuffix("\n").split(separator)
    # If the quotes are paired, the CSV reader has consumed only this line.
    are_paired = all(cell.count('"') % 2 == 0 for cell in cells if cell.startswith('"'))
    if are_paired and separator in ("\t", _NO_SEPARATOR) and not reading.quoting:
        reading.note("quotes that enclose part of a cell were read as text. If all are text, pass --quoting none")
        return cells
    fault = "is closed before its cell ends" if "expected after" in str(error) else "is never closed"
    if "limit" in str(error):
        fault += f", or its cell is over {MAX_RECORD:,} characters"
    raise reading.error(
        f"line {number}", f"a double quote {fault}. If quotes are text here, pass --quoting none."
    ) from None


def _check_one_row(reading: Reading, lines: list[Line], header: _Header) -> None:
    """Refuses a quoted cell that joins lines which are each a whole row."""
    if all(text.count(header.separator) + 1 == header.length for _, text in lines if text.strip()):
        raise reading.error(
            f"line {lines[0][0]}",
            f"a double quote opens here and closes on line {lines[-1][0]}, so these lines could be one row or "
            "several. Pass --quoting standard for one, or --quoting none for several.",
        )
