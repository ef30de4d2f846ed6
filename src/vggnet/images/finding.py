"""Turn the paths that a user names into a list of picture files."""

import os
from collections.abc import Collection, Iterable, Iterator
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
        found += walk(path, EXTENSIONS) if _is_folder(path) else [path]
    return found


def walk(folder: Path, suffixes: Collection[str], ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The visible files with those endings, in any letter case, and the folders that cannot be listed."""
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
            yield from walk(folder / entry.name, suffixes, ancestors | {target})
        elif Path(entry.name).suffix.lower() in suffixes and not _is_special(entry):
            yield folder / entry.name


def _is_folder(path: Path | os.DirEntry[str]) -> bool:
    try:
        return path.is_dir()
    except OSError:
        return False


def _is_special(entry: os.DirEntry[str]) -> bool:
    """A pipe or a device, on which reading could wait for ever. A broken link is left for `read` to report."""
    try:
        return not entry.is_file() and Path(entry).exists()
    except OSError:
        return False


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"
