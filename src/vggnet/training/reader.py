"""Pictures as pixels. Small ones are decoded once and kept; the others are read whenever they are needed."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from vggnet import images
from vggnet.protocols import Pixels
from vggnet.threads import in_parallel

T = TypeVar("T")
R = TypeVar("R")

LARGEST_KEPT = 96 * 96 * 3
MOST_KEPT_BYTES = 2**30


class Reader:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._kept: dict[Path, Pixels] = {}
        self._kept_bytes = 0
        self._streamed: set[Path] = set()

    def whole(self, path: Path) -> Pixels:
        """At its own size."""
        pixels = np.asarray(images.read(path))
        if pixels.size <= LARGEST_KEPT and self._kept_bytes < MOST_KEPT_BYTES:
            self._kept[path] = pixels
            self._kept_bytes += pixels.size
        else:
            self._streamed.add(path)
        return pixels

    def rescaled(self, path: Path, shorter_side: int) -> Pixels:
        if path not in self._kept and path not in self._streamed:
            self.whole(path)
        pixels = self._kept.get(path)
        if pixels is not None and min(pixels.shape[:2]) == shorter_side:
            return pixels
        return np.asarray(images.read(path if pixels is None else pixels, shorter_side))

    def map(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """In the same order. Only decoding large pictures gains from threads: the rest holds the interpreter's lock."""
        if not self._streamed:
            return list(map(work, items))
        return in_parallel([partial(work, item) for item in items], self._threads)
