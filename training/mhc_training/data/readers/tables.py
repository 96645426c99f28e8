"""CSV and TSV as spreadsheets save them. Every cell is text: `NA` and `007` stay as they are.

`csv` parses the cells. The delimiter and the header are ours to find, since each library misreads ordinary files:
`csv.Sniffer` fails on semicolons below a title, and takes a TSV for CSV when its first column has commas. CleverCSV
cuts a lone column at its commas, DuckDB fails on it, and pyarrow has to be told both.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from statistics import mode
from typing import Literal, NamedTuple

from .decoding import whole_lines
from .fields import SAMPLE, choose_field, fold, is_text, matching_fields
from .reading import MAX_RECORD, Reading

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # For a single column, whose commas need no quotes. No line of text has this character.
_TITLE_ROWS = 10  # At most, above the header.
_USUAL_NAMES = ("content", "contents", "body", "document", "article", "sentence")
_COLUMN_NAME = re.compile(r"[^,;\t|\n`]{0,39}[^,;|.!]|[^\s,;|`]{1,12}\.")  # Not a sentence, but "No." is a name.
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\n?')

_Line = tuple[int, str]
_Row = tuple[int, list[str]]


class _Layout(NamedTuple):
    delimiter: str
    rows: list[_Row]  # The header and a sample of what follows.
    title_rows: int
    has_wanted_field: bool

    @property
    def names(self) -> list[str]:
        return [name.strip() for name in self.rows[0][1][: _width(self.rows[0][1])]]


def read_table(reading: Reading, usual_delimiter: str) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    lines = itertools.dropwhile(lambda line: not line[1].strip(), whole_lines(reading))
    if not (head := _head(lines)):
        return
    layout = _find_layout(reading, head, usual_delimiter)
    (header_line, _), *sample = layout.rows
    names = layout.names
    columns = [(name, [row[index] for _, row in sample if index < len(row)]) for index, name in enumerate(names)]
    column = names.index(choose_field(reading, f"line {header_line}", [(n, list(values)) for n, values in columns]))
    if layout.title_rows:
        reading.notes.append(f"header on line {header_line}")

    # Many programs write TSV with no quoting. CSV they all quote.
    is_tsv = layout.delimiter == "\t" or (layout.delimiter == _NO_DELIMITER and usual_delimiter == "\t")
    width = len(layout.rows[0][1]) if is_tsv and not reading.quoting else None
    for number, row in _rows(reading, itertools.chain(head, lines), layout.delimiter, width):
        cells = [cell.strip() for cell in row[: _width(row)]]
        if number <= header_line or (len(names) > 1 and cells == names):  # Joined files repeat their header.
            continue
        if len(row) < len(names) or len(cells) > len(names):
            raise reading.error(
                f"line {number}",
                f"the header has {len(names)} cells and this row has {len(row)}. "
                "A cell that holds a separator or a line break needs double quotes.",
            )
        yield row[column]


def _head(lines: Iterator[_Line]) -> list[_Line]:
    """Enough for a sample of rows, each of which may have many lines."""
    head, size = [], 0
    for line in lines:
        head.append(line)
        if (size := size + len(line[1])) > MAX_RECORD or (size > MAX_RECORD // 10 and len(head) > SAMPLE):
            break
    return head


def _width(row: list[str]) -> int:
    """Without the empty cells that spreadsheets leave on the right."""
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)


def _rows(reading: Reading, lines: Iterable[_Line], delimiter: str, width: int | None = None) -> Iterator[_Row]:
    """The rows that are not blank, each with the number of its first line.

    With a `width`, quotes that join lines of so many cells each are refused: they may be part of the text.
    """
    taken: list[_Line] = []  # Those of the row that is being read.

    def texts() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line[1]

    quoting: Literal[0, 3] = csv.QUOTE_NONE if reading.quoting == "none" else csv.QUOTE_MINIMAL
    spaced = len(delimiter) > 1
    reader = csv.reader(texts(), delimiter=delimiter[0], skipinitialspace=spaced, strict=True, quoting=quoting)
    while (row := _next_row(reading, reader, taken, delimiter)) is not None:
        if len(taken) > 1 and all(line.count(delimiter) + 1 == width for _, line in taken if line.strip()):
            raise reading.error(
                f"line {taken[0][0]}",
                f"a double quote opens here and closes on line {taken[-1][0]}, so these lines could be one row "
                "or several. Pass --quoting standard for one, or --quoting none for several.",
            )
        if _width(row) or '"' in taken[0][1]:
            yield taken[0][0], row
        taken.clear()


def _next_row(reading: Reading, reader: Iterator[list[str]], taken: list[_Line], delimiter: str) -> list[str] | None:
    try:
        return next(reader, None)
    except csv.Error as error:
        number, line = taken[0]
        if not reading.quoting and delimiter in ("\t", _NO_DELIMITER) and _is_unquoted(line, delimiter):
            return line.removesuffix("\n").split(delimiter)  # Its quotes are in pairs, so no further line was taken.
        fault = "is never closed" if "expected after" not in str(error) else "is closed before its cell ends"
        limit = f", or its cell is over {MAX_RECORD:,} characters" if "limit" in str(error) else ""
        raise reading.error(
            f"line {number}", f"a double quote {fault}{limit}. If quotes are text here, pass --quoting none."
        ) from None


def _is_unquoted(line: str, delimiter: str) -> bool:
    """Many programs write TSV with no quoting, and then a cell may well start with a quotation."""
    return all(cell.count('"') % 2 == 0 for cell in line.split(delimiter) if cell.startswith('"'))


def _find_layout(reading: Reading, head: list[_Line], usual_delimiter: str) -> _Layout:
    """Tries each delimiter, and takes the one that gives the most convincing header."""
    delimiters = dict.fromkeys([usual_delimiter, *_DELIMITERS, _NO_DELIMITER])
    if hint := _EXCEL_HINT.fullmatch(head[0][1]):
        delimiters, head = {hint[1]: None}, head[1:]

    layouts = []
    for delimiter in delimiters:
        rows = _sample_rows(reading, head, delimiter)
        spaced = [row[1][0] == " " for _, row in rows if len(row) > 1 and row[1]]
        if spaced and spaced[0] and mode(spaced):
            delimiter += " "  # Typed by hand, with a space after each.
            rows = _sample_rows(reading, head, delimiter)
        layout = _find_header(reading, delimiter, rows)
        if layout and (len(layout.rows[0][1]) > 1 or delimiter == _NO_DELIMITER or hint):
            layouts.append(layout)
    if not layouts:
        first = next((number for number, line in head if line.strip()), 1)
        raise reading.error(f"line {first}", "there is no header row. Add one, and name the text's column 'text'.")
    return max(layouts, key=lambda layout: (layout.has_wanted_field, _regularity(layout), len(layout.rows[0][1])))


def _sample_rows(reading: Reading, lines: list[_Line], delimiter: str) -> list[_Row]:
    rows: list[_Row] = []
    with suppress(ValueError):  # The delimiter is wrong, or else the full pass will report the fault.
        rows.extend(itertools.islice(_rows(reading, lines, delimiter), SAMPLE))
    return rows


def _regularity(layout: _Layout) -> float:
    if layout.delimiter == _NO_DELIMITER:
        return 0.9  # It fits any file, so it must lose to a delimiter that fits this one.
    return sum(len(row) == len(layout.rows[0][1]) for _, row in layout.rows) / len(layout.rows)


def _find_header(reading: Reading, delimiter: str, rows: list[_Row]) -> _Layout | None:
    def is_header(index: int) -> bool:
        names = [cell.strip() for cell in rows[index][1] if cell.strip()]
        return bool(names) and all(is_text(name) and _COLUMN_NAME.fullmatch(name) for name in names)

    def is_title(index: int) -> bool:
        """It is narrower than the table, or a blank line sets it apart from a row that could be the header."""
        if index + 1 == len(rows):
            return False
        below = [row for _, row in rows[index + 1 :]]
        usual_length = mode(map(len, below))
        if (table_width := max(_width(row) for row in below if len(row) == usual_length)) > 1:
            return _width(rows[index][1]) < table_width
        set_apart = rows[index + 1][0] > rows[index][0] + 1
        return is_header(index + 1) and (fold(rows[index + 1][1][0]) in _USUAL_NAMES or (set_apart and index == 0))

    places = range(min(len(rows), _TITLE_ROWS + 1))
    # Only titles are passed over. A later row that looks like a header is data, and so are those above it.
    first = next((index for index in places if not is_title(index)), None)
    likely = first if first is not None and is_header(first) else None
    named = next((index for index in places if matching_fields(reading, rows[index][1])), None)
    # Below a table's own header, a cell that reads "text" is data.
    if named is not None and (likely is None or likely >= named or _width(rows[likely][1]) == 1):
        return _Layout(delimiter, rows[named:], named, has_wanted_field=True)
    return None if likely is None else _Layout(delimiter, rows[likely:], likely, has_wanted_field=False)
