"""Architectures by name: Table 1 in Simonyan & Zisserman (arXiv 1409.1556), the networks before it, and RepVGG."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any, Unpack

from vggnet.architecture.architecture import FUSED, Architecture, check_depth, cover_input
from vggnet.architecture.layers import (
    LRN,
    AveragePool,
    BranchedConv,
    Conv,
    Dropout,
    FullyConnected,
    GlobalPool,
    Layer,
    MaxPool,
    ReLU,
    layer_name,
    require_whole,
)
from vggnet.architecture.variation import Variation, vary
from vggnet.errors import VGGError


@dataclass(frozen=True)
class Column:
    """A column of Table 1: the kernel sizes in each block, and whether LRN follows the first layer."""

    kernels: tuple[tuple[int, ...], ...]
    lrn: bool = False
    round_up: bool = False

    def trunk(self) -> Iterator[Layer]:
        """Yield the layers up to the last pool."""
        for block, kernels in enumerate(self.kernels, 1):
            channels = min(32 * 2**block, 512)
            for position, kernel in enumerate(kernels, 1):
                yield from _conv_relu(block, position, channels=channels, kernel=kernel, padding=kernel // 2)
                if self.lrn and block == position == 1:
                    yield LRN("lrn1")
            yield MaxPool(layer_name(MaxPool, block), round_up=self.round_up)


COLUMNS = {
    "vgg11": Column(((3,), (3,), (3, 3), (3, 3), (3, 3))),
    "vgg11_lrn": Column(((3,), (3,), (3, 3), (3, 3), (3, 3)), lrn=True),
    "vgg13": Column(((3, 3), (3, 3), (3, 3), (3, 3), (3, 3))),
    "vgg16_c": Column(((3, 3), (3, 3), (3, 3, 1), (3, 3, 1), (3, 3, 1))),
    "vgg16": Column(((3, 3), (3, 3), (3, 3, 3), (3, 3, 3), (3, 3, 3))),
    "vgg19": Column(((3, 3), (3, 3), (3, 3, 3, 3), (3, 3, 3, 3), (3, 3, 3, 3))),
    "vgg13_5x5": Column(((5,), (5,), (5,), (5,), (5,))),
}
COLUMNS |= {f"{name}_oxford": replace(COLUMNS[name], round_up=True) for name in ("vgg16", "vgg19")}  # Caffe's pools
LETTERS = {"a": "vgg11", "a_lrn": "vgg11_lrn", "b": "vgg13", "c": "vgg16_c", "d": "vgg16", "e": "vgg19"}


@dataclass(frozen=True)
class RepVGG:
    """A RepVGG (Ding et al., arXiv 2101.03697): a stack of 3x3 layers that have branches only in training."""

    blocks: Sequence[int]
    """The number of layers in each block. A block's first has a stride of 2."""
    a: float
    """The factor on the channels of the first four blocks."""
    b: float
    """The factor on the channels of the fifth."""
    groups: int = 1
    """The number of groups in every second layer, from the third on."""

    def architecture(self, name: str) -> Architecture:
        """Return the training form, with a head for 1000 classes."""
        pool = GlobalPool(layer_name(GlobalPool, len(self.blocks)))
        head = pool, Dropout("drop", rate=0.0), FullyConnected("fc8", channels=1000)
        return Architecture(name, (*self._trunk(), *head))

    def _trunk(self) -> Iterator[Layer]:
        widths = min(64, 64 * self.a), 64 * self.a, 128 * self.a, 256 * self.a, 512 * self.b
        places = ((block, i) for block, count in enumerate(self.blocks, 1) for i in range(1, count + 1))
        for depth, (block, position) in enumerate(places):
            yield BranchedConv(
                layer_name(Conv, block, position),
                channels=int(widths[min(block, len(widths)) - 1]),
                stride=2 if position == 1 else 1,
                groups=self.groups if depth and depth % 2 == 0 else 1,
            )
            yield ReLU(layer_name(ReLU, block, position))


A_BLOCKS = (1, 2, 4, 14, 1)
B_BLOCKS = (1, 4, 6, 16, 1)
REPVGGS = {
    "repvgg_a0": RepVGG(A_BLOCKS, 0.75, 2.5),
    "repvgg_a1": RepVGG(A_BLOCKS, 1, 2.5),
    "repvgg_a2": RepVGG(A_BLOCKS, 1.5, 2.75),
    "repvgg_b0": RepVGG(B_BLOCKS, 1, 2.5),
    "repvgg_b1": RepVGG(B_BLOCKS, 2, 4),
    "repvgg_b1g2": RepVGG(B_BLOCKS, 2, 4, groups=2),
    "repvgg_b1g4": RepVGG(B_BLOCKS, 2, 4, groups=4),
    "repvgg_b2": RepVGG(B_BLOCKS, 2.5, 5),
    "repvgg_b2g2": RepVGG(B_BLOCKS, 2.5, 5, groups=2),
    "repvgg_b2g4": RepVGG(B_BLOCKS, 2.5, 5, groups=4),
    "repvgg_b3": RepVGG(B_BLOCKS, 3, 5),
    "repvgg_b3g2": RepVGG(B_BLOCKS, 3, 5, groups=2),
    "repvgg_b3g4": RepVGG(B_BLOCKS, 3, 5, groups=4),
}


def _with_classic_head(trunk: Architecture) -> Architecture:
    """Add AlexNet's three fully connected layers, of which the first covers the trunk's last map."""
    head = (
        *(cover_input(FullyConnected("fc6", channels=4096), trunk.layers, trunk.size), ReLU("relu6"), Dropout("drop6")),
        *(FullyConnected("fc7", channels=4096), ReLU("relu7"), Dropout("drop7")),
        FullyConnected("fc8", channels=1000),
    )
    return replace(trunk, layers=(*trunk.layers, *head))


def alexnet() -> Architecture:
    """Return AlexNet (Krizhevsky, Sutskever & Hinton, 2012), in its two groups and with Caffe's paddings and input."""
    layers = (
        *_conv_relu(1, channels=96, kernel=11, stride=4, padding=0),
        *(LRN("lrn1"), MaxPool("pool1", kernel=3)),
        *_conv_relu(2, channels=256, kernel=5, padding=2, groups=2),
        *(LRN("lrn2"), MaxPool("pool2", kernel=3)),
        *_alexnet_last_block(groups=2),
    )
    return _with_classic_head(Architecture("alexnet", layers, 227))


def zfnet() -> Architecture:
    """Return ZFNet (Zeiler & Fergus, arXiv 1311.2901), with the paddings that give their map sizes."""
    layers = (
        *_conv_relu(1, channels=96, kernel=7, stride=2, padding=1),
        *(MaxPool("pool1", kernel=3, padding=1), LRN("lrn1")),
        *_conv_relu(2, channels=256, kernel=5, stride=2, padding=0),
        *(MaxPool("pool2", kernel=3, padding=1), LRN("lrn2")),
        *_alexnet_last_block(groups=1),
    )
    return _with_classic_head(Architecture("zfnet", layers))


def nin() -> Architecture:
    """Return Network in Network (Lin, Chen & Yan, arXiv 1312.4400), as in their Caffe model for ImageNet."""
    layers: list[Layer] = []
    for block, (channels, kernel, stride, padding) in enumerate([(96, 11, 4, 0), (256, 5, 1, 2), (384, 3, 1, 1)], 1):
        layers += _conv_relu(block, 1, channels=channels, kernel=kernel, stride=stride, padding=padding)
        for position in (2, 3):
            layers += _conv_relu(block, position, channels=channels, kernel=1, padding=0)
        layers.append(MaxPool(layer_name(MaxPool, block), kernel=3, round_up=True))
    layers += Dropout("drop3"), *_conv_relu(4, 1, channels=1024), *_conv_relu(4, 2, channels=1024, kernel=1, padding=0)
    # The last 1x1 convolution gives the classes, so it opens the head.
    layers += FullyConnected("conv4_3", channels=1000), ReLU("relu4_3"), AveragePool("pool4", kernel=6, stride=1)
    return Architecture("nin", tuple(layers))


def _alexnet_last_block(groups: int) -> Iterator[Layer]:
    yield from _conv_relu(3, channels=384)
    yield from _conv_relu(4, channels=384, groups=groups)
    yield from _conv_relu(5, channels=256, groups=groups)
    yield MaxPool("pool5", kernel=3)


def _conv_relu(*place: int, **settings: Any) -> tuple[Conv, ReLU]:
    return Conv(layer_name(Conv, *place), **settings), ReLU(layer_name(ReLU, *place))


RELATIVES = {"alexnet": alexnet, "zfnet": zfnet, "nin": nin}
NAMES = (*COLUMNS, *RELATIVES)
CHOICES = f"{', '.join(NAMES)}, each also with _bn; or {', '.join(REPVGGS)}, each also with {FUSED}"


def canonical_name(name: str) -> str | None:
    """Return the catalogue's name for any spelling of it, or None.

    >>> [canonical_name(name) for name in ("D", "A-LRN", "VGG-16_bn", "RepVGG-A0", "resnet")]
    ['vgg16', 'vgg11_lrn', 'vgg16_bn', 'repvgg_a0', None]
    """
    spelling = re.sub("^vgg-", "vgg", name.lower()).replace("-", "_")
    if spelling.removesuffix(FUSED) in REPVGGS:
        return spelling
    base = spelling.removesuffix("_bn")
    column = LETTERS.get(base, base)
    return column + spelling.removeprefix(base) if column in NAMES else None


def build(name: str, **variation: Unpack[Variation]) -> Architecture:
    """Return the architecture with this name, changed by any of the options in `Variation`.

    >>> build("vgg16", classes=10, width=0.5).tensor_shapes["fc8.weight"]
    (10, 2048, 1, 1)
    """
    canonical = canonical_name(name)
    if canonical is None:
        raise VGGError(f"no architecture is named {name!r}: choose from {CHOICES}")
    if (base := canonical.removesuffix(FUSED)) in REPVGGS:
        design = REPVGGS[base]
        if "blocks" in variation:
            design = replace(design, blocks=_check_blocks(variation.pop("blocks")))
        variation.setdefault("fused", canonical != base)
        return vary(design.architecture(base), **variation)
    base = canonical.removesuffix("_bn")
    variation.setdefault("batch_norm", canonical != base)
    if base in RELATIVES:
        return vary(RELATIVES[base](), **variation)
    column = COLUMNS[base]
    if "blocks" in variation:
        column = _with_blocks(column, _check_blocks(variation.pop("blocks")))
    trunk = Architecture(base, tuple(column.trunk()), variation.pop("size", 224))
    return vary(_with_classic_head(trunk), **variation)


def _check_blocks(counts: Sequence[int]) -> Sequence[int]:
    """Return the number of layers in each block, once it is checked."""
    if isinstance(counts, str) or not isinstance(counts, Sequence) or not counts:
        raise VGGError(f"blocks needs at least one layer in each block, as in [2, 2, 3, 3, 3], not {counts!r}")
    for block, count in enumerate(counts, 1):
        if count == 0:
            raise VGGError(f"blocks needs at least one layer in each block, but block {block} has no conv{block}_1")
        require_whole(f"the number of layers in block {block}", count)
    check_depth(sum(counts))
    return counts


def _with_blocks(column: Column, counts: Sequence[int]) -> Column:
    """Return the column with each block cut to its count, or extended with the first layer's kernel size."""
    blocks = []
    for index, count in enumerate(counts):
        kept = column.kernels[index][:count] if index < len(column.kernels) else ()
        blocks.append((*kept, *repeat(column.kernels[0][0], count - len(kept))))
    return replace(column, kernels=tuple(blocks))
