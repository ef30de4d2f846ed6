"""The files of a run."""

import csv
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vggnet import plots
from vggnet.datasets.folders import CURVES, RECIPE
from vggnet.errors import VGGError
from vggnet.files import check_writable, replacing
from vggnet.training import board, curves
from vggnet.training.checkpoint import Checkpoint
from vggnet.training.history import Epoch

DRAFTS = "." + "[0-9a-f]" * 32 + ".*"
"""What `replacing` and `write_tensors` leave if their process is killed."""


class RunFolder:
    """A run is unfinished exactly while it has a checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.checkpoint = path / "model.safetensors", path / "checkpoint.safetensors"
        self.recipe, self.held_out = path / RECIPE, path / "held_out.txt"
        self.history, self.curves = path / "history.csv", path / CURVES
        self._lock = FileLock(path / ".lock", timeout=0)
        self._epochs_written = 0

    def best(self, stage: int) -> Path:
        return self.path / f"stage{stage}.safetensors"

    def open(self, overwrite: bool) -> Checkpoint | None:
        """Claim the folder for this process, and give its checkpoint."""
        if self.path.exists() and not self.path.is_dir():
            raise VGGError(f"{self.path} is a file, and a run needs a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        check_writable(self.model)
        try:
            self._lock.acquire()
        except Timeout:
            raise VGGError(f"another process is training in {self.path}: stop it, or choose another folder") from None
        if self.checkpoint.exists():
            return Checkpoint.read(self.checkpoint)
        if not overwrite and (there := [path for path in (self.model, *self._records()) if path.exists()]):
            raise VGGError(f"{there[0]} exists: choose another folder, or add --overwrite")
        return None

    def close(self) -> None:
        self._lock.release()

    def matching(self, saved: Checkpoint | None, identity: Mapping[str, Any], overwrite: bool) -> Checkpoint | None:
        """The checkpoint, if it is this run's."""
        changed = [key for key, value in identity.items() if saved and saved.identity.get(key) != value]
        if changed and not overwrite:
            raise VGGError(
                f"{self.path} holds an unfinished run that differs in its {changed[0]}: go on with that by "
                f"--recipe {self.recipe} and its pictures, choose another folder, or add --overwrite"
            )
        return None if changed else saved

    def clear_drafts(self) -> None:
        for path in self.path.glob(DRAFTS):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def clear(self, needed: Iterable[str | None]) -> None:
        """Remove an earlier run, but for its model, which stays until the new one is ready."""
        records = self._records()
        if lost := {path.resolve() for path in records} & {Path(path).resolve() for path in needed if path}:
            raise VGGError(f"starting again in {self.path} would remove {min(lost)}: choose another folder")
        for path in (self.checkpoint, *records):
            path.unlink(missing_ok=True)

    def _records(self) -> list[Path]:
        numbered = (path for path in self.path.glob("stage*.safetensors") if path.stem[5:].isdigit())
        return [self.recipe, self.held_out, self.history, self.curves, *numbered, *self.path.glob(f"{board.PREFIX}*")]

    def write_held_out(self, names: Sequence[str]) -> None:
        with replacing(self.held_out) as draft:
            draft.write_text("".join(f"{name}\n" for name in names), "utf-8", "surrogateescape")

    def write_history(self, epochs: Sequence[Epoch], keep: str, title: str) -> None:
        if len(epochs) == self._epochs_written:
            return
        self._epochs_written = len(epochs)
        with replacing(self.history) as draft, draft.open("w", newline="") as file:
            csv.writer(file).writerows([Epoch._fields, *epochs])
        plots.save(curves.draw(epochs, keep, title), self.curves)

    def finish(self, last_stage: int) -> None:
        """In an order that can be cut short anywhere."""
        with replacing(self.model) as draft:
            shutil.copyfile(self.best(last_stage), draft)
        self.checkpoint.unlink()
        self.best(last_stage).unlink()
