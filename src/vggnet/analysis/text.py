"""Numbers and tables as plain text."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

COLUMNS = 80
RULE: Sequence[str] = ()
"""A row that is drawn as a line."""


class Report(ABC):
    """A result that prints as the command does, also at the Python prompt."""

    @abstractmethod
    def to_data(self) -> dict[str, Any]:
        """What `--json` prints."""

    @abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)


def table(*rows: Sequence[str], left: int = 1) -> str:
    """Aligned columns under the first row. The first `left` are text, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]
    for i in reversed(range(len(widths) - 1)):  # a second space between columns, for as many as have room
        widths[i + (i + 1 >= left)] += sum(widths) + len(widths) <= COLUMNS
    lines = []
    for row in (rows[0], RULE, *rows[1:]):
        cells = (cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        lines.append(" ".join(cells).rstrip() if row else "-" * (sum(widths) + len(widths) - 1))
    return "\n".join(lines)


def notes(*sentences: str) -> str:
    return "\n".join(textwrap.fill(text, COLUMNS, subsequent_indent="  ") for text in sentences if text)


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def brief(number: float, unit: str = "") -> str:
    """Three figures and a decimal prefix, as in `15.5 G` or `553 MB`."""
    value, prefixes = float(f"{number:.3g}"), ["", "k", "M", "G", "T", "P", "E"]
    while abs(value) >= 1000 and len(prefixes) > 1:
        value, prefixes = value / 1000, prefixes[1:]
    digits = f"{value:#.3g}".rstrip(".") if prefixes[0] else f"{value:g}"
    return f"{digits} {prefixes[0]}{unit}".rstrip()


def memory(size: int) -> str:
    return brief(size, "B")


def share(part: int, whole: int) -> float:
    return part / whole if whole else 0.0
