"""The networks of Table 1 in Simonyan & Zisserman (arXiv 1409.1556), and variations on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypedDict, Unpack

from vggnet.architecture.layers import LRN, BatchNorm, Conv, Dropout, FullyConnected, Layer, MaxPool, ReLU
from vggnet.architecture.stack import Architecture
from vggnet.errors import VGGError


@dataclass(frozen=True)
class Column:
    """A column of Table 1: the kernel sizes in each block, and whether LRN follows the first layer."""

    kernels: tuple[tuple[int, ...], ...]
    lrn: bool = False


COLUMNS = {
    "vgg11": Column(((3,), (3,), (3, 3), (3, 3), (3, 3))),
    "vgg11_lrn": Column(((3,), (3,), (3, 3), (3, 3), (3, 3)), lrn=True),
    "vgg13": Column(((3, 3), (3, 3), (3, 3), (3, 3), (3, 3))),
    "vgg16_c": Column(((3, 3), (3, 3), (3, 3, 1), (3, 3, 1), (3, 3, 1))),
    "vgg16": Column(((3, 3), (3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3))),
    "vgg19": Column(((3, 3), (3, 3), (3, 3, 3, 3), (3, 3, 3, 3), (3, 3, 3, 3))),
    "vgg13_5x5": Column(((5,), (5,), (5,), (5,), (5,))),
}
LETTERS = {"a": "vgg11", "a_lrn": "vgg11_lrn", "b": "vgg13", "c": "vgg16_c", "d": "vgg16", "e": "vgg19"}


class Variation(TypedDict, total=False):
    """What `build` can change in a named network."""

    classes: int
    """The number of outputs; 1000."""
    batch_norm: bool
    """Batch norm after each convolution, as with the suffix `_bn`."""
    width: float
    """A factor on the channel counts of the trunk and the head; 1."""
    blocks: Sequence[int]
    """The number of convolutions in each block."""
    hidden: int
    """The channels of fc6 and fc7; 4096 times `width`."""
    size: int
    """The side of a training picture, which sets fc6's kernel; 224."""
    dropout: float
    """The rate after fc6 and fc7; 0.5."""
    head: bool
    """False for the trunk alone."""


def canonical_name(name: str) -> str | None:
    """The catalogue's name for any spelling of one, such as `D`, `A-LRN` or `VGG-16_bn`."""
    spelt = name.lower().replace("vgg-", "vgg").replace("-", "_")
    base = spelt.removesuffix("_bn")
    column = LETTERS.get(base, base)
    return column + spelt.removeprefix(base) if column in COLUMNS else None


def build(name: str, **variation: Unpack[Variation]) -> Architecture:
    """A named architecture, changed by any of the options in `Variation`."""
    known = canonical_name(name)
    if known is None:
        raise VGGError(f"no architecture is named {name!r}: choose from {', '.join(COLUMNS)}, each also with _bn")
    if unknown := variation.keys() - Variation.__optional_keys__:
        raise VGGError(f"{min(unknown)} is not an option: choose from {', '.join(Variation.__annotations__)}")
    base = known.removesuffix("_bn")
    batch_norm = variation.get("batch_norm", known != base)
    width, size = variation.get("width", 1.0), variation.get("size", 224)
    if not 0 < width <= 16:
        raise VGGError(f"width is a factor on the paper's channel counts, above 0 and at most 16, not {width}")

    column = COLUMNS[base]
    if "blocks" in variation:
        column = _with_blocks(column, variation["blocks"])
    layers = tuple(_trunk(column, width, batch_norm))
    trunk = Architecture(base + "_bn" * batch_norm, layers, size)
    if not variation.get("head", True):
        return trunk
    side = trunk.shapes()[layers[-1].name].height
    hidden = variation.get("hidden", _scaled(4096, width))
    head = _head(side, hidden, variation.get("classes", 1000), variation.get("dropout", 0.5))
    return Architecture(trunk.name, (*layers, *head), size)


def _with_blocks(column: Column, counts: Sequence[int]) -> Column:
    if not counts or min(counts) < 1:
        raise VGGError(f"blocks needs at least one layer in each block, as in 2,2,3,3,3, not {list(counts)}")
    kernel = column.kernels[0][0]
    given = column.kernels + ((),) * len(counts)
    return Column(tuple((given[i] + (kernel,) * count)[:count] for i, count in enumerate(counts)), column.lrn)


def _trunk(column: Column, width: float, batch_norm: bool) -> Iterator[Layer]:
    for block, kernels in enumerate(column.kernels, 1):
        channels = _scaled(min(32 * 2**block, 512), width)
        for position, kernel in enumerate(kernels, 1):
            place = f"{block}_{position}"
            yield Conv(f"conv{place}", channels=channels, kernel=kernel, padding=kernel // 2)
            if batch_norm:
                yield BatchNorm(f"bn{place}")
            yield ReLU(f"relu{place}")
            if column.lrn and place == "1_1":
                yield LRN("lrn1")
        yield MaxPool(f"pool{block}")


def _head(side: int, hidden: int, classes: int, dropout: float) -> Iterator[Layer]:
    for number, kernel in ((6, side), (7, 1)):
        yield FullyConnected(f"fc{number}", channels=hidden, kernel=kernel)
        yield ReLU(f"relu{number}")
        yield Dropout(f"drop{number}", rate=dropout)
    yield FullyConnected("fc8", channels=classes)


def _scaled(channels: int, width: float) -> int:
    return max(1, round(channels * width))
