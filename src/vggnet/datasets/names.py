"""Finds pictures by the names that a table gives them."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path


class PictureNames:
    """A name may be in any letter case, with or without its extension, and after any number of its folders.

    Folders above the data set's are ignored, since the table may come from another machine.
    """

    def __init__(self, folder: Path, paths: Iterable[Path]) -> None:
        self._whole: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        self._endings: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for path in paths:
            relative = path.relative_to(folder)
            for parts in {_parts(str(relative)), _parts(str(relative.with_suffix("")))}:
                self._whole[parts].append(path)
                for start in range(1, len(parts)):
                    self._endings[parts[start:]].append(path)

    def find(self, name: str) -> list[Path]:
        parts = _parts(name)
        below_any_folder = (self._whole.get(parts[start:]) for start in range(1, len(parts)))
        return self._whole.get(parts) or self._endings.get(parts) or next(filter(None, below_any_folder), [])


def _parts(name: str) -> tuple[str, ...]:
    plain = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    return tuple(part for part in plain.split("/") if part not in ("", "."))
