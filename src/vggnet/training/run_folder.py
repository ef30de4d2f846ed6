"""The files in a run's folder, and the lock on them. The SVM shares these, so they need no PyTorch."""

import shutil
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from vggnet.datasets.folders import CURVES, HELD_OUT, HISTORY, RECIPE, REPORT_FILES
from vggnet.errors import VGGError
from vggnet.utils.files import DRAFT_PATTERN, check_writable, remove, replacing

EVENTS_PREFIX = "events.out.tfevents."


class RunFolder:
    """The paths of a run's files. The run is unfinished exactly while it has a checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self.recipe = path / RECIPE
        self.held_out = path / HELD_OUT
        self.history = path / HISTORY
        self.curves = path / CURVES
        self.half_models = path / "half1.safetensors", path / "half2.safetensors"
        """The models that the two halves of the validation images choose."""
        self._lock = FileLock(path / ".lock", timeout=0)

    def stage_model(self, stage_number: int) -> Path:
        """Return the path of the model that a stage has kept so far."""
        return self.path / f"stage{stage_number}.safetensors"

    def start_model(self, fingerprint: str) -> Path:
        """Return the path that keeps a network which the run was given. Other weights get another path."""
        return self.path.absolute() / f"start-{fingerprint[:12]}.safetensors"

    def fold(self, number: int) -> RunFolder:
        """Return the folder of a cross-validation fold's run. It is hidden, so that it is never read as data."""
        return RunFolder(self.path / f".fold{number}")

    def side_files(self) -> list[Path]:
        """Return the paths of what a run writes besides its model and its checkpoint."""
        stages = (path for path in self.path.glob("stage*.safetensors") if path.stem.removeprefix("stage").isdigit())
        events = self.path.glob(f"{EVENTS_PREFIX}*")
        report = (self.path / name for name in REPORT_FILES)
        return [self.recipe, self.held_out, self.history, self.curves, *self.half_models, *stages, *events, *report]

    def lock(self) -> None:
        """Make the folder, and lock it until `close`."""
        if self.path.exists() and not self.path.is_dir():
            raise VGGError(f"{self.path} is a file, and a run needs a folder")
        self.path.mkdir(parents=True, exist_ok=True)
        check_writable(self.model)
        try:
            self._lock.acquire()
        except Timeout:
            raise VGGError(f"another process is training in {self.path}: stop it, or choose another folder") from None

    def close(self) -> None:
        """Release the lock, if this process has it."""
        self._lock.release()

    def check_not_unfinished(self) -> None:
        """Refuse a folder whose stopped run would replace the model when it resumes."""
        if self.checkpoint.exists():
            raise VGGError(
                f"{self.path} holds an unfinished run, which would replace this model: "
                "choose another folder, or discard that run with vgg train --overwrite"
            )

    def check_not_cleared(self, sources: Iterable[str | None]) -> None:
        """Refuse to start from a file that `clear` would remove."""
        cleared = {path.resolve() for path in self.side_files()}
        if lost := cleared & {Path(source).resolve() for source in sources if source}:
            raise VGGError(f"starting again in {self.path} would remove {min(lost)}: choose another folder")

    def clear(self) -> None:
        """Remove an earlier run, but for its model, which stays until the new one is ready."""
        for path in (self.checkpoint, *self.side_files()):
            path.unlink(missing_ok=True)
        self._clear_folds()

    def _clear_folds(self) -> None:
        for path in self.path.glob(".fold[1-9]*"):
            shutil.rmtree(path)

    def clear_drafts(self) -> None:
        """Remove the half-written files of a process that was killed."""
        for path in self.path.glob(DRAFT_PATTERN):
            remove(path)

    def write_held_out(self, names: Iterable[str]) -> None:
        """List the held-out images, one a line."""
        with replacing(self.held_out) as draft:
            draft.write_text("".join(f"{name}\n" for name in names), "utf-8", "surrogateescape")

    def finish(self, last_stage: int) -> None:
        """Remove what only an unfinished run needs, in an order of steps that can be cut short anywhere."""
        for path in (self.checkpoint, self.stage_model(last_stage), *self.half_models):
            path.unlink(missing_ok=True)
        self._clear_folds()
