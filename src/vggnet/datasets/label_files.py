"""Makes a data set from files of labels or boxes: finds them, and has each read in its format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path

from vggnet.architecture.architecture import TASKS
from vggnet.datasets.annotations import build_dataset
from vggnet.datasets.dataset import Dataset
from vggnet.datasets.folders import data_files, read_bytes
from vggnet.datasets.formats import COCO, FORMATS, TABLE, YOLO, Format, format_of, yolo
from vggnet.datasets.formats.tables import names_images
from vggnet.datasets.image_index import ImageIndex
from vggnet.datasets.records import Reading, read_all
from vggnet.datasets.split_rules import last_split, listed_splits, mentioned_split
from vggnet.errors import VGGError, check_choice
from vggnet.utils.text import count_and_examples

ROBOFLOW_TABLE = "_classes.csv"


def from_labels(
    folder: Path,
    source: Path,
    *,
    task: str | None = None,
    label_column: str | Sequence[str] | None = None,
    group_column: str | None = None,
) -> Dataset:
    """Return the images in `folder` with their labels from `source`, a file of labels or a folder of such files.

    Under the tasks `multi-label` and `regress` the result has `targets`. Under `classify`, even the cells of a column
    headed `tags` are classes. `label_column` has the headings of the labels' columns, in a list or between commas, and
    `group_column` that of the images' `groups`. An image with a 1 under `Unlabeled` is left out, and tags in a row
    whose `Confidence` is 0 do not count.
    """
    index, root = ImageIndex(folder), source if source.is_dir() else source.parent
    reading = Reading(index, source, root, task and check_choice("task", task, TASKS), label_column, group_column)
    if source.is_dir():
        form, files = _search(reading)
    else:
        form = format_of(source)
        if form is not TABLE and not form.serves(reading):
            raise VGGError(f"{source} has no columns of labels, numbers or groups: give a table with --labels")
        if not yolo.is_description(source):
            return _read(form, [source], reading, listed_splits(index))
        read_bytes(source)  # for its error if there is no such file
        files = _files_in(YOLO, reading)
    if not files:
        where = root if folder == root else f"{root} for {folder}"
        if form is TABLE and (reading.needs_table or task == "multi-label"):
            raise VGGError(f"there is no CSV file that names the images in {where}: give a table with --labels")
        names = ", ".join(dict.fromkeys(one.name for one in FORMATS)) if source.is_dir() else form.name
        raise VGGError(
            f"there are no {names} files with boxes in {where}: "
            "give a file with --labels, or export your boxes in such a format"
        )
    listed = listed_splits(index, files, root) or _splits_of_other_formats(form, files, reading)
    return _read(form, files, reading, listed)


def has_boxes(folder: Path) -> bool:
    """Return whether there is a file of boxes anywhere in a folder."""
    return any(any(_sniff(folder, form)) for form in FORMATS)


def _search(reading: Reading) -> tuple[Format, list[Path]]:
    """Return the files of boxes in the first format that there is, or else the tables of labels."""
    for form in FORMATS:
        if form.serves(reading) and (files := _files_in(form, reading)):
            return form, files
    tables = chain(data_files(reading.root, ".csv"), data_files(reading.root, ".tsv"))
    files = _of_wanted_split(TABLE, tables, reading)
    if named := [file for file in files if file.name == ROBOFLOW_TABLE]:
        return TABLE, named
    if not reading.needs_table and reading.task != "multi-label":  # classes may be in folders, beside any table
        return TABLE, []
    files = [file for file in files if names_images(file, reading.index)]
    return TABLE, _one_for_each_split(files, reading.root, "tables")


def _files_in(form: Format, reading: Reading) -> list[Path]:
    """Return the files that have boxes in this format."""
    files = _of_wanted_split(form, _sniff(reading.root, form), reading)
    if form is YOLO:
        return yolo.with_neighbours(files, reading) if files else []
    return files if form.is_per_image else _one_for_each_split(files, reading.root, "files with boxes")


def _sniff(folder: Path, form: Format) -> Iterator[Path]:
    return filter(form.matches, data_files(folder, form.suffix))


def _of_wanted_split(form: Format, files: Iterable[Path], reading: Reading) -> list[Path]:
    """Return the files, less those of other splits if the images are one split of their folder."""
    wanted = reading.index.split if reading.index.folder != reading.root else None
    return [file for file in files if not wanted or _file_split(form, file, reading.root) in (None, wanted)]


def _one_for_each_split(files: list[Path], folder: Path, kind: str) -> list[Path]:
    """Return the files, or raise `VGGError` if two in one place may be versions of each other."""
    if len({(file.parent, _file_split(TABLE, file, folder)) for file in files}) < len(files):
        raise VGGError(f"choose with --labels from the {kind}: {count_and_examples(files)}")
    return files


def _splits_of_other_formats(form: Format, used: list[Path], reading: Reading) -> Mapping[Path, str]:
    """Return the splits that files such as train_labels.csv give, if the files in use and the folders give none."""
    index, root = reading.index, reading.root
    is_one_split = index.split and index.folder != root
    if is_one_split or any(_file_split(form, file, root) for file in used) or any(map(index.split_of, index.paths)):
        return {}
    for other in COCO, TABLE:
        files = [file for file in _sniff(root, other) if _file_split(other, file, root)]
        if any(_file_split(other, file, root) != "train" for file in files):
            return _read(other, files, Reading(index, root, root), {}).splits
    return {}


def _file_split(form: Format, file: Path, root: Path) -> str | None:
    """Return the split in a file's folders, or in a name such as instances_val2017.json that is not an image's."""
    in_name = None if form.is_per_image else mentioned_split(file.stem)
    return in_name or last_split(file.parent.relative_to(root).parts)


def _read(form: Format, files: list[Path], reading: Reading, listed: Mapping[Path, str]) -> Dataset:
    """Read files of one format. `listed` has the splits from lists."""
    if form is YOLO:
        labels = yolo.read_data_set(files, reading)
    else:
        labels = read_all(form.read, files, reading, per_image=form.is_per_image)
    splits = {file: _file_split(form, file, reading.root) for file in files}
    return build_dataset(labels, reading.index, splits, listed, reading.task)
