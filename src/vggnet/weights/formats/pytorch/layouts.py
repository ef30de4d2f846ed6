"""The layouts of state dicts that are known, so that the ReLUs, pools and padding need not be given.

torchvision's       one Sequential of convolutions, whose indices leave gaps for ReLUs and pools; a head
network-slimming's  the same without biases, and with an average pool before the head
the paper's         the convolutions of Table 1 under any names, as in Gatys's vgg_conv.pth; a head
the normalised      AdaIN's and WCT's encoder: a change of colours, then VGG-19 with reflection padding
SSD's               VGG-16 with fc6 and fc7 as convolutions, the first of them dilated
"""

import re
from collections.abc import Sequence
from itertools import accumulate, combinations, pairwise, zip_longest
from pathlib import Path

import numpy as np

from vggnet.architecture import AveragePool, MaxPool
from vggnet.errors import VGGError
from vggnet.utils.text import first_few
from vggnet.weights import conventions
from vggnet.weights.conventions import CAFFE, SSD, TORCHVISION, InputSpec
from vggnet.weights.formats import assembly
from vggnet.weights.formats.assembly import USUAL_BLOCKS, LayerWeights, ModelBuilder, NormWeights, two_heads_error
from vggnet.weights.formats.pytorch.state import Weights, are_numbered, by_name, is_conv
from vggnet.weights.model import Floats, Model

GIVE_ARCHITECTURE = (
    "give its layers in an architecture file, to vggnet.load(architecture=) or vgg export --architecture"
)
TIMM_HEAD = "pre_logits.fc1", "pre_logits.fc2", "head.fc"
JCJOHNSON_HEAD = "classifier.1", "classifier.4", "classifier.6"
USUAL_HEAD = re.compile(r"(^|\.)(classifier|pre_logits)(\.|$)")
"""torchvision's and timm's. Only its name can tell a convolution that covers the last map from one of the trunk."""
SEQUENTIAL_NAME = re.compile(
    r"(fc|linear|dense|hidden|layer|block|[hl]|out|output|logits|final|last)?(_?layer)?_?\d*", re.IGNORECASE
)
"""The names that put linear layers one after another, unlike those of two heads, such as `age` and `gender`."""
MAX_KERNEL = 5
MAX_BLOCKS = 5
PAPER_WIDTHS = 64, 128, 256, 512, 512

NORMALISED_BLOCKS = (2, 5), (9, 12), (16, 19, 22, 25), (29, 32, 35, 38), (42, 45, 48, 51)
"""The convolutions' indices, after the change of colours at 0. WCT's files stop at the first of some block."""
TO_CAFFE_COLOURS = 255 * np.eye(3)[::-1]
SSD_BLOCKS = (0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)
SSD_FC6, SSD_FC7 = 31, 33
SSD_SIZE, SSD_DILATION = 300, 6


def recognise(layers: Sequence[Weights], stated: InputSpec | None, path: Path | None) -> Model:
    """Return the model whose layout these layers have. `path` is that of a file that keeps their order."""
    trunk, rest = _split(layers, is_ordered=bool(path))
    convs = [layer for layer in trunk if isinstance(layer, LayerWeights)]
    is_sequential = _is_sequential(trunk)
    is_only_convs = is_sequential and len(convs) == len(layers)
    if is_only_convs and (model := _normalised(convs, stated) or _ssd(convs, stated)):
        return model
    linears, norms = _head(rest, is_ordered=bool(path))
    _check_biases(trunk, linears, norms)
    first = convs[0].weight
    spec = stated or _known_input(first, linears, path)
    if spec is SSD:
        linears = []  # torchvision publishes it with a head that means nothing
    builder = ModelBuilder(first.shape[1] if first.ndim == 4 else 3)
    # Caffe's pools round up, and ports keep that, but Gatys's module does not.
    round_up = bool(is_sequential and spec and spec.rounds_up)
    lengths = _add_sequential(builder, trunk, bool(linears), round_up) if is_sequential else _add_paper(builder, trunk)

    has_biases = convs[0].bias is not None
    reads_one_position = bool(linears) and linears[0].inputs == builder.channels
    # Code that keeps torchvision's input, biases and head, but has other blocks, keeps its padding and pools too.
    keeps_head = all(USUAL_HEAD.search(linear.name) or linear.name in TIMM_HEAD for linear in linears)
    if lengths not in USUAL_BLOCKS and not (builder.in_channels == 3 and has_biases and keeps_head):
        _require_size(linears, stated, is_checkable=bool(linears) and not reads_one_position)
    if reads_one_position and not has_biases:
        if _parent(trunk[0].name) != "feature":  # network-slimming's name for its trunk
            raise _unknown(f"it does not record how the map is pooled before {linears[0].name}")
        builder.add_pool(AveragePool, round_up=False)
    else:
        if linears or lengths in USUAL_BLOCKS:
            builder.add_pool(MaxPool, round_up)
        if reads_one_position:  # a map that was averaged, or of one position
            if not (conventions.by_filters(first) or (stated and stated.size)):
                builder.size = 2 ** len(lengths)
            builder.add_global_pool()
    builder.add_head(linears, norms)
    return builder.build(spec)


def _split(layers: Sequence[Weights], is_ordered: bool) -> tuple[list[Weights], list[Weights]]:
    """Return the trunk's layers in order, and the others."""
    convs = [layer for layer in layers if is_conv(layer) and not USUAL_HEAD.search(layer.name)]
    if not convs:
        raise _unknown("all its convolutions are in its head")
    if _is_sequential(convs):
        trunk = by_name([layer for layer in layers if _is_sequential([convs[0], layer])])
    else:
        norms = {layer.name: layer for layer in layers if isinstance(layer, NormWeights)}
        trunk = []
        for conv in convs if is_ordered and not are_numbered(convs) else by_name(convs):
            trunk += [conv, *(norm for name, norm in norms.items() if _index_distance(conv.name, name) == 1)]
        if not (is_ordered or are_numbered(convs)):
            raise _unknown("it does not record the order of its convolutions")
    names = {layer.name for layer in trunk}
    rest = [layer for layer in layers if layer.name not in names]
    if not _is_sequential(trunk):
        _paper_blocks(trunk)  # an unknown trunk is a better cause than whatever is left beside it
    return trunk, rest


def _normalised(layers: Sequence[LayerWeights], stated: InputSpec | None) -> Model | None:
    """Return AdaIN's or WCT's encoder, or None if the layers are not its start."""
    colours, *convs = layers
    indices = [0, *(index for block in NORMALISED_BLOCKS for index in block)]
    if not convs or [_index(layer.name) for layer in layers] != indices[: len(layers)]:
        return None
    if colours.weight.shape != (3, 3, 1, 1) or colours.bias is None or convs[0].bias is None:
        return None
    colours.check(3, 1, 1)
    convs[0].check(3, 3, 3)
    # Reflection copies whole pixels, so conv1_1 can make the change of colours, also at the edges.
    matrix, weight = colours.weight[:, :, 0, 0].astype(float), convs[0].weight.astype(float)
    bias = convs[0].bias + weight.sum(axis=(2, 3)) @ colours.bias
    convs[0] = LayerWeights(convs[0].name, np.einsum("ocyx,ci->oiyx", weight, matrix), bias.astype(np.float32))
    builder = ModelBuilder()
    for conv in convs:
        if _index(conv.name) in (block[0] for block in NORMALISED_BLOCKS[1:]):
            builder.add_pool(MaxPool, round_up=True)
        builder.add_conv(conv, kernel=3, padding=1, padding_mode="reflect")
        builder.add_relu()
    if np.allclose(matrix, TO_CAFFE_COLOURS):
        return conventions.check_agrees(builder.build(conventions.NAMED["x/255"]), stated)
    return builder.build(stated)


def _ssd(layers: Sequence[LayerWeights], stated: InputSpec | None) -> Model | None:
    """Return SSD's base network, or None if the layers are not that."""
    indices = [*(index for block in SSD_BLOCKS for index in block), SSD_FC6, SSD_FC7]
    if [_index(layer.name) for layer in layers] != indices or layers[-1].weight.shape[2:] != (1, 1):
        return None
    *convs, fc6, fc7 = layers
    builder = ModelBuilder()
    builder.size = (stated and stated.size) or SSD_SIZE
    remaining = iter(convs)
    for number, block in enumerate(SSD_BLOCKS, 1):
        for _ in block:
            builder.add_conv(next(remaining), kernel=3, padding=1)
            builder.add_relu()
        window = {"kernel": 3, "stride": 1, "padding": 1} if number == 5 else {}
        builder.add_pool(MaxPool, round_up=number == 3, **window)
    builder.add_conv(fc6, kernel=3, padding=SSD_DILATION, dilation=SSD_DILATION)
    builder.add_relu()
    builder.add_conv(fc7)
    builder.add_relu()
    origin = conventions.by_filters(convs[0].weight)
    if origin is CAFFE and not stated:
        raise conventions.ask_for_convention("its first filters are Oxford's, for BGR, and SSD in PyTorch is given RGB")
    return builder.build(stated or origin or SSD)


def _add_sequential(builder: ModelBuilder, trunk: Sequence[Weights], has_head: bool, round_up: bool) -> list[int]:
    """Add a trunk up to its last ReLU, and return its blocks' lengths.

    A gap in the layers' indices stands for a ReLU, or for a ReLU and a pool.
    """
    first = trunk[0]
    if _index(first.name) != 0:
        start = f"{_parent(first.name)}.0" if _parent(first.name) else "layer 0"
        raise _unknown(f"it lacks {start}, or starts with a layer that has no tensors")
    if isinstance(first, NormWeights):
        raise _unknown(f"it starts with the batch norm {first.name}")
    if first.weight.shape == (3, 3, 1, 1):
        raise _unknown(f"its first layer, {first.name}, only converts colours, but the rest is not AdaIN's encoder")
    has_norms = any(isinstance(layer, NormWeights) for layer in trunk)
    lengths = [0]
    for layer, following in zip_longest(trunk, trunk[1:]):
        distance = following and _index_distance(layer.name, following.name)
        if isinstance(layer, NormWeights):
            builder.add_norm(layer)
        elif layer.weight.ndim == 2:
            raise _unknown(f"it does not record what lies between its convolutions and its layer {layer.name}")
        elif max(layer.weight.shape[2:], default=0) > MAX_KERNEL:
            raise _unknown(f"{layer.name} has wide filters, as in AlexNet, whose strides a state dict does not record")
        elif layer.weight.ndim == 4 and (layer.weight.shape[1] != builder.channels or layer.weight.shape[3] % 2 == 0):
            raise _unknown(
                f"{layer.name} has shape {layer.weight.shape}, unlike a VGG's on {builder.channels} channels"
            )
        elif has_norms and distance != 1:  # its place would pass for a pool's
            raise _unknown(f"the batch norm after {layer.name} is missing, or does not follow it at once")
        else:
            builder.add_conv(layer)
            lengths[-1] += 1
        if following is not None and not (isinstance(following, LayerWeights) and following.weight.ndim == 2):
            if distance not in ((1,) if isinstance(following, NormWeights) else (2, 3)):
                raise _gap_error(layer.name, following.name, "ReLU and pool")
            if distance != 1:
                builder.add_relu()
            if distance == 3:
                builder.add_pool(MaxPool, round_up)
                lengths.append(0)
    builder.add_relu()
    if len(lengths) > MAX_BLOCKS:
        raise _unknown("its trunk has more layers without tensors than a VGG's, and a state dict does not say which")
    if has_head and any(usual[:-1] == lengths[:-1] for usual in USUAL_BLOCKS):
        assembly.check_no_conv_missing(lengths)  # no gap shows that the last convolution is missing
    return lengths


def _add_paper(builder: ModelBuilder, trunk: Sequence[Weights]) -> list[int]:
    """Add one of the paper's trunks up to its last ReLU, and return its blocks' lengths."""
    lengths = _paper_blocks(trunk)
    convs = 0
    for layer, following in zip_longest(trunk, trunk[1:]):
        if isinstance(layer, NormWeights):
            builder.add_norm(layer)
        else:
            builder.add_conv(layer, kernel=3, padding=1)
            convs += 1
        if not isinstance(following, NormWeights):
            builder.add_relu()
            if convs in accumulate(lengths[:-1]):
                builder.add_pool(MaxPool, round_up=False)
    return lengths


def _paper_blocks(trunk: Sequence[Weights]) -> list[int]:
    """Return the lengths of the paper's blocks that have these convolutions' names or widths."""
    convs = [layer for layer in trunk if isinstance(layer, LayerWeights)]
    named = assembly.blocks_by_name([conv.name.rpartition(".")[2] for conv in convs])
    for lengths in USUAL_BLOCKS:
        widths = [width for width, length in zip(PAPER_WIDTHS, lengths, strict=True) for _ in range(length)]
        if lengths == named or (not named and widths == [conv.outputs for conv in convs]):
            return lengths
    names = first_few([conv.name for conv in convs])
    if any(conv.name == "fc6" for conv in convs) and convs[0].name == "conv1_1":
        raise _unknown("it is the state dict of a network of ours, which only vggnet.save records in full")
    raise _unknown(f"its convolutions ({names}) are in no known layout, and it does not record its pools and padding")


def _head(layers: Sequence[Weights], is_ordered: bool) -> tuple[list[LayerWeights], dict[str, NormWeights]]:
    """Return the head's linear layers in order, and each batch norm by the name of the layer before it."""
    named = {layer.name: layer for layer in layers}
    if any(name.startswith("pre_logits.") for name in named) and named.keys() <= set(TIMM_HEAD):
        if missing := [name for name in TIMM_HEAD if name not in named]:
            raise VGGError(f"the tensor {missing[0]}.weight is missing")
        layers = [named[name] for name in TIMM_HEAD]
    elif len({name.partition(".")[0] for name in named}) > 1 and len(set(map(_parent, named))) > 1:
        holders = first_few(list(dict.fromkeys(_parent(name) or name for name in named)))
        raise _unknown(f"it has layers in several modules beside its trunk ({holders}), and may not use them all")
    elif are_numbered(layers) or not (is_ordered and _is_chain(layers)):
        layers = by_name(layers)
    norms = {}
    if layers and isinstance(layers[0], NormWeights):
        raise _unknown(f"it does not record where its batch norm {layers[0].name} is")
    for before, layer in pairwise(layers):
        distance = _index_distance(before.name, layer.name)
        if isinstance(layer, NormWeights) and isinstance(before, LayerWeights) and distance == 1:
            norms[before.name] = layer
        elif isinstance(layer, NormWeights):
            raise _unknown(f"it does not record whether its batch norm {layer.name} comes before a ReLU or after it")
        elif distance not in (None, 2, 3):
            raise _gap_error(before.name, layer.name, "ReLU and dropout")
    linears = [layer for layer in layers if isinstance(layer, LayerWeights)]
    _check_one_head(linears)
    return linears, norms


def _is_chain(layers: Sequence[Weights]) -> bool:
    linears = [layer for layer in layers if isinstance(layer, LayerWeights)]
    return all(before.outputs == layer.inputs for before, layer in pairwise(linears))


def _check_one_head(linears: Sequence[LayerWeights]) -> None:
    """Refuse layers that take as many values as each other, unless their names put them in a row."""
    for first, second in combinations(linears, 2):
        if first.weight.shape[1:] == second.weight.shape[1:]:
            parts = zip(first.name.split("."), second.name.split("."), strict=False)
            differing = next((pair for pair in parts if pair[0] != pair[1]), ())
            if not all(map(SEQUENTIAL_NAME.fullmatch, differing)):
                raise two_heads_error(first.name, second.name)


def _check_biases(trunk: Sequence[Weights], linears: Sequence[LayerWeights], norms: dict[str, NormWeights]) -> None:
    """Refuse a layer without a bias among others that have one, since the file may have lost it."""
    convs = [layer for layer in trunk if isinstance(layer, LayerWeights)]
    for layers in (convs, [linear for linear in linears if linear.name not in norms]):
        lacking = [layer.name for layer in layers if layer.bias is None]
        if 0 < len(lacking) < len(layers):
            raise VGGError(f"the tensor {lacking[0]}.bias is missing: if that layer has none, {GIVE_ARCHITECTURE}")


def _require_size(linears: Sequence[LayerWeights], stated: InputSpec | None, is_checkable: bool) -> None:
    """Refuse a trunk that is only like a VGG's, unless a stated size lets the head check its pools and padding."""
    cause = "its layers are no usual VGG's, and it does not record their pools and padding"
    if not is_checkable:
        raise _unknown(cause)
    if not (stated and stated.size):
        raise VGGError(
            f"{cause}: add the training size to the convention, as in --convention x/255@28, so that {linears[0].name} "
            f"can confirm them, or {GIVE_ARCHITECTURE}"
        )


def _known_input(first: Floats, linears: Sequence[LayerWeights], path: Path | None) -> InputSpec | None:
    """Return the input that goes with a state dict's first filters, its head's keys or its hash.

    Models that are fine-tuned in PyTorch keep torchvision's normalisation. A new head on Oxford's trunk often does not
    keep Caffe's, so jcjohnson's keys count only with the published head.
    """
    names, widths = tuple(linear.name for linear in linears), [linear.outputs for linear in linears]
    if spec := conventions.by_weights(first, widths):
        return spec
    origin = conventions.by_filters(first)
    if origin is TORCHVISION or (names == TIMM_HEAD and not origin and first.shape[1:2] == (3,)):
        return TORCHVISION
    if names == JCJOHNSON_HEAD and widths == conventions.PUBLISHED_HEAD:
        return CAFFE
    return conventions.by_hash(path) if path else None


def _is_sequential(layers: Sequence[Weights]) -> bool:
    return all(_index_distance(layers[0].name, layer.name) is not None for layer in layers)


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _index(name: str) -> int:
    return int(name.rpartition(".")[2])


def _index_distance(first: str, second: str) -> int | None:
    """Return the difference of two layers' indices, if they are in one `Sequential`."""
    parent, _, start = first.rpartition(".")
    other, _, end = second.rpartition(".")
    return int(end) - int(start) if parent == other and start.isdecimal() and end.isdecimal() else None


def _gap_error(first: str, second: str, between: str) -> VGGError:
    return _unknown(f"a layer is missing between {first} and {second}, or it has others there than a VGG's {between}")


def _unknown(cause: str) -> VGGError:
    """Return the error for layers that an architecture file could explain."""
    return VGGError(f"{cause}: if it is one chain, {GIVE_ARCHITECTURE}")
