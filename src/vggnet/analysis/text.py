"""Formats numbers, tables and notes as plain text of at most 80 columns, which a notebook shows as HTML."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from vggnet.utils.display import html_table, html_text

LINE_WIDTH = 80
RULE: Sequence[str] = ()
"""A row that is drawn as a line."""
MAC_NOTE = "A MAC is one multiplication and one addition: 2 FLOPs."


class Text(str):
    """Plain text, with the HTML that a notebook shows in its place."""

    html = ""

    def with_html(self, html: str) -> Self:
        self.html = html
        return self

    def _repr_html_(self) -> str:
        return self.html


class Report(ABC):
    """A result that prints as the command does, also at the Python prompt. A notebook shows its tables."""

    @abstractmethod
    def to_data(self) -> dict[str, Any]:
        """Return what `--json` prints."""

    @abstractmethod
    def __str__(self) -> str: ...

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return _html(self.__str__())


def format_table(*rows: Sequence[str], text_columns: int = 1) -> str:
    """Return aligned columns, with the first row as the header. Text is aligned left, and the numbers after it right.

    >>> print(format_table(["layer", "MACs"], ["fc6", "103 M"]))
    layer   MACs
    ------------
    fc6    103 M
    """
    widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]
    for gap in reversed(range(1, len(widths))):  # a second space between columns, for as many as have room
        if sum(widths) + len(widths) <= LINE_WIDTH:
            widths[gap if gap >= text_columns else gap - 1] += 1
    lines = []
    for row in (rows[0], RULE, *rows[1:]):
        cells = (cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i]) for i, cell in enumerate(row))
        lines.append(" ".join(cells).rstrip() if row else "-" * (sum(widths) + len(widths) - 1))
    body = (row for row in rows[1:] if any(row))
    return Text("\n".join(lines)).with_html(html_table(rows[0], body, text_columns=text_columns))


def wrap(*notes: str) -> str:
    """Return each note that is not empty on its own lines, with a hanging indent."""
    text = "\n".join(textwrap.fill(note, LINE_WIDTH, subsequent_indent="  ") for note in notes if note)
    return Text(text).with_html(html_text(*filter(None, notes)))


def paragraphs(*parts: str) -> str:
    """Join the parts that are not empty with blank lines."""
    return Text("\n\n".join(filter(None, parts))).with_html("".join(map(_html, filter(None, parts))))


def _html(text: str) -> str:
    return text.html if isinstance(text, Text) else html_text(*text.splitlines())


def format_si(number: float, unit: str = "") -> str:
    """Return three significant figures and a decimal prefix.

    >>> format_si(15_470_264_320), format_si(553_430_176, "B")
    ('15.5 G', '553 MB')
    """
    value = float(f"{number:.3g}")
    prefixes = ["", "k", "M", "G", "T", "P", "E"]
    while abs(value) >= 1000 and len(prefixes) > 1:
        value /= 1000
        del prefixes[0]
    digits = f"{value:#.3g}".rstrip(".") if prefixes[0] else f"{value:g}"
    return f"{digits} {prefixes[0]}{unit}".rstrip()


def format_bytes(size: int) -> str:
    return format_si(size, "B")


def share(part: int, whole: int) -> float:
    """Return `part / whole`, or zero if there is no whole."""
    return part / whole if whole else 0.0
