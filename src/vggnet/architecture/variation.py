"""Changes to an architecture: its classes, width, training size, batch norm and so on."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from math import lcm
from typing import TypedDict, Unpack

from vggnet.architecture.architecture import Architecture, cover_input, output_count
from vggnet.architecture.layers import AveragePool, BatchNorm, Conv, Dropout, FullyConnected, Layer, require_whole
from vggnet.errors import VGGError, check_options


class Changes(TypedDict, total=False):
    """What can change in the layers."""

    classes: int
    """The number of class scores; 1000."""
    in_channels: int
    """The image's channels; 3."""
    regression: str
    """`single-class` or `per-class` box outputs after the scores, or `none`."""
    batch_norm: bool
    """Batch norm after each convolution, as with the suffix `_bn`."""
    fused: bool
    """A RepVGG's plain form, as with the suffix `_fused`."""
    width: float
    """A factor on the channel counts of the trunk and the head, but not the classes, of up to 16; 1."""
    blocks: Sequence[int]
    """The number of convolutions in each block of a VGG or a RepVGG given by name. Any number of blocks works."""
    kernel: int
    """The odd side of the filters in the convolutions that keep their map's size. Those of 1x1 stay."""
    hidden: int
    """The channels of fc6 and fc7; 4096 times `width`."""
    dropout: float
    """The rate after fc6 and fc7; 0.5."""
    head: bool
    """False for the trunk alone."""


class Variation(Changes, total=False):
    """What `build` and `resolve` can change."""

    size: int
    """The side of a training image, to which fc6, or an average pool over the last map, is fitted; 224."""


def vary(architecture: Architecture, **variation: Unpack[Variation]) -> Architecture:
    """Return the architecture with these changes."""
    _check_variation(architecture, variation)
    if variation.get("fused"):
        architecture = architecture.fused
    if not variation.get("head", True):
        architecture = architecture.trunk
    name = architecture.name
    size = variation.get("size", architecture.size)
    regression = variation.get("regression", architecture.regression)
    groups = lcm(*(layer.groups for layer in architecture.layers if isinstance(layer, Conv)))
    layers = [_vary_layer(layer, variation, groups if "width" in variation else 1) for layer in architecture.layers]
    if output := architecture.output_conv:
        classes = variation.get("classes", architecture.class_count)
        require_whole(f"{output.name}: channels", classes)
        layers[architecture.index(output.name)] = replace(output, channels=output_count(classes, regression))
    if size != architecture.size and (index := _covering_index(architecture)) is not None:
        window = layers[index]
        assert isinstance(window, FullyConnected | AveragePool)
        layers[index] = cover_input(window, layers[:index], size)
    if "batch_norm" in variation:
        if not architecture.has_branches:
            name = name.removesuffix("_bn") + ("_bn" if variation["batch_norm"] else "")
        plain = (layer for layer in layers if not isinstance(layer, BatchNorm))
        layers = list(_with_batch_norm(layers) if variation["batch_norm"] else plain)
    in_channels = variation.get("in_channels", architecture.in_channels)
    return Architecture(name, tuple(layers), size, regression, in_channels, architecture.image_width)


def _check_variation(architecture: Architecture, variation: Variation) -> None:
    """Refuse an unknown option, a wrong value, or a change that this architecture cannot take."""
    check_options(variation, Variation.__annotations__)
    for switch in ("batch_norm", "fused", "head"):
        if variation.get(switch, True) not in (True, False):
            raise VGGError(f"{switch} must be True or False, not {variation.get(switch)!r}")
    if "blocks" in variation:
        raise VGGError(f"blocks changes a VGG given by name: add layers to {architecture.name} in an architecture file")
    if variation.get("fused") and not architecture.has_branches:
        raise VGGError(f"{architecture.name} has no branches to fuse: only a RepVGG in its training form has")
    if architecture.has_branches and not (variation.get("fused") or variation.get("batch_norm", True)):
        raise VGGError(f"the branches of {architecture.name} need batch norm: without it, use its fused form")
    width = variation.get("width", 1)
    if not (isinstance(width, int | float) and 0 < width <= 16):
        raise VGGError(f"width is a factor on the paper's channel counts, above 0 and at most 16, not {width!r}")
    require_whole("size", variation.get("size", 1))
    if "size" in variation:
        architecture.check_square("changing the training size")
    if "classes" in variation and not architecture.head:
        raise VGGError(f"{architecture.name} is a trunk, so it has no classes: add an fc layer")


def _vary_layer(layer: Layer, variation: Variation, groups: int) -> Layer:
    """Return the layer with its new width, kernel or dropout rate. Channels are rounded to a multiple of `groups`."""
    if isinstance(layer, Dropout):
        return replace(layer, rate=variation.get("dropout", layer.rate))
    if not isinstance(layer, Conv):
        return layer
    channels = groups * max(1, round(layer.channels * variation.get("width", 1) / groups))
    if isinstance(layer, FullyConnected):
        return replace(layer, channels=variation.get("hidden", channels))
    keeps_size = layer.stride == 1 and layer.extent == 2 * layer.padding + 1 and not layer.extra_padding
    if "kernel" in variation and keeps_size and layer.kernel > 1:
        kernel = variation["kernel"]
        require_whole(f"{layer.name}: kernel", kernel)
        if kernel % 2 == 0:
            raise VGGError(f"{layer.name}: no padding keeps the map's size with a kernel of {kernel}: use an odd one")
        return replace(layer, channels=channels, kernel=kernel, padding=kernel // 2 * layer.dilation)
    return replace(layer, channels=channels)


def _covering_index(architecture: Architecture) -> int | None:
    """Return the index of the layer that reduces the last map to one position, and so follows the training size."""
    shapes = architecture.shapes()
    for index, layer in enumerate(architecture.layers):
        if isinstance(layer, FullyConnected | AveragePool) and shapes[layer.name].height == 1 and not layer.padding:
            return index
    return None


def _with_batch_norm(layers: Sequence[Layer]) -> Iterator[Layer]:
    """Yield the layers, with a batch norm after each plain convolution that has none."""
    for layer, following in zip_longest(layers, layers[1:]):
        yield layer
        if type(layer) is Conv and not isinstance(following, BatchNorm):
            yield BatchNorm("bn" + (layer.name[4:] if layer.name.startswith("conv") else f"_{layer.name}"))
