"""Looks up images by the names that tables, lists and annotation files give them."""

import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from vggnet.datasets.folders import images_below, list_images
from vggnet.datasets.split_rules import last_split, mentioned_split, most_held_out, sibling_splits

PathsByName = dict[tuple[str, ...], list[Path]]
VOC_PHOTOS = "JPEGImages"
VOC_RENDERINGS = re.compile(r"(Annotations)?Visualization|Segmentation(Class|Object)\w*")
"""The folders beside it in which VOC's layout, as LabelMe and CVAT export it, has drawings and masks of its photos."""


class ImageIndex:
    """The images of a folder, by name.

    A name may be in any letter case, with or without its extension, and after any number of its folders. Folders above
    the data set's are ignored, since a table may come from another machine, unless they show that the row is about
    other images: those of a folder beside this one, or of another split.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.paths = _without_renderings(list_images(folder))
        parts = _name_parts(str(folder.absolute()))
        self.split = last_split(parts)
        """The split that the folder's own path names."""
        self._siblings = {_name_parts(path.name) for path in folder.absolute().parent.glob("*/")} - {parts[-1:]}
        self._matches_by_ancestor: dict[str, dict[Path, list[Path]]] = {}
        self._home_split, self._neighbours = _split_and_neighbours(folder.absolute())
        self._neighbour_indices: dict[str, list[ImageIndex]] = {}

    @cached_property
    def _by_name(self) -> tuple[PathsByName, PathsByName]:
        """The images by their whole relative paths, and by the endings of those."""
        whole: PathsByName = defaultdict(list)
        endings: PathsByName = defaultdict(list)
        for path in self.paths:
            relative = path.relative_to(self.folder)
            for parts in {_name_parts(str(relative)), _name_parts(str(relative.with_suffix("")))}:
                whole[parts].append(path)
                for start in range(1, len(parts)):
                    endings[parts[start:]].append(path)
        return whole, endings

    @cached_property
    def _folder_splits(self) -> dict[Path, list[str | None]]:
        """For each folder with images, the split that each part of its relative path stands for."""
        paths = {folder: folder.relative_to(self.folder).parts for folder in {path.parent for path in self.paths}}
        children = defaultdict(set)
        for parts in paths.values():
            for depth, name in enumerate(parts):
                children[parts[:depth]].add(name)
        splits = {parent: sibling_splits(names) for parent, names in children.items()}
        return {path: [splits[parts[:i]].get(name) for i, name in enumerate(parts)] for path, parts in paths.items()}

    def find(self, name: str) -> list[Path]:
        """Return every image that a name may mean."""
        parts = _name_parts(name)
        whole, endings = self._by_name
        if matches := whole.get(parts) or endings.get(parts):
            return matches
        for start in range(1, len(parts)):
            if matches := whole.get(parts[start:]):
                return [] if self._is_elsewhere(parts[:start]) else matches
        return []

    def nearest(self, name: str, file: Path, split: str | None) -> list[Path]:
        """Return what `find` does, narrowed to the images nearest to `file` and then to those of `split`."""
        if len(matches := self.find(name)) < 2:
            return matches
        if name not in self._matches_by_ancestor:
            self._matches_by_ancestor[name] = defaultdict(list)
            for path in matches:
                for folder in path.absolute().parents:
                    self._matches_by_ancestor[name][folder].append(path)
        by_ancestor = self._matches_by_ancestor[name]
        ancestor = next((folder for folder in file.absolute().parents if folder in by_ancestor), None)
        near = by_ancestor[ancestor] if ancestor else matches
        if len(near) == 1 and ancestor:  # unless their folders are laid out alike, the nearer one may be a mask
            tail = near[0].absolute().relative_to(ancestor).parent.parts
            rival = next(path for path in matches if path != near[0])
            return near if rival.parent.parts[len(rival.parent.parts) - len(tail) :] == tail else [near[0], rival]
        return [path for path in near if split and self.split_of(path) == split] or near

    def split_of(self, path: Path, depth: int = 0) -> str | None:
        """Return the split that an image's folders stand for, apart from the first `depth` of them."""
        return most_held_out(self._folder_splits[path.parent][depth:])

    def folder_split_of(self, path: Path) -> str | None:
        """Return what `split_of` does, or else the split that the whole folder is, among others beside it."""
        return self.split_of(path) or self._home_split

    def splits_with(self, name: str, split: str) -> set[str | None]:
        """Return the splits whose folders have an image of this name. That of `split` may lie beside this folder."""
        if split not in self._neighbour_indices:
            folders = (folder for folder, other in self._neighbours.items() if other == split)
            self._neighbour_indices[split] = [ImageIndex(folder) for folder in folders if any(images_below(folder))]
        splits = set(map(self.folder_split_of, self.find(name)))
        return splits | {split} if any(index.find(name) for index in self._neighbour_indices[split]) else splits

    def mentioned_split_of(self, path: Path) -> str | None:
        """Return the split that an image's folders have among their words, whatever lies beside them."""
        return most_held_out(map(mentioned_split, path.parent.parts[len(self.folder.parts) :]))

    def _is_elsewhere(self, folders: tuple[str, ...]) -> bool:
        """Return whether a name's leading folders end in a sibling of this folder, or name another split."""
        return folders[-1:] in self._siblings or len({self.split, last_split(folders)} - {None}) > 1


def _without_renderings(paths: list[Path]) -> list[Path]:
    """Return the images less the drawings and masks in a VOC layout, which have the names of its photos."""
    folders = {path.parent for path in paths}
    renderings = {
        folder
        for folder in folders
        if VOC_RENDERINGS.fullmatch(folder.name) and folder.with_name(VOC_PHOTOS) in folders
    }
    return [path for path in paths if path.parent not in renderings]


def _split_and_neighbours(folder: Path) -> tuple[str | None, dict[Path, str]]:
    """Return the split of a folder such as `test` or `test/images`, and the folders of the other splits beside it."""
    for home in folder, folder.parent:
        splits = sibling_splits(path.name for path in home.parent.glob("*/"))
        if split := splits.get(home.name):
            return split, {home.with_name(name): other for name, other in splits.items() if other != split}
    return None, {}


def _name_parts(name: str) -> tuple[str, ...]:
    plain = unicodedata.normalize("NFC", name).casefold().replace("\\", "/")
    return tuple(part for part in plain.split("/") if part not in ("", "."))
