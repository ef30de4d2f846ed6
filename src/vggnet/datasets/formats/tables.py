"""Splits a table into rows, and finds its column of file names and its headings.

The separator and the column of names are whichever name the most images, so title rows, empty rows, extra columns
and their order do not matter.
"""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from vggnet.datasets.folders import SNIFFED_BYTES, read_bytes, read_text
from vggnet.datasets.image_index import ImageIndex
from vggnet.datasets.labels import NUMBER, is_missing
from vggnet.datasets.split_rules import FLAGS, Column, plain_heading
from vggnet.errors import VGGError
from vggnet.images.discovery import is_image_name
from vggnet.utils.text import first_few

SEPARATORS = ",;\t|"
LABEL_HEADINGS = (
    *("label", "labels", "labelname", "class", "classname", "category"),
    *("synset", "wnid", "target", "predictionstring", "tags", "tag", "classes", "categories"),
)
MAX_LISTED_HEADINGS = 12


class Row(NamedTuple):
    """One row of a table."""

    line: int
    cells: dict[int, str]
    """The cells that are not empty, by column."""


class NameColumn(NamedTuple):
    """A column that names images, when the text is split by one of the separators."""

    separator: str
    column: int
    names: dict[int, str]
    """The cells that name an image, by line."""

    @property
    def distinct(self) -> int:
        return len(set(self.names.values()))


class Table(NamedTuple):
    """The rows of a table below its headings. Each has a cell in the column of names."""

    file: Path
    separator: str
    name_column: int
    headings: dict[int, str]
    """By column, apart from that of the names."""
    rows: list[Row]
    found: list[Row]
    """The rows whose images are there, as opposed to totals, footnotes and other folders' images."""

    def cells(self, column: int) -> Column:
        """Return a column's cells that have a value, by line, in the rows whose images are there."""
        return {line: cells[column] for line, cells in self.found if column in cells and not is_missing(cells[column])}

    def headed(self, heading: str) -> int:
        """Return the column with this heading, preferring its exact spelling, or raise `VGGError`."""
        matches = [column for column, text in self.headings.items() if text == heading.strip()] or [
            column for column, text in self.headings.items() if plain_heading(text) == plain_heading(heading)
        ]
        if len(matches) > 1:
            raise VGGError(f"{self.file} has {len(matches)} columns headed {heading!r}: rename all but one")
        if not matches:
            others = f"beside the file names it has {self.listed(self.headings)}" if self.headings else "add headings"
            raise VGGError(f"{self.file} has no column {heading!r}: {others}")
        return matches[0]

    def listed(self, columns: Collection[int]) -> str:
        """Return the headings of these columns, for a message."""
        names = [repr(self.headings[column]) if column in self.headings else "one unnamed" for column in columns]
        return first_few(names, MAX_LISTED_HEADINGS)


def read_table(file: Path, index: ImageIndex, wanted: Sequence[str] = ()) -> Table:
    """Return a table's rows and headings. `wanted` are headings that the user has named, so they head no file names."""
    text = read_text(file)
    plain = set(map(plain_heading, wanted)) - {""}
    separator, name_column, _ = _name_column(text, index, file, plain)
    rows = [row for row in _rows(text, separator, file, strict=True) if row.cells]
    first = next(i for i, row in enumerate(rows) if index.find(row.cells.get(name_column, "")))
    if heading := _known_heading(rows[: first + 1], name_column, plain):
        body = [row for row in rows if row.line > heading.line]
    else:
        heading = _likeliest_heading(rows[:first], rows[first], name_column)
        body = [row for i, row in enumerate(rows) if i >= first or is_image_name(row.cells.get(name_column, ""))]
    body = [row for row in body if name_column in row.cells and row.cells != heading.cells]
    headings = {column: cell for column, cell in heading.cells.items() if column != name_column}
    found = [row for row in body if index.find(row.cells[name_column])]
    return Table(file, separator, name_column, headings, body, found)


def names_images(file: Path, index: ImageIndex) -> bool:
    """Return whether a table has the name of any image in its first part."""
    text = read_bytes(file)[:SNIFFED_BYTES].replace(b"\0", b"").decode(errors="replace")
    return any(index.find(cell.strip(' "\r\ufeff')) for cell in re.split(f"[{SEPARATORS}\n]", text))


def _rows(text: str, separator: str, table: Path, *, strict: bool) -> list[Row]:
    """Split a table's text into rows. `strict` refuses misplaced quotation marks."""
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True, strict=strict)
    rows = []
    line = 1
    try:
        for cells in reader:
            rows.append(Row(line, {column: cell.strip() for column, cell in enumerate(cells) if cell.strip()}))
            line = reader.line_num + 1
    except csv.Error as error:
        raise VGGError(f"{table}, line {line}: a quotation mark is left open or out of place ({error})") from error
    return rows


def _name_column(text: str, index: ImageIndex, table: Path, wanted: Collection[str]) -> NameColumn:
    """Return the separator and the column that name the most images."""
    candidates = []
    for separator in filter(text.__contains__, SEPARATORS):
        columns: dict[int, dict[int, str]] = defaultdict(dict)
        taken = set()
        for line, cells in _rows(text, separator, table, strict=False):
            if not columns:
                taken |= {column for column, cell in cells.items() if plain_heading(cell) in wanted}
            for column, cell in cells.items():
                if index.find(cell):
                    columns[column][line] = cell
        free = sorted(columns.keys() - taken) or list(columns)
        candidates += [NameColumn(separator, column, columns[column]) for column in free]
    if not candidates:
        raise VGGError(f"no column of {table} names images in {index.folder}: it needs rows such as cat.jpg,tabby")

    # Where images are named 1.jpg, 2.jpg and so on, a column of row numbers names them too.
    candidates = [other for other in candidates if not all(map(str.isdigit, other.names.values()))] or candidates
    best = max(candidates, key=lambda candidate: candidate.distinct)
    for rival in (candidate for candidate in candidates if 2 * candidate.distinct > best.distinct):
        for line in sorted(best.names.keys() & rival.names.keys()):
            if not set(index.find(best.names[line])) & set(index.find(rival.names[line])):
                both = f"{best.names[line]} and {rival.names[line]}"
                raise VGGError(
                    f"{table}, line {line}: two columns name images, {both}; "
                    "remove one of them or, if one has the labels, give its heading with --label-column"
                )
    return best


def _known_heading(rows: list[Row], name_column: int, wanted: Collection[str]) -> Row | None:
    """Return the row with the heading of a column of labels, if there is one. Of a title and a heading, the wider."""
    known = {*wanted, *LABEL_HEADINGS}
    headings = [
        row for row in rows if any(plain_heading(cell) in known for i, cell in row.cells.items() if i != name_column)
    ]
    return max(headings, key=lambda row: (name_column in row.cells, len(row.cells)), default=None)


def _likeliest_heading(above: list[Row], first: Row, name_column: int) -> Row:
    """Return the headings among the rows above the `first` that names an image, or an empty row if there are none.

    The others are titles, which come before the headings, and rows of missing images, which come after.
    """

    def rank(row: Row) -> tuple[int, bool, int]:
        has_values = any(NUMBER.fullmatch(cell) or cell.lower() in FLAGS for cell in row.cells.values())
        shared = row.cells.keys() & {column for column in first.cells if column >= name_column}
        return len(shared), not has_values, -row.line if has_values else row.line

    rows = [row for row in above if row.cells.keys() - {name_column}]
    return max((row for row in rows if not is_image_name(row.cells.get(name_column, ""))), key=rank, default=Row(0, {}))
