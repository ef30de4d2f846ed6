"""Saves an evaluation's progress in the user's cache, so that an interrupted run can resume.

A journal takes about 5 kB an image for 1000 classes. Thresholds are not part of its identity, since it holds
probabilities. A damaged record is ignored, and several runs may go at once.
"""

import hashlib
import json
import os
import time
import warnings
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from platformdirs import user_cache_path

from vggnet.images.boxes import Box, Size
from vggnet.tasks.members import Member
from vggnet.weights import Model
from vggnet.weights.snapshot import Snapshot
from vggnet.weights.task import Outputs

MAX_AGE_SECONDS = 30 * 24 * 3600
"""An abandoned run's journal is deleted once it is this old."""
FORMAT = 2
"""Part of a journal's name, so that one with other records is never opened."""


class ImageRecord(NamedTuple):
    """What the models predicted for one image."""

    outputs: Outputs
    """Every probability or number, so that a report needs nothing else, and thresholds may change."""
    size: Size
    boxes: Mapping[int, Box]
    """By class index. Without annotated boxes this is empty, and `size` is (0, 0)."""

    def to_data(self) -> list[Any]:
        """Return the record for JSON. Decimal numbers would take thrice the room, and far longer to read."""
        return [self.outputs.dtype.str, b64encode(self.outputs.tobytes()).decode(), self.size, self.boxes]

    @classmethod
    def from_data(cls, dtype: str, outputs: str, size: list[int], boxes: dict[str, list[float]]) -> Self:
        """Rebuild a record from its JSON."""
        by_class = {int(index): Box(*box) for index, box in boxes.items()}
        return cls(np.frombuffer(b64decode(outputs), dtype), (size[0], size[1]), by_class)


class Journal:
    """A log with a line for each evaluated image, which is deleted when its `with` block ends without an error.

    It is reused only for the same folder, weights, protocols and precision, and only for files that have not changed.
    """

    def __init__(self, folder: Path, members: Sequence[Member], with_boxes: bool) -> None:
        models = [(fingerprint(m.model), m.model.task.name, m.protocol, m.precision) for m in members]
        key = repr((FORMAT, metadata.version("vggnet"), folder.resolve(), models, with_boxes)).encode()
        self._path = user_cache_path("vggnet") / "evaluations" / f"{hashlib.sha256(key).hexdigest()[:32]}.log"
        self._unclaimed: dict[str, tuple[str, ImageRecord]] = {}  # by path: the stamp and record of an earlier run
        self._stamps: dict[Path, str] = {}  # each file's size and times
        self._writable = True

    def __enter__(self) -> Self:
        with suppress(OSError), self._path.open("rb") as file:
            for line in map(bytes.rstrip, file):
                content = line.partition(b" ")[2]
                if line == _with_checksum(content):  # others were cut short, or damaged since
                    name, stamp, record = json.loads(content)
                    self._unclaimed[name] = stamp, ImageRecord.from_data(*record)
        return self

    def lookup(self, path: Path) -> ImageRecord | None:
        """Return an earlier run's record of the image. Call this before reading it, so that any change is noticed."""
        with suppress(OSError):
            status = path.stat()
            self._stamps[path] = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        stamp, record = self._unclaimed.pop(str(path.absolute()), ("", None))
        return record if stamp == self._stamps.get(path) else None

    def append(self, path: Path, record: ImageRecord) -> None:
        """Save an image's record. If that fails, warn once and carry on."""
        if not self._writable or path not in self._stamps:
            return
        content = json.dumps([str(path.absolute()), self._stamps[path], record.to_data()]).encode()
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with self._path.open("ab") as file:  # one write, so that two runs can share it
                file.write(b"\n" + _with_checksum(content))
        except OSError as error:
            self._writable = False
            warnings.warn(f"progress cannot be saved, so an interrupted run would start again: {error}", stacklevel=1)

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        # Keep it if a larger run on this folder can still use it, or if the images' drive went away meanwhile.
        if error_type is None and not self._unclaimed and all(map(os.path.exists, self._stamps)):
            with suppress(OSError):
                for journal in self._path.parent.iterdir():
                    if journal == self._path or journal.stat().st_mtime < time.time() - MAX_AGE_SECONDS:
                        journal.unlink()


def fingerprint(model: Model) -> str:
    """Return a hash of everything in a model that decides its scores."""
    digest = hashlib.sha256(repr((model.architecture, model.convention, model.labels)).encode())
    tensors = Snapshot.of(model.tensors)
    for key in sorted(tensors):
        for block in tensors.blocks(key):
            digest.update(np.ascontiguousarray(block).data)
    return digest.hexdigest()


def _with_checksum(content: bytes) -> bytes:
    return b"%08x %b" % (zlib.crc32(content), content)
