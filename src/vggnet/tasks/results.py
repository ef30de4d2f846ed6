"""Streams of results, one for each image, in which an unreadable image gives an error and stops nothing."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vggnet.errors import PictureError
from vggnet.images import Picture, is_single
from vggnet.utils.display import html_table

type Results[T] = Iterator[tuple[Picture, T | PictureError]]
"""Each image in order, with its result or the reason why it has none."""

MAX_REPR_LENGTH = 1500


class BriefList[T](list[T]):
    """A list whose repr stops after a few lines."""

    def __repr__(self) -> str:
        parts: list[str] = []
        for item in self:
            if sum(map(len, parts)) > MAX_REPR_LENGTH:
                parts.append(f"... and {len(self) - len(parts):,} more")
                break
            parts.append(repr(item))
        return f"[{', '.join(parts)}]"


class Rows[T](BriefList[T]):
    """One image's answers, such as its predictions. They are named tuples, and a notebook shows them as a table."""

    image_name = ""

    def _repr_html_(self) -> str | None:
        return _as_table([_cells(row) for row in self], text_columns=2)


class RowsOfImages[T](BriefList[Rows[T]]):
    """The answers for each of several images, which a notebook shows as one table."""

    def _repr_html_(self) -> str | None:
        names = (getattr(rows, "image_name", "") for rows in self)  # its owner may have added a plain list
        table = [{"image": name, **_cells(row)} for name, rows in zip(names, self, strict=True) for row in rows]
        return _as_table(table, text_columns=3)


def _as_table(rows: list[dict[str, str]], text_columns: int) -> str | None:
    if not rows:
        return None
    return html_table([*rows[0]], ([*row.values()] for row in rows), text_columns=text_columns, total=len(rows))


def _cells(row: Any) -> dict[str, str]:
    return {field: f"{value:.1%}" if field == "probability" else _cell(value) for field, value in row._asdict().items()}


def _cell(value: object) -> str:
    if isinstance(value, tuple):  # a box
        return ", ".join(map(_cell, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def map_results[T, U](function: Callable[[T], U], results: Results[T]) -> Results[U]:
    """Apply a function to each result, and pass errors on."""
    for picture, result in results:
        yield picture, result if isinstance(result, PictureError) else function(result)


def collect(results: Results[Sequence[Any]], pictures: object) -> Rows[Any] | RowsOfImages[Any]:
    """Return each image's answers, or the only one's if `pictures` is a single image. Raise the first error."""
    values: RowsOfImages[Any] = RowsOfImages()
    for index, (picture, result) in enumerate(results):
        if isinstance(result, PictureError):
            raise named_error(result, picture, index)
        values.append(rows := Rows(result))
        rows.image_name = _name(picture, index)
    return values[0] if is_single(pictures) else values


def named_error(error: PictureError, picture: Picture, index: int) -> PictureError:
    """Return the error with the image's path in front, or its index if it has no path."""
    return type(error)(f"{_name(picture, index)}: {error}")


def _name(picture: Picture, index: int) -> str:
    return path_or(picture, f"image {index}")


def path_or(picture: Picture, default: str) -> str:
    """Return the image's path, or `default` for an image in memory."""
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else default
