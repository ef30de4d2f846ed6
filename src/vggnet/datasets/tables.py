"""A table of file names and labels: any CSV, or Kaggle's LOC_val_solution.csv.

The separator and the column of names are whichever name the most pictures, so title rows, empty rows, extra columns
and their order do not matter.
"""

import csv
import io
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from vggnet import images
from vggnet.datasets.folders import Dataset, Example, pictures_in
from vggnet.datasets.names import PictureNames
from vggnet.errors import VGGError

SEPARATORS = ",;\t|"
LABEL_HEADINGS = ("label", "labels", "class", "classname", "category", "synset", "wnid", "target", "predictionstring")
MOST_BYTES = 500_000_000
BOXED_LABEL = r"(\S+)(?:\s+-?[\d.]+){4}(?:\s+|$)"


class Row(NamedTuple):
    line: int
    cells: dict[int, str]
    """Those that are not empty, by column."""


class Candidate(NamedTuple):
    """A column that names pictures, when the text is split by one of the separators."""

    separator: str
    column: int
    names: dict[int, str]
    """By line."""

    @property
    def variety(self) -> int:
        return len(set(self.names.values()))


def from_table(folder: Path, table: Path) -> Dataset:
    paths = pictures_in(folder)
    pictures = PictureNames(folder, paths)
    rows, names = _rows_and_name_column(_text(table), pictures, table, folder)
    rows, labels = _body_and_label_column(rows, names, pictures, table)
    found: dict[Path, tuple[str, int]] = {}
    absent = []
    for line, cells in rows:
        matches = pictures.find(cells[names])
        if len(matches) > 1:
            raise VGGError(f"{table}, line {line}: {cells[names]} could be {matches[0]} or {matches[1]}; give its path")
        if not matches:
            absent += [cells[names]] if labels in cells else []
            continue
        for label in _labels_in(cells.get(labels, "")):
            earlier, first = found.setdefault(matches[0], (label, line))
            if earlier.casefold() != label.casefold():
                raise VGGError(
                    f"{table}, line {line}: {cells[names]} is {label!r}, but {earlier!r} on line {first}; keep one"
                )
    examples = [Example(path, found[path][0]) for path in paths if path in found]
    return Dataset(examples, [path for path in paths if path not in found], absent)


def _text(table: Path) -> str:
    try:
        if table.stat().st_size > MOST_BYTES:
            raise VGGError(f"{table} is too large for a table of labels: the limit is {MOST_BYTES:,} bytes")
        return table.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise VGGError(f"{table} is not UTF-8 text: save it as CSV UTF-8") from error
    except OSError as error:
        raise VGGError(f"cannot read {table}: {error.strerror}") from error


def _rows(text: str, separator: str, table: Path, strict: bool) -> list[Row]:
    reader, rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict), []
    line = 1
    try:
        for cells in reader:
            rows.append(Row(line, {column: cell.strip() for column, cell in enumerate(cells) if cell.strip()}))
            line = reader.line_num + 1
    except csv.Error as error:
        raise VGGError(f"{table}, line {line}: a quotation mark is left open or out of place ({error})") from error
    return rows


def _rows_and_name_column(text: str, pictures: PictureNames, table: Path, folder: Path) -> tuple[list[Row], int]:
    candidates = []
    for separator in filter(text.__contains__, SEPARATORS):
        columns: dict[int, dict[int, str]] = defaultdict(dict)
        for line, cells in _rows(text, separator, table, strict=False):
            for column, cell in cells.items():
                if pictures.find(cell):
                    columns[column][line] = cell
        candidates += [Candidate(separator, column, names) for column, names in columns.items()]
    if not candidates:
        raise VGGError(f"no column of {table} names pictures in {folder}: it needs rows such as cat.jpg,tabby")

    # Where pictures are named 1.jpg, 2.jpg and so on, a column of row numbers names them too.
    candidates = [each for each in candidates if not all(map(str.isdigit, each.names.values()))] or candidates
    best = max(candidates, key=lambda each: each.variety)
    for rival in (each for each in candidates if 2 * each.variety > best.variety):
        for line in sorted(best.names.keys() & rival.names.keys()):
            if not set(pictures.find(best.names[line])) & set(pictures.find(rival.names[line])):
                both = f"{best.names[line]} and {rival.names[line]}"
                raise VGGError(f"{table}, line {line}: two columns name pictures, {both}; remove one of them")
    return [row for row in _rows(text, best.separator, table, strict=True) if best.column in row.cells], best.column


def _body_and_label_column(rows: list[Row], names: int, pictures: PictureNames, table: Path) -> tuple[list[Row], int]:
    first = next(i for i, row in enumerate(rows) if pictures.find(row.cells[names]))
    for index, row in enumerate(rows[: first + 1]):
        headings = {re.sub(r"[\W_]", "", cell.lower()): column for column, cell in row.cells.items() if column != names}
        if known := [headings[heading] for heading in LABEL_HEADINGS if heading in headings]:
            return [below for below in rows[index + 1 :] if below.cells != row.cells], known[0]
    body = [row for i, row in enumerate(rows) if i >= first or images.is_picture(row.cells[names])]
    others = {column for row in body for column in row.cells} - {names}
    if len(others) != 1:
        raise VGGError(f"{table}: it is not clear which column has the labels; give it the heading 'label'")
    return body, others.pop()


def _labels_in(cell: str) -> list[str]:
    """Kaggle follows each label with a box's four numbers."""
    if re.fullmatch(f"(?:{BOXED_LABEL})*", cell):
        return re.findall(BOXED_LABEL, cell)
    return [cell]
