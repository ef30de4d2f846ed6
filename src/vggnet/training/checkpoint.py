"""All that a run needs to resume, as one safetensors file, so that opening it runs no code."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from torch import Tensor

from vggnet.errors import VGGError
from vggnet.nn.convert import as_array
from vggnet.training.calibration import Calibration
from vggnet.training.data.statistics import DatasetStats
from vggnet.training.metrics import Epoch
from vggnet.training.recipes import ADDED_IN_FORMAT_2, FORMAT
from vggnet.training.run_folder import RunFolder
from vggnet.weights.formats.tensor_file import write_tensors

METADATA_KEY = "vggnet_checkpoint"
FINGERPRINT_KEY = "set of pictures"
"""The key of the images' fingerprint in a run's identity."""
BEGUN_KEY = "format"
"""The key of the format in which a run began. Format 1 has none."""

type Identity = dict[str, Any]
"""What must not change if a run is to resume: the images, the recipe and the architecture."""


@dataclass
class TrainState:
    """How far a run has come. Checkpoints store these fields by name."""

    stage: int = 1
    step: int = 0
    """Steps done within the stage."""
    total_steps: int = 0
    seconds: float = 0
    sums: list[float] = field(default_factory=lambda: [0.0] * 3)
    """The learning rate, loss and accuracy, summed over the steps of the unfinished epoch."""
    feature_length: float | None = None
    """The mean norm of the features on which a linear probe was fitted."""
    calibration: Calibration | None = None
    """What cross-validation of the linear probe has found."""
    epochs: list[Epoch] = field(default_factory=list)
    chosen_by_halves: list[Epoch] = field(default_factory=list)
    """The last stage's best epoch so far on each half of the validation images, with that half's loss and accuracy."""

    def __post_init__(self) -> None:
        self.calibration = self.calibration and Calibration(*self.calibration)  # JSON gives lists
        self.epochs = [Epoch(*epoch) for epoch in self.epochs]
        self.chosen_by_halves = [Epoch(*epoch) for epoch in self.chosen_by_halves]

    @property
    def stage_epochs(self) -> list[Epoch]:
        """The finished epochs of the current stage."""
        return [epoch for epoch in self.epochs if epoch.stage == self.stage]


@dataclass(frozen=True)
class Checkpoint:
    """A run between two steps."""

    identity: Identity
    stats: DatasetStats
    state: TrainState
    weights: dict[str, Tensor]
    optimiser_state: dict[str, Tensor]
    """Its keys, unlike the weights', have a slash."""

    def write(self, path: Path) -> None:
        """Replace the file at `path`, all at once."""
        state = asdict(self.state)
        chosen_by_halves = state.pop("chosen_by_halves")
        metadata = {
            "version": FORMAT,
            "identity": self.identity,
            "survey": asdict(self.stats),
            "position": state,
            "chosen_by_halves": chosen_by_halves,
        }
        tensors = {key: as_array(tensor) for key, tensor in (self.weights | self.optimiser_state).items()}
        write_tensors(path, tensors, {METADATA_KEY: json.dumps(metadata)})

    @classmethod
    def read(cls, path: Path) -> Self:
        """Load a checkpoint. Refuse one that is damaged, or of a later format."""
        try:
            with safe_open(path, "pt") as file:
                metadata = json.loads(file.metadata()[METADATA_KEY])
                if metadata["version"] > FORMAT:
                    raise VGGError(f"{path} has format version {metadata['version']}: upgrade vggnet to resume")
                # Copies, since the library's tensors map the file, and Windows cannot replace a mapped file.
                tensors = {key: file.get_tensor(key).clone() for key in file.offset_keys()}
            weights = {key: tensor for key, tensor in tensors.items() if "/" not in key}
            optimiser_state = {key: tensor for key, tensor in tensors.items() if "/" in key}
            state = TrainState(**metadata["position"], chosen_by_halves=metadata.get("chosen_by_halves", []))
            identity = ADDED_IN_FORMAT_2 | {BEGUN_KEY: 1} | metadata["identity"]
            return cls(identity, DatasetStats(**metadata["survey"]), state, weights, optimiser_state)
        except VGGError:
            raise
        except (SafetensorError, ValueError, KeyError, TypeError) as error:
            raise VGGError(f"{path} is damaged, or not a checkpoint: delete it, and add --overwrite") from error


def begun_in_format(run: RunFolder) -> int | None:
    """Return the format in which the folder's unfinished run began, without reading its weights."""
    with suppress(OSError, SafetensorError, ValueError, KeyError, TypeError), safe_open(run.checkpoint, "pt") as file:
        return int(json.loads(file.metadata()[METADATA_KEY])["identity"].get(BEGUN_KEY, 1))
    return None  # there is none, or `open_run` will say what is wrong with it


def open_run(run: RunFolder, overwrite: bool) -> Checkpoint | None:
    """Lock the folder, and return its checkpoint if it has one."""
    run.lock()
    if run.checkpoint.exists():
        return Checkpoint.read(run.checkpoint)
    if not overwrite and (existing := [path for path in (run.model, *run.side_files()) if path.exists()]):
        raise VGGError(f"{existing[0]} exists: choose another folder, or add --overwrite")
    return None


def resumable(saved: Checkpoint | None, identity: Identity, run: RunFolder, overwrite: bool) -> Checkpoint | None:
    """Return the checkpoint if its run has this identity. Another run's is refused, or with `overwrite` passed over."""
    changed = [key for key, value in identity.items() if saved and saved.identity.get(key) != value]
    if changed and not overwrite:
        difference = "set of images" if changed[0] == FINGERPRINT_KEY else changed[0]
        raise VGGError(
            f"{run.path} holds an unfinished run that differs in its {difference}: resume that with "
            f"--recipe {run.recipe} and its images, choose another folder, or add --overwrite"
        )
    return None if changed else saved
