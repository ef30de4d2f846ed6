"""Turns the paths that a user names into a list of image files."""

import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from vggnet.utils.text import count_and_examples

EXTENSIONS = frozenset(
    {
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2", ".j2k"),
        *(".png", ".apng", ".gif", ".webp", ".avif", ".heic", ".heif", ".hif"),
        *(".tif", ".tiff", ".bmp", ".pbm", ".pgm", ".ppm", ".pnm"),
    }
)
UNSUPPORTED_EXTENSIONS = frozenset(
    {
        *(".dng", ".cr2", ".cr3", ".nef", ".nrw", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw"),
        *(".dcm", ".dicom", ".nii", ".fits", ".svs", ".ndpi", ".exr", ".hdr", ".jxl", ".psd", ".tga", ".pcx"),
    }
)
"""Images that cannot be read. Many raw files begin like a TIFF, of which only a thumbnail would be decoded."""
SIGNATURES = re.compile(
    rb"""\xff\xd8\xff | \0\0\0\x0cjP | \xff\x4f\xff\x51      # JPEG and JPEG 2000
    | \x89PNG\r\n | GIF8[79]a | RIFF....WEBP
    | II[*+]\0 | MM\0[*+]                                  # TIFF
    | BM.{12}[\x0c-\x7c]\0\0\0                             # BMP
    | P[1-6]\s+(\#|\d+\s+\d+\s)                            # Netpbm
    | ....ftyp(hei[cxms]|hev[cx]|mif1|msf1|avi[fs])        # HEIF and AVIF
    """,
    re.VERBOSE | re.DOTALL,
)


def find(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> list[Path]:
    """Return the paths, with each folder replaced by the images below it in order of name.

    A folder that cannot be listed stays in the result, so that `read` reports it like any other bad input. Images in
    unsupported formats are skipped with a warning.

    >>> Path("examples/cat.jpg") in find("examples") == find(["examples"])
    True
    """
    result: list[Path] = []
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        result += select_images(walk(path)) if _is_folder(path) else [path]
    return result


def expand_folders[T](pictures: Iterable[T]) -> Iterator[T | Path]:
    """Do as `find` for the paths among images of any kind."""
    for picture in pictures:
        yield from find(picture) if isinstance(picture, str | os.PathLike) else [picture]


def select_images(files: Iterable[Path]) -> list[Path]:
    """Return the files that are images, and warn of those in unsupported formats."""
    files = list(files)
    if unsupported := [file for file in files if file.suffix.lower() in UNSUPPORTED_EXTENSIONS]:
        message = f"images skipped for their format, which cannot be read: {count_and_examples(unsupported)}"
        warnings.warn(message, stacklevel=1)
    return list(filter(is_image, files))


def is_image_name(name: str | os.PathLike[str]) -> bool:
    """Return whether this is the name of a visible image file. The file is not touched."""
    path = Path(name)
    return path.suffix.lower() in EXTENSIONS and not is_hidden(path.name)


def is_image(path: Path) -> bool:
    """Return whether a path from `walk` is an image, by its extension or else by its first bytes."""
    suffix = path.suffix.lower()
    if suffix in EXTENSIONS or _is_folder(path):
        return True
    if suffix in UNSUPPORTED_EXTENSIONS:
        return False
    try:
        with path.open("rb") as file:
            return bool(SIGNATURES.match(file.read(32)))
    except OSError:
        return not suffix  # it may be an image, and `read` will say what is wrong


def walk(folder: Path, skip: Collection[Path] = (), ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield the visible files below a folder in order of name, and any folder that cannot be listed.

    The folders in `skip` are left out. Links are followed, except back into their `ancestors`.
    """
    try:
        target = folder.resolve()
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError:
        yield folder
        return
    if target in ancestors or folder in skip:
        return
    for entry in entries:
        if is_hidden(entry.name):
            continue
        if _is_folder(entry):
            yield from walk(folder / entry.name, skip, ancestors | {target})
        elif not _is_special(entry):
            yield folder / entry.name


def _is_folder(path: Path | os.DirEntry[str]) -> bool:
    try:
        return path.is_dir()
    except OSError:
        return False


def _is_special(entry: os.DirEntry[str]) -> bool:
    """Return whether this is a pipe or a device, which could block. A broken link is left for `read` to report."""
    try:
        return not entry.is_file() and Path(entry).exists()
    except OSError:
        return False


def is_hidden(name: str) -> bool:
    """Return whether a name is hidden, or is that of the folder that macOS adds to archives."""
    return name.startswith(".") or name == "__MACOSX"
