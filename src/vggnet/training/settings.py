"""The training settings, each stated once, with its default, its check and its help.

A field of `Recipe` is a keyword of `train`, a key of a recipe file and an option of `vgg train`. The command reads
this module as it starts, so nothing here imports NumPy or PyTorch until a value is checked.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import zip_longest
from math import inf
from typing import Any

from vggnet.architecture.architecture import REGRESSIONS, TASKS
from vggnet.architecture.geometry import MAX_SCALE
from vggnet.architecture.layers import require_whole
from vggnet.errors import VGGError

type Check = Callable[[str, Any], None]
"""Takes a setting's name and value, and raises `VGGError` if the value is wrong."""

INIT_SCHEMES = "he", "glorot", "paper", "identity"
PROTOCOLS = "center", "ten-crop", "dense", "multi-crop", "dense+multi-crop"
"""These two repeat `nn.init` and `images.protocols`, which are too slow to import here."""
TUNE_HELP = "The layers to train: all, last-two-blocks, last-block, head, output, or all from one such as conv4_1 on."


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


def _choice(
    default: str | None, choices: Collection[str], subject: str | None = None, meanings: Sequence[str] = ()
) -> Any:
    """Declare a setting that is one of `choices`. Its help is its `subject`, then the choices with any `meanings`."""
    listed = ", ".join(choices)
    explained = ", ".join(
        f"{name} ({meaning})" if meaning else name for name, meaning in zip_longest(choices, meanings)
    )
    check = _check(lambda value: value in tuple(choices), f"one of {listed}")
    return _setting(default, check, "NAME", f"{subject}: {explained}." if subject else None)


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
    pretrained: bool = _switch(False, "Start a named model from its pretrained weights.")
    width: float | None = _setting(None, POSITIVE, "FACTOR", "Multiply the number of channels by this.  [default: 1]")
    blocks: tuple[int, ...] | None = _setting(
        None, COUNTS, "N,N,...", "The number of convolutions in each block.  [default: the model's]"
    )
    batch_norm: bool | None = _switch(
        None, "Add batch norm after each convolution.  [default: the model's; on in modern]"
    )
    head: str = _choice(
        "own",
        ("own", "pooled", "local"),
        "The classifier head",
        ("the model's", "one linear layer after global average pooling", "new 3x3 layers, for boxes"),
    )
    regression: str = _choice("none", REGRESSIONS, "Bounding-box regression")
    hidden: int | None = _setting(
        None, COUNT, "N", "The width of fc6 and fc7. It implies --head own.  [default: the model's]"
    )
    dropout: float | None = _setting(None, FRACTION, "RATE", "The dropout rate in the classifier head.")
    size: int | None = _setting(
        None,
        COUNT,
        "N",
        "The side of a training crop, in pixels. The recipe's scales change in proportion.  [default: the "
        "model's, usually 224]",
    )
    init: str = _choice("he", INIT_SCHEMES, "Weight initialisation")
    init_from: str | None = _setting(
        None, TEXT, "MODEL", "Initialise the first four convolutions and the head from this shallower model."
    )
    grow: str | None = _setting(
        None,
        TEXT,
        "NAME",
        "First deepen the trained model to this architecture, with layers that start as the identity.",
    )
    tune: str = _setting("all", TEXT, "PART", TUNE_HELP)
    freeze_hidden: bool = _switch(False, "Freeze the trained fc6 and fc7, unless --tune starts in the head.")
    probe: bool = _switch(
        False, "Before training, fit a new output layer to the frozen features of about 1000 images: a linear probe."
    )
    refit: bool = _switch(
        False,
        "After the last epoch, fit the probe again, to up to 5000 images without augmentation. It is "
        "skipped if validation chooses the epoch, and by default for regression.",
    )
    freeze_statistics: bool = _switch(False, "Freeze the running means and variances of the backbone's batch norm.")

    # Optimisation
    optimiser: str = _choice("sgd", ("sgd", "adamw", "muon"), "The optimiser")
    lr: float = _setting(0.01, POSITIVE, "RATE", "The peak learning rate.")
    trunk_lr_factor: float = _setting(1.0, POSITIVE, "FACTOR", "Multiply the backbone's learning rate by this.")
    momentum: float = _setting(0.9, FRACTION, "X", "The optimiser's momentum, or AdamW's first beta.")
    weight_decay: float = _setting(5e-4, NON_NEGATIVE, "X", "The optimiser's weight decay.")
    channel_dropout: float = _setting(0.0, FRACTION, "RATE", "The dropout rate of the frozen layers' output channels.")
    label_smoothing: float = _setting(
        0.0, FRACTION, "X", "The fraction of each target that is spread over all classes."
    )
    box_weight: float = _setting(
        20.0, POSITIVE, "FACTOR", "The weight of the box loss against the classification loss."
    )
    batch: int = _setting(
        256, COUNT, "N", "The batch size, summed over all processes. Each epoch drops its last, incomplete batch."
    )
    micro_batch: int | None = _setting(
        None,
        COUNT,
        "N",
        "The most images in one forward pass, with gradient accumulation up to --batch. Lower it if memory "
        "runs out.  [default: as many as fit 4 GiB of activations, up to 256; 32 for VGG-16]",
    )
    epochs: int = _setting(74, COUNT, "N", "The number of epochs, in each stage if the recipe has several.")
    schedule: str = _choice("plateau", ("plateau", "linear", "cosine", "constant"), "The learning-rate schedule")
    warmup: float = _setting(0.0, FRACTION, "FRACTION", "The fraction of the steps that warm the learning rate up.")
    patience: int = _setting(
        3, COUNT, "N", "For --schedule plateau: how many epochs without a better validation accuracy make a plateau."
    )
    drops: int = _setting(
        3,
        WHOLE,
        "N",
        "For --schedule plateau: how many plateaus divide the learning rate by ten. The next one ends the stage.",
    )

    # Images and validation
    task: str | None = _choice(
        None, TASKS, "What to predict", ("one class for each image, the default", "any number of labels", "numbers")
    )
    label_column: str | None = _setting(
        None,
        TEXT,
        "NAME",
        "The table's column of labels, or several with commas.  [default: one with a heading such as label]",
    )
    group_column: str | None = _setting(
        None, TEXT, "NAME", "A column of the table, such as a patient id, whose groups no split or fold may divide."
    )
    balance: bool = _switch(False, "Correct class imbalance by sampling every class equally often.")
    pixel_range: tuple[float, float] | None = _setting(None, _check_pixel_range)
    padding: int = _setting(
        0, WHOLE, "N", "The pixels of reflection padding around the image, into which a crop may reach."
    )
    flip: bool = _switch(
        True, "Augment with horizontal flips. --no-flip suits text and digits, and turns off test-time flips too."
    )
    vertical_flip: bool = _switch(False, "Augment with vertical flips.")
    rotation: float = _setting(0.0, ANGLE, "DEGREES", "Augment with rotations of up to this angle, either way.")
    contrast: float = _setting(
        0.0, FRACTION, "FRACTION", "Augment contrast: 0.2 multiplies it by a random factor from 0.8 to 1.2."
    )
    colour_shift: float = _setting(
        0.1, NON_NEGATIVE, "X", "The standard deviation of AlexNet's PCA colour augmentation."
    )
    cutmix: bool = _switch(
        False, "Augment with CutMix: pairs of crops swap a strip of up to half their width, and mix their targets."
    )
    holdout: float = _setting(
        0.1,
        FRACTION,
        "FRACTION",
        "The fraction held out for validation if there is no val split, up to 200 images a class. 0 trains "
        "on every image.",
    )
    folds: int | None = _setting(
        None, FOLDS, "K", "Measure accuracy by K-fold cross-validation, and train the final model on all folds."
    )
    calibrate: bool = _switch(False, "Calibrate the probabilities on images that were not trained on.")
    keep: str = _choice("best", ("best", "last"), "The epoch whose weights are kept", ("by validation accuracy",))
    protocol: str = _choice("dense", PROTOCOLS)
    seed: int = _setting(
        0, WHOLE, "N", "The random seed, for the weights, the split, the order, augmentation and dropout."
    )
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
