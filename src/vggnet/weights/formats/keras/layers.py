"""Turning Keras's layers into ours, and its preprocessing layers into an input convention.

- Conv2D may have any square kernel, stride, dilation and groups, "valid" or "same" padding, and no bias.
- ZeroPadding2D must come before a Conv2D, treat rows and columns alike, and pad no more at the start than at the end.
- A pool's "same" is refused where it pads an average, or pads unevenly with a stride of 1.
- BatchNormalization may come anywhere after the first convolution. Right after Flatten or the last Dense, it is folded
  into that Dense.
- A non-square input counts as square, at its shorter side, if the model has a global pool or a square last map.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise, takewhile
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from vggnet.architecture import AveragePool, Conv, GlobalMaxPool, GlobalPool, MaxPool
from vggnet.errors import VGGError
from vggnet.weights import conventions
from vggnet.weights.conventions import InputSpec
from vggnet.weights.formats.assembly import SAVE_ALL, LayerWeights, ModelBuilder, NormWeights
from vggnet.weights.model import Convention, Floats, Model

# These match both classes, such as RandomFlip, and Keras's names for their instances, such as random_flip_1.
NO_OP = re.compile("input|random|gaussian|resizing|flatten|(spatial_?)?dropout", re.IGNORECASE)
"""Layers that leave the values as they are in inference."""
ASSUMED = re.compile(r"functional|sequential|activation|re_?lu|softmax|\w+_(relu|input)")
"""Layers that a file of weights alone may list, but that are added whether it does or not."""
PREPROCESSING = re.compile(
    "rescaling|normalization|lambda|get_?item|stack|add|subtract|multiply|true_?divide|tf|slicing", re.IGNORECASE
)
MIN_MEAN, MIN_STD = 0.1, 0.03
"""Fractions of the full range. Layers made for 0-255 reach one of them, and those for [0, 1] stay far below both."""
TRANSPOSE_ROWS = 64
"""Transposing fc6 in strips keeps it in cache."""
POOLS = {"MaxPooling2D": MaxPool, "AveragePooling2D": AveragePool}
GLOBAL_POOLS = {"GlobalAveragePooling2D": GlobalPool, "GlobalMaxPooling2D": GlobalMaxPool}
REQUIRED_SETTINGS: dict[str, dict[str, Any]] = {"ReLU": {"max_value": None, "negative_slope": 0, "threshold": 0}}
"""The settings that vggnet's layer of that class always has."""


class KerasLayer(NamedTuple):
    """A layer as a Keras file has it."""

    kind: str
    """The layer's class. A file of weights alone has only a hint of it, such as conv2d_1 or block1_pool."""
    name: str
    arrays: Sequence[Floats]
    settings: Mapping[str, Any] = MappingProxyType({})


def from_whole_model(layers: Sequence[KerasLayer], stated: InputSpec | None) -> Model:
    """Return the model, from a file that records every layer and its settings."""
    before = list(takewhile(lambda layer: layer.kind not in ("Conv2D", "ZeroPadding2D"), layers))
    first = next((layer for layer in layers if layer.kind == "Conv2D"), None)
    if not first:
        raise VGGError("it has no Conv2D layer, so it is not a VGG")
    for layer in before:
        if not (NO_OP.match(layer.kind) or PREPROCESSING.match(layer.kind)):
            raise _unsupported_layer(layer)
    builder = ModelBuilder(_conv_weights(first).weight.shape[1] * first.settings.get("groups", 1))
    image = _input_size(layers[: len(before) + 1])
    builder.size = min(image) or None
    if not builder.size and stated and stated.size:
        image = stated.size, stated.size
    is_map = True  # until it is flattened or pooled to one position
    for layer in _join_neighbours(_without_softmax(layers[len(before) :])):
        for setting, value in {"data_format": "channels_last", **REQUIRED_SETTINGS.get(layer.kind, {})}.items():
            if (actual := layer.settings.get(setting, value)) != value:
                raise VGGError(f"its layer {layer.name} has {setting}={actual!r}, where a VGG has {value!r}")
        sides = {builder.map_side(side) for side in image} if all(image) else set()
        if is_map and layer.kind == "Flatten" and len(sides) > 1:
            builder.size, builder.image_width = image
        is_map = is_map and layer.kind not in ("Flatten", *GLOBAL_POOLS)
        _add_layer(builder, layer, is_map, sides)
        if (activation := _activation(layer)) == "relu":
            builder.add_relu()
        elif activation != "linear":
            raise VGGError(f"its layer {layer.name} has the activation {activation}, which a VGG does not have there")
    return _build(builder, before, stated)


def from_weights_alone(layers: Mapping[str, KerasLayer], in_order: bool, stated: InputSpec | None) -> Model:
    """Return the model, from the layers of a file of weights alone, by path. Only a legacy file has them `in_order`."""
    convs: list[str] = []
    denses: list[str] = []
    pools, rescalings = [], []
    has_global_pool = False
    for path, layer in layers.items():
        if any(array.ndim > 1 for array in layer.arrays) or len(layer.arrays) == 1:
            (convs if layer.arrays[0].ndim == 4 else denses).append(path)
        elif layer.kind.startswith("global_average"):
            has_global_pool = True
        elif re.fullmatch("(?!global|av).*pool.*", layer.kind):
            pools.append(len(convs))
        elif layer.kind.startswith(("rescaling", "tf.")):
            rescalings.append(layer)
        elif layer.arrays or not (NO_OP.match(layer.kind) or ASSUMED.match(layer.kind)):
            raise VGGError(f"it does not record what {layer.name} does: {SAVE_ALL}")
    if not in_order and any(len({path.rpartition("/")[0] for path in paths}) > 1 for paths in (convs, denses)):
        raise VGGError(f"it does not record the order of its layers: {SAVE_ALL}")
    if any(len(layers[path].arrays) == 1 for path in convs):
        raise VGGError(f"a convolution's bias is missing, and it does not record whether there was one: {SAVE_ALL}")
    weights = [_conv_weights(layers[path]) for path in convs]
    builder = ModelBuilder()
    builder.asks_if_unclear = True  # Keras's users often resize to an oblong
    if in_order and pools and not any("/" in path for path in convs):
        lengths = [end - start for start, end in pairwise([0, *pools, len(convs)]) if end > start]
        builder.add_trunk(weights, lengths, len(pools), round_up=False)
    else:  # a model within a legacy file does not list its pools at all
        builder.guess_trunk(weights, None if in_order else len(pools), round_up=False)
    if has_global_pool:
        builder.add_global_pool()
    linears = [_dense_weights(layers[path], 0 if index else builder.channels) for index, path in enumerate(denses)]
    builder.add_head(linears)
    return _build(builder, rescalings, stated)


def _build(builder: ModelBuilder, before: Sequence[KerasLayer], stated: InputSpec | None) -> Model:
    """Return the model, with the input that the layers `before` its first convolution record, or the stated one."""
    preprocessing = [layer for layer in before if not NO_OP.match(layer.kind)]
    as_bytes, as_fractions = (
        conventions.for_channels(conventions.NAMED[name], builder.in_channels).convention for name in ("0-255", "x/255")
    )
    if recorded := _recorded_convention(as_bytes, preprocessing):
        spec = InputSpec(recorded, size=stated.size if stated else None)
        # No layer records the order in which it was given the channels.
        return conventions.check_agrees(
            builder.build(conventions.as_bgr(spec) if stated and stated.bgr else spec), stated
        )
    if not preprocessing:
        return builder.build(stated)
    name, is_readable = preprocessing[0].name, _after_layers(as_bytes, preprocessing) is not None
    if not stated:
        builder.build(conventions.ANY)  # a fault in the layers comes before the question
        if is_readable:
            raise conventions.ask_for_convention(f"it does not record the range that its layer {name} is given")
        raise conventions.ask_for_convention(
            f"its layer {name} changes the pixels in a way that is not recorded, so it is left out, and the model "
            "starts at its first convolution"
        )
    # The answer may already describe the layers' output. Otherwise it is their input.
    stated = conventions.for_channels(stated, builder.in_channels)
    outputs = (_after_layers(plain, preprocessing) for plain in (as_bytes, as_fractions))
    if is_readable and not any(output and conventions.are_close(output, stated.convention) for output in outputs):
        given = conventions.as_bgr(stated) if stated.bgr else stated  # with its numbers in the layers' order
        spec = given._replace(convention=_after_layers(given.convention, preprocessing) or given.convention)
        stated = conventions.as_bgr(spec) if stated.bgr else spec
    return builder.build(stated)


def _after_layers(convention: Convention, layers: Sequence[KerasLayer]) -> Convention | None:
    """Return the normalisation of an input that has gone through these layers, or None if one is not recorded."""
    mean, std = np.array(convention.mean), np.array(convention.std)
    for layer in layers:
        if (step := _mean_and_std(layer, len(mean))) is None:
            return None
        mean, std = mean + step[0] * std, std * step[1]
    return Convention(tuple(mean.tolist()), tuple(std.tolist()))


def _recorded_convention(as_bytes: Convention, layers: Sequence[KerasLayer]) -> Convention | None:
    """Return the normalisation that these layers apply, if it is recorded and shows that they take 0-255."""
    if not (result := _after_layers(as_bytes, layers)):
        return None
    takes_bytes = min(result.mean) > MIN_MEAN or min(result.std) > MIN_STD
    is_plausible = min(result.mean) >= 0 and max(result.mean) <= 1 and min(result.std) > 0 and max(result.std) <= 2
    return result if takes_bytes and is_plausible else None


def _mean_and_std(layer: KerasLayer, channels: int) -> tuple[Any, Any] | None:
    """Return what the layer subtracts and then divides by, or None if that is not known."""
    settings = layer.settings
    if layer.kind == "Rescaling":
        scale, offset = _per_channel(settings["scale"], channels), _per_channel(settings.get("offset", 0), channels)
        if scale is not None and offset is not None and scale.all():
            return -offset / scale, 1 / scale
    elif layer.kind == "Normalization" and not settings.get("invert") and settings["axis"] in ([-1], [3], [], None):
        statistics = layer.arrays[:2] or (settings["mean"], settings["variance"])
        mean, variance = (_per_channel(values, channels) for values in statistics)
        if mean is not None and variance is not None and variance.min() > 0:
            return mean, np.sqrt(variance)
    return None


def _per_channel(setting: object, channels: int) -> Any:
    """Return one number, or one for each channel, as an array, and None for anything else."""
    values = np.ravel(np.asarray(setting))
    return values.astype(float) if values.dtype.kind in "fi" and values.size in (1, channels) else None


def _add_layer(builder: ModelBuilder, layer: KerasLayer, is_map: bool, sides: set[int]) -> None:
    """Add a layer without its activation, or refuse one that vggnet lacks. `sides` are its input's, if known."""
    match layer.kind:
        case "Conv2D":
            builder.add_conv(_conv_weights(layer), **_conv_settings(layer, sides))
        case "Dense" if not is_map:
            builder.add_linear(_dense_weights(layer, 0 if builder.is_flat else builder.channels))
        case "BatchNormalization":
            if (axis := layer.settings.get("axis", -1)) not in (-1, [-1], 3, [3]) and (is_map or axis not in (1, [1])):
                raise VGGError(f"its layer {layer.name} normalises along the axis {axis}, which is not the channels'")
            builder.add_norm(_norm_weights(layer))
        case kind if kind in POOLS:
            builder.add_pool(POOLS[kind], **_pool_settings(layer, sides))
        case kind if kind in GLOBAL_POOLS:
            builder.add_global_pool(GLOBAL_POOLS[kind])
        case "Dropout":
            builder.add_dropout(layer.settings["rate"])
        case kind if kind not in ("Activation", "ReLU") and not NO_OP.match(kind):
            raise _unsupported_layer(layer)


def _conv_settings(layer: KerasLayer, sides: set[int]) -> dict[str, int]:
    """Return a Conv2D's settings as a `Conv` has them, with the zeros of any ZeroPadding2D before it."""
    kernel, stride, dilation = (_square(layer, name) for name in ("kernel_size", "strides", "dilation_rate"))
    start, end = _padding(layer, Conv("conv", channels=1, kernel=kernel, stride=stride, dilation=dilation), sides)
    (top, bottom), columns = layer.settings.get("zeros", [[0, 0], [0, 0]])
    if [top, bottom] != columns or top + start > bottom + end:
        raise VGGError(
            f"the zeros before its layer {layer.name} are {[[top, bottom], columns]}, and vggnet pads rows and columns "
            "alike, and no more at their start than at their end"
        )
    if top + bottom and stride > 1 and layer.settings["padding"] == "same":
        raise VGGError(f"its layer {layer.name} has a stride and is padded twice, which is not supported")
    window = {"kernel": kernel, "stride": stride, "dilation": dilation, "groups": layer.settings.get("groups", 1)}
    return window | {"padding": top + start, "extra_padding": bottom + end - top - start}


def _pool_settings(layer: KerasLayer, sides: set[int]) -> dict[str, Any]:
    """Return a pool's settings as a `Pool` has them."""
    window = {"kernel": _square(layer, "pool_size"), "stride": _square(layer, "strides")}
    if layer.settings["padding"] == "valid":
        return window | {"round_up": False}
    is_max = POOLS[layer.kind] is MaxPool
    if is_max and window == {"kernel": 2, "stride": 2}:  # only its last window can be padded, whatever the size
        return window | {"round_up": True}
    start, end = _padding(layer, Conv("pool", channels=1, kernel=window["kernel"], stride=window["stride"]), sides)
    if end and not is_max:
        raise VGGError(f"its layer {layer.name} leaves its padding out of the average, and vggnet's pool counts it")
    if end > start and window["stride"] == 1:
        raise VGGError(f"its layer {layer.name} is padded more at one end, which vggnet's pool needs a stride for")
    return window | {"padding": start, "round_up": end > start}


def _padding(layer: KerasLayer, window: Conv, sides: set[int]) -> tuple[int, int]:
    """Return the padding at the start and the end of an axis. With a stride, "same" depends on the input's side."""
    if layer.settings["padding"] == "valid":
        return 0, 0
    padded, *others = {window.padded_to_same(side) for side in sides or range(window.stride)}
    if others:
        cause = f"how its layer {layer.name} is padded depends on the image's size"
        if sides:
            raise VGGError(f"{cause}, and differs between the sides of its oblong input")
        raise VGGError(f"{cause}, which is not recorded: add it to the convention, as in --convention x/255@224")
    return padded.padding, padded.padding + padded.extra_padding


def _square(layer: KerasLayer, setting: str) -> int:
    """Return a setting that must be the same for rows and columns."""
    rows, columns = layer.settings.get(setting, (1, 1))
    if rows != columns:
        raise VGGError(f"its layer {layer.name} has {setting}={[rows, columns]}, and only square ones are supported")
    return int(rows)


def _join_neighbours(layers: Sequence[KerasLayer]) -> list[KerasLayer]:
    """Return the layers without those that vggnet has only as a part of their neighbour."""
    joined: list[KerasLayer] = []
    for layer in layers:
        if layer.kind == "Conv2D" and joined and joined[-1].kind == "ZeroPadding2D":
            layer = layer._replace(settings={**layer.settings, "zeros": joined.pop().settings["padding"]})
        elif layer.kind == "Dense" and (norm := _norm_of_positions(joined)):
            joined = [one for one in joined if one is not norm]
            layer = _with_norm(layer, norm, comes_first=True)
        joined.append(layer)
    if len(joined) > 1 and joined[-1].kind == "BatchNormalization":  # the scores must come from the output layer
        dense, norm = joined[-2:]
        if dense.kind == "Dense" and _activation(dense) == "linear":
            joined[-2:] = [_with_norm(dense, norm, comes_first=False)]
    return joined


def _norm_of_positions(layers: Sequence[KerasLayer]) -> KerasLayer | None:
    """Return a last batch norm on a flattened map. It has numbers for each position, and ours only for each channel."""
    active = [layer for layer in layers if layer.kind == "Flatten" or not NO_OP.match(layer.kind)]
    if [layer.kind for layer in active[-2:]] != ["Flatten", "BatchNormalization"]:
        return None
    *_, channels, features = (layer.arrays[0].shape[-1] for layer in active if layer.arrays)
    return active[-1] if features != channels else None


def _with_norm(dense: KerasLayer, norm: KerasLayer, comes_first: bool) -> KerasLayer:
    """Return the Dense layer that also does the work of a batch norm before or after it."""
    weights = _norm_weights(norm)
    gain, offset, mean, variance = (array.astype(float) for array in weights.arrays)
    scale = gain / np.sqrt(variance + weights.epsilon)
    shift = offset - mean * scale
    kernel, bias = _kernel_and_bias(dense)
    bias = np.zeros(kernel.shape[1], np.float32) if bias is None else bias
    if comes_first:
        arrays = [kernel * scale[:, None].astype(np.float32), bias + shift @ kernel]
    else:
        arrays = [kernel * scale, bias * scale + shift]
    return dense._replace(arrays=arrays, settings={**dense.settings, "use_bias": True})


def _unsupported_layer(layer: KerasLayer) -> VGGError:
    return VGGError(f"its layer {layer.name} is a {layer.kind}, which a VGG does not have there")


def _without_softmax(layers: Sequence[KerasLayer]) -> list[KerasLayer]:
    """Return the layers without the last softmax. One score z under a sigmoid becomes the two classes (-z/2, z/2).

    Their softmax is that sigmoid. So is that of (0, z), but its first class would have no gradient for a heat map.
    """
    *rest, last = layers
    activation = _activation(last)
    if activation not in ("softmax", "sigmoid"):
        return list(layers)
    last = last._replace(settings={**last.settings, "activation": "linear"}) if last.kind == "Dense" else rest.pop()
    if activation == "sigmoid":
        if last.kind != "Dense" or last.settings["units"] != 1:
            raise VGGError(f"its layer {last.name} gives several sigmoids, and our classes exclude one another")
        last = last._replace(arrays=[np.concatenate([-array / 2, array / 2], axis=-1) for array in last.arrays])
    return [*rest, last]


def _activation(layer: KerasLayer) -> object:
    return layer.settings.get("activation", {"ReLU": "relu", "Softmax": "softmax"}.get(layer.kind, "linear"))


def _input_size(first: Sequence[KerasLayer]) -> tuple[int, int]:
    """Return the height and width of the images that reach the last of these layers, or 0 for any."""
    sides: Sequence[int | None] = [None, None]
    for settings in (layer.settings for layer in first):
        if shape := settings.get("batch_shape") or settings.get("batch_input_shape"):
            sides = shape[1:3]
        elif "height" in settings:  # it resizes or crops
            sides = settings["height"], settings["width"]
    return sides[0] or 0, sides[1] or 0


def _conv_weights(layer: KerasLayer) -> LayerWeights:
    """Return a Conv2D's tensors, whose kernel Keras stores as (height, width, inputs, outputs)."""
    kernel, bias = _kernel_and_bias(layer)
    return LayerWeights(layer.name, kernel.transpose(3, 2, 0, 1), bias)


def _dense_weights(layer: KerasLayer, channels: int) -> LayerWeights:
    """Return a Dense layer's tensors, whose kernel Keras stores as (inputs, outputs).

    With `channels` above 0 it reads a map, which Keras flattens by row, column and channel, and we by channel first.
    """
    kernel, bias = _kernel_and_bias(layer)
    if kernel.ndim != 2 or not kernel.size:
        return LayerWeights(layer.name, kernel, bias)  # to be refused for its shape
    positions = len(kernel) // channels if channels and len(kernel) % channels == 0 else 1
    rows = kernel.reshape(positions, -1, kernel.shape[1])
    step = max(1, TRANSPOSE_ROWS // positions)
    weight = np.empty(rows.shape[::-1], kernel.dtype)
    for start in range(0, rows.shape[1], step):
        weight[:, start : start + step] = rows[:, start : start + step].T
    return LayerWeights(layer.name, weight.reshape(len(weight), -1), bias)


def _kernel_and_bias(layer: KerasLayer) -> tuple[Floats, Floats | None]:
    kernel, *bias = _arrays(layer, 1 + layer.settings.get("use_bias", True))
    return kernel, bias[0] if bias else None


def _norm_weights(layer: KerasLayer) -> NormWeights:
    """Return a batch norm's tensors, with ones and zeros for a scale and a shift that it goes without."""
    has_scale, has_shift = layer.settings.get("scale", True), layer.settings.get("center", True)
    *trained, mean, variance = _arrays(layer, 2 + has_scale + has_shift)
    scale = trained[0] if has_scale else np.ones_like(mean)
    shift = trained[-1] if has_shift else np.zeros_like(mean)
    return NormWeights(layer.name, [scale, shift, mean, variance], layer.settings["epsilon"])


def _arrays(layer: KerasLayer, count: int) -> Sequence[Floats]:
    """Return the layer's arrays, which must be this many."""
    if len(layer.arrays) != count:
        fault = "is missing" if len(layer.arrays) < count else "is extra"
        raise VGGError(f"a tensor of {layer.name} {fault}: it has {len(layer.arrays)}, not {count}")
    return layer.arrays
