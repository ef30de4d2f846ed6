"""Turn the paths that a user names into a list of picture files."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

EXTENSIONS = frozenset(
    {
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k"),
        *(".png", ".apng", ".gif", ".webp", ".avif", ".heic", ".heif", ".hif"),
        *(".tif", ".tiff", ".bmp", ".pbm", ".pgm", ".ppm", ".pnm"),
    }
)


def is_picture(path: str | os.PathLike[str]) -> bool:
    """Whether the name is that of a visible picture file. The file is not touched."""
    path = Path(path)
    return path.suffix.lower() in EXTENSIONS and not _is_hidden(path.name)


def find(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Replace each folder by the pictures below it, in order of name, and keep every other path as given.

    A folder that cannot be listed stays in the result, so that `read` reports it like any other bad input.
    """
    found: list[Path] = []
    for path in map(Path, paths):
        found += _walk(path, frozenset()) if _is_folder(path) else [path]
    return found


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    try:
        target = folder.resolve()
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError:
        yield folder
        return
    if target in ancestors:
        return
    for entry in entries:
        if _is_hidden(entry.name):
            continue
        if _is_folder(entry):
            yield from _walk(folder / entry.name, ancestors | {target})
        elif is_picture(entry.name):
            yield folder / entry.name


def _is_folder(path: Path | os.DirEntry[str]) -> bool:
    try:
        return path.is_dir()
    except OSError:
        return False


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
