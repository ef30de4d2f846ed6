"""Which split a name, a table's row or a list of images stands for: `train`, `val` or `test`."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from vggnet.datasets.folders import data_files, read_text
from vggnet.errors import VGGError
from vggnet.utils.text import count_and_examples

if TYPE_CHECKING:
    from vggnet.datasets.image_index import ImageIndex

SPLITS = "train", "val", "test"
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "development", "minival"), "val"),
    **dict.fromkeys(("test", "testing", "tst", "eval", "evaluation", "holdout", "heldout"), "test"),
}
"""The words for each split, in order of preference."""
PLAIN_WORDS = frozenset({"train", "training", "val", "validation", "test", "testing", "holdout"})
"""The words that need no other split beside them. `valid` and `dev` are often something else."""
FILLERS = "set", "sets", "data", "dataset", "split", "list", "image", "images", "img", "imgs", "files", "samples"
_WITH_FILLER = re.compile(rf"^({'|'.join(SPLIT_WORDS)})(?:{'|'.join(FILLERS)})?$")

SPLIT_HEADING = re.compile(r"(data|dataset|image|eval)?(split|set|subset|partition)(name|type)?|traintest(split)?")
FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "x", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0", "0.0"), False),
}
MAX_SPLIT_VALUES = 8
"""A column with more distinct values is free text."""

Column = Mapping[int, str]
"""The cells that have a value, by line."""


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """Return the words of a name in lower case, without numbers and fillers.

    >>> words("TrainSet_2017")
    ('train',)
    """
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    joined = re.sub(r"\b(hold|held) (?=out)|\b(train) (?=val\b)", r"\1\2", re.sub(r"[\W\d_]+", " ", spaced))
    return tuple(_WITH_FILLER.sub(r"\1", word) for word in joined.split() if word not in FILLERS)


def named_split(name: str) -> str | None:
    """Return the split if the name says nothing else: `val2017` and `training_set`, but not `test_tube`."""
    return SPLIT_WORDS.get(" ".join(words(name)))


def mentioned_split(name: str) -> str | None:
    """Return the split that a name has among its words, as `seg_train` has. `train_test_split` has none."""
    splits = {SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS}
    return None if "train" in splits and len(splits) > 1 else most_held_out(splits)


def sibling_splits(names: Iterable[str]) -> dict[str, str]:
    """Return the splits among the folders of one parent, by name.

    Other words must be the same in two of them: `seg_train` and `seg_test` are splits, but `bullet_train` and
    `test_tube` are not.

    >>> sibling_splits(["seg_train", "seg_test", "test_tube"])
    {'seg_train': 'train', 'seg_test': 'test'}
    """
    families: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    splits = {}
    for name in names:
        if split := mentioned_split(name):
            families[tuple(word for word in words(name) if word not in SPLIT_WORDS)][name] = split
            if " ".join(words(name)) in PLAIN_WORDS:
                splits[name] = split
    for family in families.values():
        if len(set(family.values())) > 1:
            splits |= family
    return splits


def last_split(names: Sequence[str]) -> str | None:
    """Return the split of the last name that stands for one."""
    return next(filter(None, map(named_split, reversed(names))), None)


def most_held_out(splits: Iterable[str | None]) -> str | None:
    """Return the split of an image that is said to be in several, so that no test image is trained on."""
    return max(filter(None, splits), key=SPLITS.index, default=None)


def row_splits(table: Path, columns: Mapping[str, Column], lines: Collection[int]) -> dict[int, str]:
    """Return the split of each line that has one, from columns of splits' names or of flags such as `is_valid`."""
    headings = [heading for heading, column in columns.items() if _has_split_heading(heading, column)]
    headings = headings or [heading for heading, column in columns.items() if _has_split_values(heading, column)]
    splits: dict[int, str] = {}
    for heading in headings:
        for line, cell in columns[heading].items():
            if not (split := mentioned_split(cell)):
                raise VGGError(
                    f"{table}, line {line}: {cell!r} in the column {heading!r} is not a known split; "
                    "write train, val or test there, or remove the column if it holds no splits"
                )
            if splits.setdefault(line, split) != split:
                raise VGGError(f"{table}, line {line}: the columns {' and '.join(headings)} give two splits; keep one")
    return splits or _flagged_splits(table, columns, lines) or _marked_splits(columns, lines)


def is_split_column(heading: str, column: Column) -> bool:
    """Return whether a column divides the images, by naming splits or by flagging one."""
    return _has_split_heading(heading, column) or _has_split_values(heading, column) or bool(_flag_for(heading, column))


def plain_heading(heading: str) -> str:
    """Return a column's heading in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", heading.lower())


def _has_split_heading(heading: str, column: Column) -> bool:
    """Return whether the heading announces splits, and the cells differ or name one."""
    values = set(column.values())
    if not SPLIT_HEADING.fullmatch(plain_heading(heading)):
        return False
    are_sources = plain_heading(heading) == "dataset" and len(values) > len(SPLITS)  # such as several hospitals
    return any(map(mentioned_split, values)) or (len(values) > 1 and not are_sources)


def _has_split_values(heading: str, column: Column) -> bool:
    """Return whether the cells name splits, under any other heading."""
    values = set(column.values())
    splits = set(map(named_split, values)) - {None}
    if len(splits) > 1 or (splits and " ".join(words(heading)) in ("fold", "usage", "phase", "stage")):
        return len(values) <= MAX_SPLIT_VALUES
    return splits == {"train"} and len(values) <= 3 and all(map(mentioned_split, values))


def _flag_for(heading: str, column: Column) -> str | None:
    """Return the split that a true-or-false column such as `is_valid` marks."""
    split = named_split(" ".join(word for word in words(heading) if word not in ("is", "in", "for", "use")))
    return split if column and all(cell.lower() in FLAGS for cell in column.values()) else None


def _flagged_splits(table: Path, columns: Mapping[str, Column], lines: Collection[int]) -> dict[int, str]:
    """Return the lines' splits from true-or-false columns. Unflagged lines get the split that has no column."""
    flagged: dict[str, set[int]] = {}
    for heading, column in columns.items():
        if split := _flag_for(heading, column):
            flagged[split] = {line for line, cell in column.items() if FLAGS[cell.lower()]}
            if "valid" in words(heading) and len(lines) / 2 < len(flagged[split]) < len(lines):
                raise VGGError(
                    f"{table}: {heading!r} is true in most rows, so it may mark sound rows and not validation images; "
                    "head it is_val if it is a split, and otherwise remove it"
                )
    splits = {}
    if flagged.keys() == {"train"}:
        splits = dict.fromkeys(lines, "test")
    elif flagged and "train" not in flagged:
        splits = dict.fromkeys(lines, "train")
    for split in SPLITS:
        splits |= dict.fromkeys(flagged.get(split, ()), split)
    return splits


def _marked_splits(columns: Mapping[str, Column], lines: Collection[int]) -> dict[int, str]:
    """Return the lines' splits from any column that has only `test` and blanks, or `seg_train` and `seg_test`."""
    for column in columns.values():
        values = set(column.values())
        divides = 1 < len(values) <= MAX_SPLIT_VALUES or (len(values) == 1 and len(column) < len(lines))
        if divides and (splits := sibling_splits(values)).keys() == values:
            return {line: splits[cell] for line, cell in column.items()}
    return {}


def listed_splits(index: ImageIndex, box_files: Iterable[Path] = (), box_folder: Path | None = None) -> dict[Path, str]:
    """Return the split of each image in a list such as `test.txt`, or in VOC's `ImageSets`.

    Lists are looked for in the images' folder, in `box_folder`, and in an `ImageSets` beside either. A listed name that
    is no image's may be the stem of one of `box_files`, which then gets the split.
    """
    by_stem = defaultdict(list)
    for file in box_files:
        by_stem[file.stem].append(file)
    files = _list_files({index.folder, box_folder or index.folder})
    listed: dict[Path, set[str]] = defaultdict(set)
    for file in files:
        if index.find(file.stem):  # the caption or YOLO boxes of an image called test.jpg
            continue
        lines = [line.strip() for line in read_text(file).splitlines() if line.strip()]
        if split := _split_of_list(file, lines):
            for line in lines:
                for path in images_on_line(line, file, split, index) or by_stem.get(line.split()[0], []):
                    listed[path].add(split)
    splits = {path: split for path, stated in listed.items() if (split := most_held_out(stated))}
    if any("train" in stated for stated in listed.values()) and "train" not in splits.values():
        raise VGGError(f"every training image is also listed as held out; fix the lists: {count_and_examples(files)}")
    return splits


def _list_files(folders: set[Path]) -> list[Path]:
    """Return the lists of images in these folders, and in an `ImageSets` beside any of them."""
    parents = [Path(os.path.normpath(folder.absolute())).parent for folder in folders]
    image_sets = [path for parent in parents for path in parent.glob("imagesets/", case_sensitive=False)]
    files = {file.resolve(): file for folder in (*image_sets, *sorted(folders)) for file in _lists_in(folder)}
    # Where VOC has Main, its other tasks divide the same images in other ways.
    mains = {real.parent for real in files if real.parent.name.lower() == "main"}
    with_main = {main.parent for main in mains}
    return [file for real, file in files.items() if real.parent in mains or real.parent.parent not in with_main]


def _lists_in(folder: Path) -> Iterator[Path]:
    for file in data_files(folder, ".txt"):
        if named_split(file.stem) or "imagesets" in (file.parent.name.lower(), file.parent.parent.name.lower()):
            yield file


def _split_of_list(file: Path, lines: list[str]) -> str | None:
    """Return a list's split. VOC's list for one class flags each image: `train_val.txt` is then about trains."""
    is_per_class = all(re.search(r"\s(-1|0|1)$", line) for line in lines)
    return (is_per_class and named_split(file.stem.rpartition("_")[2])) or mentioned_split(file.stem)


def images_on_line(line: str, file: Path, split: str, index: ImageIndex) -> list[Path]:
    """Return the images that a line names, before any labels or flags. A photo and its mask may share the name."""
    names = line, line.rsplit(maxsplit=1)[0], re.split(r"[\s,;]", line)[0]
    return next(filter(None, (index.nearest(name, file, split) for name in names)), [])
