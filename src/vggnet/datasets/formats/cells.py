"""Reads a column's cells as lists of tags, as flags or as numbers. The whole column decides how each is read."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import lru_cache
from math import isfinite
from pathlib import Path

from vggnet.datasets.labels import class_key
from vggnet.datasets.split_rules import FLAGS, Column
from vggnet.errors import VGGError

NO_TAGS = frozenset({"none", "set()"})
BRACKETED = re.compile(r"[\[({](.*)[\])}]", re.DOTALL)
QUOTED = re.compile(r"""'([^']*)'|"([^"]*)\"""")
MARKS = {**FLAGS, "✓": True, "✔": True, "-1": False}
QUANTITY = re.compile(
    r"(?P<sign>[-+]?)(?P<currency>[$€£¥]?)\s?(?P<digits>[.,]?\d(?:[\d.,]|[\s'’](?=\d{3}(?!\d)))*)"  # noqa: RUF001
    r"(?P<exponent>[eE][-+]?\d+)?\s?(?P<unit>[^\d\s.,+-][^\d\s]{0,7})?"
)


def tag_lists(cells: Collection[str], file: Path, *, may_use_spaces: bool) -> dict[str, list[str]]:
    """Return the tags in each distinct cell.

    Spaces separate tags only where nothing else does, and `may_use_spaces`.

    >>> tag_lists(["sea lion|gull", "['gull', 'crab']", "[]"], Path(), may_use_spaces=True)
    {'sea lion|gull': ['sea lion', 'gull'], "['gull', 'crab']": ['gull', 'crab'], '[]': []}
    """
    lists = {cell: _listed(cell) for cell in cells}
    if not any(len(tags) > 1 for tags in lists.values()) and may_use_spaces:
        unquoted = {cell: tags[0] for cell, tags in lists.items() if tags and not _quoted(cell)}
        pattern = _loose_separator(set(unquoted.values()), file)
        lists |= {cell: re.split(pattern, text) for cell, text in unquoted.items() if pattern}
    for cell, tags in lists.items():
        if len(tags) > 2 and {_mark(tag.rstrip(".")) for tag in tags} <= {"0", "1"}:
            raise VGGError(f"{file}: {cell!r} does not say which labels it means; give each its own column of 0 and 1")
    return lists


def _quoted(cell: str) -> list[str]:
    """Return the items of a list of strings, as Python, NumPy and JSON write it."""
    inner = BRACKETED.fullmatch(cell)
    if not inner or QUOTED.sub("", inner[1]).strip(", \n"):
        return []
    return [(single or double).strip() for single, double in QUOTED.findall(inner[1])]


def _listed(cell: str) -> list[str]:
    """Return the tags between a cell's quotation marks or separators. `Pepper,_bell` is one name."""
    inner = BRACKETED.fullmatch(cell)
    tags = _quoted(cell) or re.split(r"[|;\n\t]|,(?!_)", inner[1] if inner else cell)
    return [] if cell.lower() in NO_TAGS else [tag.strip() for tag in tags if tag.strip()]


def _loose_separator(texts: Collection[str], file: Path) -> str | None:
    """Return the pattern that divides these texts into tags, among those that may as well be part of a name.

    Tags recur in other lists: alone, or in as many combinations as there are tags.
    """
    for pattern in r"\s*\+\s*", r"\s*/\s*", r"\s*&\s*", r"\s+":
        lists = {text: re.split(pattern, text.casefold()) for text in texts}
        uses = Counter(tag for tags in lists.values() for tag in set(tags))
        phrases = sorted(text for text, tags in lists.items() if len(tags) > 1)
        alone = {tags[0] for tags in lists.values() if len(tags) == 1}
        if phrases and (any(uses[tag] > 1 for tag in alone) or len(uses) <= len(lists) or "".join(uses).isdigit()):
            return pattern
    if doubtful := [text for text in phrases if any(uses[tag] > 1 for tag in lists[text])]:
        raise VGGError(
            f"{file}: {doubtful[0]!r} may be one tag or several; put | between tags, or _ between the words of one"
        )
    return None


def are_flags(cells: Column) -> bool:
    """Return whether a column mostly says yes or no, so that any other value in it is a mistake."""
    return 2 * sum(_mark(cell) in MARKS for cell in cells.values()) > len(cells)


def flags(columns: Mapping[str, Column], file: Path) -> dict[str, dict[int, bool]]:
    """Return whether each column says yes or no, by line. -1 is no, unless 0 is, where it often means uncertain."""
    has_zeros = any(_mark(cell) == "0" for column in columns.values() for cell in column.values())
    for heading, column in columns.items():
        for line, cell in column.items():
            if _mark(cell) not in MARKS or (has_zeros and _mark(cell) == "-1"):
                raise VGGError(
                    f"{file}, line {line}: {cell!r} in the column {heading!r} is neither 0 nor 1; "
                    "correct it, or name the columns of labels with --label-column"
                )
    return {name: {line: MARKS[_mark(cell)] for line, cell in column.items()} for name, column in columns.items()}


@lru_cache(maxsize=256)
def _mark(cell: str) -> str:
    """Return a flag's plain form, which is `1` for `1.00e+00`."""
    return class_key(cell).lower()


def are_numbers(cells: Column) -> bool:
    """Return whether a column mostly holds numbers, perhaps with a unit."""
    return 2 * sum(bool(_quantity(cell)) for cell in cells.values()) > len(cells)


def numbers(cells: Column, file: Path, separator: str) -> dict[int, float]:
    """Return a column's numbers by line. They may have a decimal comma, separators of thousands and a common unit.

    >>> numbers({2: "1.024,5 g", 3: "-7,25 g", 4: "2.000 g"}, Path(), ";")
    {2: 1024.5, 3: -7.25, 4: 2000.0}
    """
    matches = {}
    units: dict[str, str] = {}
    for line, cell in cells.items():
        if not (match := _quantity(cell)):
            raise VGGError(f"{file}, line {line}: {cell!r} is not a number; correct it, or empty the cell")
        matches[line] = match
        units.setdefault((match["currency"] + (match["unit"] or "")).lower(), cell)
        if len(units) > 1:
            first = next(iter(units.values()))
            raise VGGError(f"{file}, line {line}: {cell!r} is not in the unit of {first!r}; write them all alike")

    digits = {line: re.sub(r"[^\d.,]", "", match["digits"]) for line, match in matches.items()}
    marks = _decimal_marks(digits, file, usual="," if separator == ";" else ".")
    values = {}
    for line, match in matches.items():
        text = digits[line]
        is_grouped = _is_grouped(text) and not marks.intersection(text)
        parts = re.fullmatch(r"(\d*|\d{1,3}(?:[.,]\d{2,3})*[.,]\d{3})(?:[.,](\d*))?", text)
        if not parts or (not is_grouped and any(text.count(mark) > 1 for mark in marks)):
            raise VGGError(f"{file}, line {line}: {cells[line]!r} is not a number; correct it, or empty the cell")
        whole, fraction = (text, "") if is_grouped else parts.groups("")
        values[line] = float(f"{match['sign']}{re.sub('[.,]', '', whole)}.{fraction}{match['exponent'] or ''}")
        if not isfinite(values[line]):
            raise VGGError(f"{file}, line {line}: {cells[line]!r} is too large a number; correct it")
    return values


def _quantity(cell: str) -> re.Match[str] | None:
    return QUANTITY.fullmatch(cell.replace("\N{MINUS SIGN}", "-"))


def _is_grouped(digits: str) -> bool:
    """Return whether this can be a whole number with its thousands marked."""
    return bool(re.fullmatch(r"[1-9]\d{0,2}([.,])(\d{2,3}\1)*\d{3}", digits))


def _decimal_marks(digits: Mapping[int, str], file: Path, usual: str) -> set[str]:
    """Return the decimal marks in a column. One whose numbers are all like 1,024 is refused, unless it is `usual`."""
    marks = {
        found[0] for text in digits.values() if not _is_grouped(text) and (found := re.search(r"[.,](?=\d*$)", text))
    }
    doubtful = {line: text for line, text in digits.items() if _is_grouped(text)}
    grouping = {text[-4] for text in doubtful.values() if text.count(text[-4]) > 1}
    if not doubtful or len(marks) == 1 or (grouping and not marks):
        return marks or {".", ","} - grouping
    has_hundreds = any(re.fullmatch(r"\d{3}", text) for text in digits.values())
    if not marks and not has_hundreds and {text[-4] for text in doubtful.values()} == {usual}:
        return {usual}
    line, text = next(iter(doubtful.items()))
    raise VGGError(
        f"{file}, line {line}: {text} may be a fraction or over a thousand; "
        f"write thousands without a separator, or a fraction as {text}0"
    )
