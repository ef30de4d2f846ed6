"""The training settings, each stated once, with its default, its check and its help.

A field of `Recipe` is a keyword of `train`, a key of a recipe file and an option of `vgg train`. The command reads
this module as it starts, so nothing here imports NumPy or PyTorch until a value is checked.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from functools import partial
from math import inf
from typing import Any

from vggnet.architecture.architecture import REGRESSIONS
from vggnet.architecture.layers import require_whole
from vggnet.errors import VGGError

type Check = Callable[[str, Any], None]
"""Takes a setting's name and value, and raises `VGGError` if the value is wrong."""

INIT_SCHEMES = "he", "glorot", "paper", "identity"
PROTOCOLS = "center", "ten-crop", "dense", "multi-crop", "dense+multi-crop"
MAX_SCALE = 2048
TASKS = "classify", "multi-label", "regress"
"""These four repeat `nn.init`, `images.protocols` and `weights.task`, which are too slow to import here."""
TUNE_HELP = "What to train: all, last-two-blocks, last-block, head, output, or from a named layer on."


def _wrong_value(name: str, value: Any, expected: str) -> VGGError:
    return VGGError(f"{name} must be {expected}, not {list(value) if isinstance(value, tuple) else value!r}")


def _check(is_valid: Callable[[Any], bool], expected: str) -> Check:
    def check(name: str, value: Any) -> None:
        if not is_valid(value):
            raise _wrong_value(name, value, expected)

    return check


def _number(is_in_range: Callable[[float], bool], expected: str) -> Check:
    return _check(lambda value: type(value) in (int, float) and is_in_range(value), f"a number {expected}")


def _is_tuple_of(value: Any, is_valid: Callable[[Any], bool]) -> bool:
    return isinstance(value, tuple) and bool(value) and all(map(is_valid, value))


def _are_counts(value: Any) -> bool:
    return _is_tuple_of(value, lambda item: type(item) is int and item > 0)


def _check_scales(name: str, value: Any) -> None:
    if not (_are_counts(value) and len(value) <= 2 and value[0] <= value[-1] <= MAX_SCALE):
        raise _wrong_value(name, value, f"one side, or the least and the most, up to {MAX_SCALE}, as in 256,512")


def _check_pixel_range(name: str, value: Any) -> None:
    from vggnet.images import checked_range

    checked_range(value)


COUNT: Check = require_whole
WHOLE: Check = partial(require_whole, least=0)
POSITIVE = _number(lambda value: 0 < value < inf, "above 0")
NON_NEGATIVE = _number(lambda value: 0 <= value < inf, "of at least 0")
FRACTION = _number(lambda value: 0 <= value < 1, "of at least 0 and below 1")
ANGLE = _number(lambda value: 0 <= value <= 180, "of degrees from 0 to 180")
BOOLEAN = _check(lambda value: isinstance(value, bool), "true or false")
TEXT = _check(lambda value: isinstance(value, str) and bool(value), "a name")
COUNTS = _check(_are_counts, "whole numbers above 0, as in 2,2,3")
FOLDS: Check = partial(require_whole, least=2)
STAGES = _check(
    lambda value: _is_tuple_of(value, lambda stage: isinstance(stage, TrainingStage)),
    "one or more tables, each under [[stages]]",
)


def _setting(default: Any, check: Check, metavar: str | None = None, help: str | None = None) -> Any:
    """Declare a setting. One with `help` gets an option of `vgg train`; the command declares the others itself."""
    return field(default=default, metadata={"check": check, "metavar": metavar, "help": help})


def _switch(default: bool | None, help: str) -> Any:
    return _setting(default, BOOLEAN, help=help)


def _choice(default: str | None, choices: Collection[str], subject: str | None = None) -> Any:
    """Declare a setting that is one of `choices`. Its help is its `subject`, followed by them."""
    listed = ", ".join(choices)
    check = _check(lambda value: value in tuple(choices), f"one of {listed}")
    return _setting(default, check, "NAME", f"{subject}: {listed}." if subject else None)


@dataclass(frozen=True)
class CheckedSettings:
    """Checks each field as it is made. A field whose default is None may be None."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not None or setting.default is not None:
                setting.metadata["check"](setting.name, value)


@dataclass(frozen=True)
class TrainingStage(CheckedSettings):
    """A stretch of training with its own optimiser and schedule. A setting that is None follows the recipe."""

    scales: tuple[int, ...] = _setting((256,), _check_scales)
    """The paper's S, to which the shorter side is rescaled: one length, or the ends of a range to draw from."""
    lr_factor: float = _setting(1.0, POSITIVE)
    epochs: int | None = _setting(None, COUNT)
    tune: str | None = _setting(None, TEXT)

    @property
    def test_scale(self) -> int:
        """The paper's Q for this S."""
        return (self.scales[0] + self.scales[-1]) // 2


@dataclass(frozen=True)
class Recipe(CheckedSettings):
    """Everything that decides a run's result. Of the network's settings, those that are None follow the model."""

    # The network
    model: str = _setting("vgg16", TEXT)
    convention: str | None = _setting(None, TEXT)
    pretrained: bool = _switch(False, "Whether a model's name stands for its published weights.")
    width: float | None = _setting(None, POSITIVE, "FACTOR", "A factor on a new network's channels.")
    blocks: tuple[int, ...] | None = _setting(None, COUNTS, "N,N,...", "A new network's convolutions in each block.")
    batch_norm: bool | None = _switch(None, "Batch norm after each convolution of a new network.")
    head: str = _choice("own", ("own", "pooled", "local"), "The model's own head, or a new one")
    regression: str = _choice("none", REGRESSIONS, "Box regression")
    hidden: int | None = _setting(None, COUNT, "N", "The channels of fc6 and fc7.")
    dropout: float | None = _setting(None, FRACTION, "RATE", "The dropout rate in the head.")
    size: int | None = _setting(None, COUNT, "N", "The side of a training crop, in pixels.")
    init: str = _choice("he", INIT_SCHEMES, "The initialisation of new weights")
    init_from: str | None = _setting(None, TEXT, "MODEL", "Copy this model's first four convolutions and its head.")
    grow: str | None = _setting(None, TEXT, "NAME", "First deepen the trained model to this architecture.")
    tune: str = _setting("all", TEXT, "PART", TUNE_HELP)
    freeze_hidden: bool = _switch(False, "Keep the trained fc6 and fc7 as they are, unless tuning starts in the head.")
    probe: bool = _switch(False, "First fit a new output layer to the frozen features: a linear probe.")
    refit: bool = _switch(False, "After the last epoch, fit the probe again, to whole and clean images.")
    freeze_statistics: bool = _switch(False, "Freeze the running means and variances of the trunk's batch norm.")

    # Optimisation
    optimiser: str = _choice("sgd", ("sgd", "adamw", "muon"), "The optimiser")
    lr: float = _setting(0.01, POSITIVE, "RATE", "The peak learning rate.")
    trunk_lr_factor: float = _setting(1.0, POSITIVE, "FACTOR", "A factor on the trunk's learning rate.")
    momentum: float = _setting(0.9, FRACTION, "X", "The optimiser's momentum, or AdamW's first beta.")
    weight_decay: float = _setting(5e-4, NON_NEGATIVE, "X", "The optimiser's weight decay.")
    channel_dropout: float = _setting(0.0, FRACTION, "RATE", "The dropout rate of the frozen layers' output channels.")
    label_smoothing: float = _setting(0.0, FRACTION, "X", "The share of each target that is spread over all classes.")
    box_weight: float = _setting(20.0, POSITIVE, "FACTOR", "The weight of the boxes' Euclidean loss.")
    batch: int = _setting(256, COUNT, "N", "The batch size, over all processes.")
    micro_batch: int | None = _setting(None, COUNT, "N", "The most images in one forward pass; gradients accumulate.")
    epochs: int = _setting(74, COUNT, "N", "The number of epochs in each stage.")
    schedule: str = _choice("plateau", ("plateau", "linear", "cosine", "constant"), "The learning-rate schedule")
    warmup: float = _setting(0.0, FRACTION, "FRACTION", "The fraction of the steps in which the learning rate rises.")
    patience: int = _setting(3, COUNT, "N", "The epochs without a better accuracy that make a plateau.")
    drops: int = _setting(3, WHOLE, "N", "The plateaus at which the learning rate is divided by ten.")

    # Images and validation
    task: str | None = _choice(None, TASKS, "One class for each image, several labels, or numbers")
    label_column: str | None = _setting(None, TEXT, "NAME", "The table's column of labels; several with commas.")
    group_column: str | None = _setting(None, TEXT, "NAME", "A column, such as the patient, that no split divides.")
    balance: bool = _switch(False, "Let every class count the same, however few images it has.")
    pixel_range: tuple[float, float] | None = _setting(None, _check_pixel_range)
    padding: int = _setting(0, WHOLE, "N", "The pixels by which a crop may reach past the image's edge.")
    flip: bool = _switch(True, "Augment with horizontal flips.")
    vertical_flip: bool = _switch(False, "Augment with vertical flips.")
    rotation: float = _setting(0.0, ANGLE, "DEGREES", "Augment with rotations of up to this angle, either way.")
    contrast: float = _setting(0.0, FRACTION, "FRACTION", "Augment by raising or lowering contrast by up to this.")
    colour_shift: float = _setting(0.1, NON_NEGATIVE, "X", "The standard deviation of AlexNet's colour shift.")
    cutmix: bool = _switch(False, "Augment with CutMix: pairs of crops swap a strip, and mix their targets.")
    holdout: float = _setting(0.1, FRACTION, "FRACTION", "The fraction held out for validation if there is no val.")
    folds: int | None = _setting(None, FOLDS, "K", "Cross-validate in K folds, and train the model on all of them.")
    calibrate: bool = _switch(False, "Calibrate the probabilities on images that were not trained on.")
    keep: str = _choice("best", ("best", "last"), "The epoch whose weights are kept")
    protocol: str = _choice("dense", PROTOCOLS)
    seed: int = _setting(0, WHOLE, "N", "The random seed, for the weights, the split and the augmentation.")
    stages: tuple[TrainingStage, ...] = field(default_factory=lambda: (TrainingStage(),), metadata={"check": STAGES})

    @property
    def localises(self) -> bool:
        """Whether the network learns boxes too."""
        return self.regression != "none"

    @property
    def predicts_classes(self) -> bool:
        """Whether each image has exactly one class."""
        return self.task in (None, "classify")

    @property
    def labels_are_classes(self) -> bool:
        """Whether the user has said that each distinct label is one class."""
        return self.task == "classify"

    @property
    def mix_size(self) -> int:
        """How many images are mixed with one another, and so must share a micro-batch."""
        return 2 if self.cutmix else 1
