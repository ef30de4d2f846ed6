"""Class folders, and the train, val and test folders above them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vggnet import images
from vggnet.errors import VGGError

SPLIT_NAMES = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


class Example(NamedTuple):
    path: Path
    label: str


class Dataset(NamedTuple):
    examples: list[Example]
    unlabelled: list[Path]
    """Pictures in no class folder, or in no row of the table."""
    absent: Sequence[str] = ()
    """Names in the table for which there is no picture."""


def splits(folder: Path) -> dict[str, Path]:
    """The folders for `train`, `val` and `test`, those that exist. Without one for `train` there are none.

    A `train` that has neither subfolders nor one of the others beside it is a class, as among vehicles.
    """
    _require_folder(folder)
    inside = {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_dir()}
    found = {split: inside[name] for split, names in SPLIT_NAMES.items() for name in names[::-1] if name in inside}
    return found if "train" in found and (len(found) > 1 or any(found["train"].glob("*/"))) else {}


def from_folders(folder: Path) -> Dataset:
    """Each subfolder is a class, with its pictures at any depth."""
    dataset = Dataset([], [])
    for path in pictures_in(folder):
        label, *below = path.relative_to(folder).parts
        if not below and path.is_dir() and label != "lost+found":
            raise VGGError(f"the class folder {path} cannot be listed: check its permissions")
        if below:
            dataset.examples.append(Example(path, label))
        else:
            dataset.unlabelled.append(path)
    return dataset


def pictures_in(folder: Path) -> list[Path]:
    _require_folder(folder)
    pictures = images.find([folder])
    if pictures in ([], [folder]):
        raise VGGError(f"there are no pictures to be read in {folder}")
    return pictures


def _require_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise VGGError(f"{folder} is not a folder")
