"""Chooses a table's columns of labels, and reads each row's class and box, its tags or its numbers."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from vggnet.datasets.formats import cells
from vggnet.datasets.formats.tables import LABEL_HEADINGS, Row, Table, read_table
from vggnet.datasets.labels import ONE_OR_SEVERAL, TAGS_ADVICE, UNLABELLED, is_missing
from vggnet.datasets.records import FileLabels, LabelRecord, Reading, parse_pixels, parse_size
from vggnet.datasets.split_rules import is_split_column, plain_heading, row_splits
from vggnet.errors import VGGError
from vggnet.images.boxes import Box, Size
from vggnet.images.discovery import is_image_name

EDGE_HEADINGS: list[tuple[str, ...]] = [Box._fields, ("x1", "y1", "x2", "y2"), ("left", "top", "right", "bottom")]
SIDE_HEADINGS: list[tuple[str, ...]] = [
    (*corner, *sides)
    for corner in (("xmin", "ymin"), ("left", "top"), ("bboxx", "bboxy"), ("x", "y"))
    for sides in (("bboxwidth", "bboxheight"), ("w", "h"), ("width", "height"))
]
BOX_HEADINGS = EDGE_HEADINGS + SIDE_HEADINGS
SIZE_HEADINGS = ("imagewidth", "imageheight"), ("width", "height")
PIXEL_HEADINGS = {heading for headings in BOX_HEADINGS for heading in headings}
BOXED_LABEL = r"(\S+)((?:\s+-?\d+(?:\.\d*)?){4})(?:\s+|$)"
NUMBERED_LABEL_HEADING = re.compile(r"(label|tag|class|category)\d+")
BOOKKEEPING_HEADING = re.compile(r"unnamed\d+|index|id|k?fold")
PRESENCE_HEADINGS = "confidence", "present", "presence", "value"
"""Beside a column of tags, a column of 0 and 1 with such a heading says whether the row's tags apply."""

type Targets = dict[int, Mapping[str, float]]
"""The labels that are present or the numbers, by line. A row with a missing value has no entry."""


def read(file: Path, reading: Reading) -> FileLabels:
    """Return a record for each label in a table or, if the task has several labels or numbers, for each row."""
    whole = [heading for heading in (reading.label_column, reading.group_column) if isinstance(heading, str)]
    table = read_table(file, reading.index, [*whole, *reading.label_headings])
    group_column = table.headed(reading.group_column) if reading.group_column else -1
    columns = _named_columns(table, reading) or _likeliest_columns(table, reading.task, group_column)
    labels = _read_columns(table, columns, reading.task)
    splits = _splits(table, columns, among_flags=_are_flag_columns(table, columns, reading.task))
    groups = {line: row.get(group_column, "") for line, row in table.rows} if reading.group_column else {}
    records = [
        record._replace(split=splits.get(record.line), group=groups.get(record.line)) for record in labels.records
    ]
    is_guess = labels.target_names and not reading.label_column
    others = sorted(table.headings.keys() - {*columns, group_column}) if is_guess else []
    unread = [column for column in others if not _is_bookkeeping(table, column)]
    notes = [f"columns of {file} that are not read as labels: {table.listed(unread)}"] if unread else []
    return labels._replace(records=records, notes=notes)


def _splits(table: Table, columns: Sequence[int], *, among_flags: bool) -> dict[int, str]:
    """Return the rows' splits, by line. A column that is headed by a class, as train may be, is about that class."""
    classes = {cell.lower() for column in columns for cell in table.cells(column).values()}
    others = {
        heading: table.cells(column)
        for column, heading in table.headings.items()
        if column not in columns
        and heading.lower() not in classes
        and not (among_flags and _marks_trains(table, column))
    }
    return row_splits(table.file, others, [row.line for row in table.found])


def _read_columns(table: Table, columns: Sequence[int], task: str | None) -> FileLabels:
    """Read the columns of labels as the task and their cells demand."""
    if task == "regress":
        return _numbers(table, columns)
    if _are_flag_columns(table, columns, task):
        return _flags(table, columns, task)
    if task == "multi-label" and not _has_boxes(table):
        return _tags(table, columns)
    if len(columns) > 1:
        raise VGGError(f"{table.file}: classes need one column, and not {table.listed(columns)}; {ONE_OR_SEVERAL}")
    return FileLabels(list(_classes_and_boxes(table, columns[0], task)))


# Choosing the columns


def _named_columns(table: Table, reading: Reading) -> list[int]:
    """Return the columns that the user has named. A heading may itself have a comma."""
    is_whole = isinstance(reading.label_column, str) and reading.label_column in table.headings.values()
    return list(dict.fromkeys(map(table.headed, [str(reading.label_column)] if is_whole else reading.label_headings)))


def _likeliest_columns(table: Table, task: str | None, group_column: int) -> list[int]:
    """Return the columns of labels by their headings or their cells, or raise `VGGError` if that is a guess."""
    used = {column for row in table.found for column in row.cells} or table.headings.keys()
    others = sorted({*used, *table.headings} - {table.name_column, group_column})
    plain = {column: plain_heading(table.headings.get(column, "")) for column in others}
    known = [column for heading in LABEL_HEADINGS for column in others if plain[column] == heading][:1]
    if len(others) > 1:
        others = [column for column in others if column in used and not _is_bookkeeping(table, column)]

    flagged = [column for column in others if column in table.headings and cells.are_flags(table.cells(column))]
    numbered = [column for column in others if NUMBERED_LABEL_HEADING.fullmatch(plain[column])]
    choice = known or others
    if task == "regress":
        numeric = [column for column in others if cells.are_numbers(table.cells(column))]
        headed = [column for column in numeric if column in table.headings]
        choice = [column for column in known if column in numeric] or headed or numeric or others
    elif len(flagged) > 1 and not known:
        return flagged
    elif task == "multi-label" and not known and (numbered or (others and not any(map(plain.get, others[1:])))):
        return numbered or others
    elif task == "multi-label" and len(flagged) > 1 and not _has_boxes(table):
        if known[0] in flagged:
            return flagged
        choice = known if plain[known[0]].endswith("s") else [*known, *flagged]  # `category` may be other data
    if len(choice) != 1:
        among = f", among {table.listed(choice)}" if table.headings and choice else ""
        boxes = "" if task in ("regress", "multi-label") else ", and any boxes xmin, ymin, xmax and ymax"
        raise VGGError(
            f"{table.file}: it is not clear which column has the labels{among}; "
            f"name it with --label-column, or give it the heading 'label'{boxes}"
        )
    return choice


def _is_bookkeeping(table: Table, column: int) -> bool:
    """Return whether a column holds splits or row numbers."""
    if column not in table.headings:
        return bool(table.headings) and column < table.name_column  # pandas leaves its index without a heading
    heading = table.headings[column]
    is_split = is_split_column(heading, table.cells(column)) and not _marks_trains(table, column)
    return is_split or bool(BOOKKEEPING_HEADING.fullmatch(plain_heading(heading)))


def _marks_trains(table: Table, column: int) -> bool:
    """Return whether this is a flag headed `train` that is seldom set. Among labels' flags it means the vehicle."""
    if table.headings[column].lower() != "train" or not cells.are_flags(values := table.cells(column)):
        return False
    return 2 * sum(cells.flags({"train": values}, table.file)["train"].values()) < len(table.found)


def _are_flag_columns(table: Table, columns: Sequence[int], task: str | None) -> bool:
    """Return whether each column stands for one label. A lone column of 0 and 1 is two classes, or two tags."""
    if not all(column in table.headings for column in columns):
        return False
    if len(columns) == 1 and (task != "multi-label" or plain_heading(table.headings[columns[0]]) in LABEL_HEADINGS):
        return False
    return any(cells.are_flags(table.cells(column)) for column in columns)


def _overflow(table: Table, columns: Collection[int]) -> list[int]:
    """Return the columns past the last heading, into which an unquoted list or decimal comma has run on."""
    last = max(*table.headings, *columns, table.name_column)
    return sorted({column for row in table.found for column in row.cells if column > last})


def _overflow_error(table: Table, column: int) -> VGGError:
    line = next(row.line for row in table.found if column in row.cells)
    return VGGError(
        f"{table.file}, line {line}: there are more cells than headings; "
        f"put quotation marks around a cell that has {table.separator!r} in it, or add a heading"
    )


# Several labels, and numbers


def _rows_as_records(table: Table, targets: Targets) -> list[LabelRecord]:
    """Return a record for each row that has targets, and for each that names a missing image."""
    found = {row.line for row in table.found}
    missing = {line for line, row in table.rows if len(row) > 1 or is_image_name(row[table.name_column])} - found
    return [
        LabelRecord(table.file, [row[table.name_column]], line=line, targets=targets.get(line, {}))
        for line, row in table.rows
        if line in targets or line in missing
    ]


def _numbers(table: Table, columns: Sequence[int]) -> FileLabels:
    """Read a number from each of these columns."""
    if extra := _overflow(table, columns):
        raise _overflow_error(table, extra[0])
    values = {
        table.headings.get(column, "value"): cells.numbers(table.cells(column), table.file, table.separator)
        for column in columns
    }
    complete = [row.line for row in table.found if all(row.line in column for column in values.values())]
    targets: Targets = {line: {name: column[line] for name, column in values.items()} for line in complete}
    return FileLabels(_rows_as_records(table, targets), list(values))


def _flags(table: Table, columns: Sequence[int], task: str | None) -> FileLabels:
    """Read a column of 0 and 1 for each label. For classes, each row has one that is set."""
    if extra := _overflow(table, columns):
        raise _overflow_error(table, extra[0])
    unlabelled = [column for column, heading in table.headings.items() if heading.lower() in UNLABELLED]  # Roboflow's
    headed = {table.headings[column]: table.headed(table.headings[column]) for column in (*columns, *unlabelled)}
    flags = cells.flags({heading: table.cells(column) for heading, column in headed.items()}, table.file)
    blank_is_no = all(all(column.values()) for column in flags.values())
    names = [heading for heading in headed if heading.lower() not in UNLABELLED]

    targets: Targets = {}
    for line, row in table.found:
        present = [heading for heading, column in flags.items() if column.get(line)]
        is_complete = all(line in flags[name] or (blank_is_no and headed[name] not in row) for name in names)
        if is_complete and set(present) <= set(names):
            targets[line] = dict.fromkeys(present, 1.0)
    records = _rows_as_records(table, targets)
    if task == "multi-label":
        return FileLabels(records, names)
    for record in records:
        if len(present := list(record.targets or ())) > 1:
            raise VGGError(f"{record.location}: the image is both {present[0]!r} and {present[1]!r}; {ONE_OR_SEVERAL}")
    return FileLabels(
        [record._replace(label=name, targets=None) for record in records for name in record.targets or ()]
    )


def _tags(table: Table, columns: Sequence[int]) -> FileLabels:
    """Read lists of tags. An empty cell says that there are none, and `NA` that they are not known."""
    if (extra := _overflow(table, columns)) and max(columns) < max((*table.headings, table.name_column)):
        raise _overflow_error(table, extra[0])
    texts = {line: [row[column] for column in (*columns, *extra) if column in row] for line, row in table.found}
    distinct = {cell for row in texts.values() for cell in row if not is_missing(cell)}
    has_one_cell_each = len({row[table.name_column] for _, row in table.found}) == len(texts)
    has_one_cell_each &= all(len(row) < 2 for row in texts.values())
    lists = cells.tag_lists(distinct, table.file, may_use_spaces=has_one_cell_each)

    presence = {
        heading: table.cells(column)
        for column, heading in table.headings.items()
        if column not in columns and plain_heading(heading) in PRESENCE_HEADINGS
    }
    presence = {heading: column for heading, column in presence.items() if cells.are_flags(column)}
    denied = {line for column in cells.flags(presence, table.file).values() for line in column if not column[line]}
    targets: Targets = {
        line: {} if line in denied else {tag: 1.0 for cell in row for tag in lists.get(cell, ())}
        for line, row in texts.items()
        if not row or distinct.intersection(row)
    }
    return FileLabels(_rows_as_records(table, targets))


# One class, and boxes


def _has_boxes(table: Table) -> bool:
    plain = set(map(plain_heading, table.headings.values()))
    return "predictionstring" in plain or any(plain >= set(edges) for edges in BOX_HEADINGS)


def _classes_and_boxes(table: Table, label_column: int, task: str | None) -> Iterator[LabelRecord]:
    """Yield a record for each label in a column, with the box that its row or its cell gives."""
    file = table.file
    if task is None:
        _check_single_tags(table, label_column)
    found = {row.line for row in table.found}
    rows = [row for row in table.rows if label_column in row.cells or row.line in found]  # not totals
    columns = {plain_heading(heading): column for column, heading in table.headings.items()}
    groups_thousands = _has_boxes(table) and _may_group_thousands(rows, columns)
    for line, row in rows:
        try:
            if groups_thousands and (dotted := _dotted_pixels(row, columns)):
                raise VGGError(f"{dotted[0]} may be a fraction or over a thousand: write thousands without a separator")
            box, size = _box_and_size({heading: row.get(column) for heading, column in columns.items()})
            fault = ""
        except VGGError as error:
            box = size = None
            fault = f"on line {line}, {error}"
        names = [row[table.name_column]]
        if label_column in row:
            for label, cell_box in _labels_in(row[label_column]):
                yield LabelRecord(file, names, label, cell_box or box, size, line, fault=fault)
        elif box:
            raise VGGError(f"{file}, line {line}: the box has no label")
        elif not fault:
            yield LabelRecord(file, names, line=line, targets={})


def _check_single_tags(table: Table, label_column: int) -> None:
    """Refuse lists under the heading `tags`, where a space or a comma separates tags."""
    if table.headings.get(label_column, "").lower() == "tags":
        for line, cell in table.cells(label_column).items():
            if re.search(r"[\s,;|]", cell):
                raise VGGError(f"{table.file}, line {line}: {cell!r} is a list of tags; {TAGS_ADVICE}")


def _dotted_pixels(row: Mapping[int, str], columns: Mapping[str, int]) -> list[str]:
    """Return a row's box coordinates that have a point in them."""
    return [row[i] for heading, i in columns.items() if heading in PIXEL_HEADINGS and "." in row.get(i, "")]


def _may_group_thousands(rows: list[Row], columns: Mapping[str, int]) -> bool:
    """Return whether the only points among the boxes' numbers are those of 1.200 and its like."""
    dotted = (cell for row in rows for cell in _dotted_pixels(row.cells, columns))
    return all(re.fullmatch(r"[1-9]\.\d{3}(,\d+)?", cell) for cell in dotted)


def _box_and_size(row: Mapping[str, str | None]) -> tuple[Box | None, Size | None]:
    """Return a row's box and its image's size, from its cells by their plain headings."""
    columns = next((columns for columns in BOX_HEADINGS if row.keys() >= set(columns)), ())
    # Three edges are a box with a column lost, which must not pass for no box.
    columns = columns or next((edges for edges in EDGE_HEADINGS if len(row.keys() & edges) == 3), ())
    if all(is_missing(row.get(heading) or "NA") for heading in columns):
        return None, None
    left, top, third, fourth = (parse_pixels(row.get(heading), heading) for heading in columns)
    box = Box(left, top, third, fourth) if columns in EDGE_HEADINGS else Box(left, top, left + third, top + fourth)
    size = next((pair for pair in SIZE_HEADINGS if row.keys() - set(columns) >= set(pair)), None)
    return box, size and parse_size(*map(row.get, size))


def _labels_in(cell: str) -> list[tuple[str, Box | None]]:
    """Return a cell's labels. Kaggle's have several, each followed by its box's four edges."""
    if re.fullmatch(f"(?:{BOXED_LABEL})*", cell):
        return [(label, Box(*map(float, edges.split()))) for label, edges in re.findall(BOXED_LABEL, cell)]
    return [(cell, None)]
