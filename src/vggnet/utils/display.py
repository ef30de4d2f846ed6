"""How results show themselves in a notebook: as HTML in which a name stays text, and never at a length of pages."""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import islice

from vggnet.utils.text import printable

MAX_ROWS = 60
NO_MATHS = "tex2jax_ignore mathjax_ignore"
"""Without these classes, a notebook sets whatever lies between two dollar signs as a formula."""


def html_text(*lines: object) -> str:
    """Return a paragraph with these lines."""
    text = "<br>".join(map(_escaped, lines))
    return f'<p class="{NO_MATHS}" style="white-space: pre-wrap">{text}</p>'


def html_table(
    header: Sequence[object], rows: Iterable[Sequence[object]], *, text_columns: int = 1, total: int | None = None
) -> str:
    """Return a table whose first `text_columns` are aligned left, and the numbers after them right.

    Given the `total` number of rows, it shows the first `MAX_ROWS` and counts the rest.

    >>> "&lt;b&gt;cat" in html_table(["class", "probability"], [["<b>cat", "60%"]])
    True
    """

    def html_row(tag: str, cells: Sequence[object]) -> str:
        starts = (f'<{tag} style="text-align: {"left" if i < text_columns else "right"}">' for i in range(len(cells)))
        return (
            f"<tr>{''.join(f'{start}{_escaped(cell)}</{tag}>' for start, cell in zip(starts, cells, strict=True))}</tr>"
        )

    body = "".join(html_row("td", row) for row in (rows if total is None else islice(rows, MAX_ROWS)))
    rest = html_text(f"and {total - MAX_ROWS:,} more") if total and total > MAX_ROWS else ""
    return f'<table class="{NO_MATHS}"><thead>{html_row("th", header)}</thead><tbody>{body}</tbody></table>{rest}'


def _escaped(value: object) -> str:
    return escape(printable(value))
