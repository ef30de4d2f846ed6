"""Putting a state dict's tensors into an architecture that the user gives, by their shapes and order."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

from vggnet.architecture import Architecture, BatchNorm, Conv, FullyConnected, Layer
from vggnet.errors import VGGError
from vggnet.utils.text import count_and_examples, first_few
from vggnet.weights import conventions
from vggnet.weights.conventions import TORCHVISION, InputSpec
from vggnet.weights.formats.assembly import LayerWeights, NormWeights, make_model
from vggnet.weights.formats.pytorch.state import Weights, are_numbered, by_name
from vggnet.weights.model import Floats, Model


def fit(architecture: Architecture, layers: Sequence[Weights], stated: InputSpec | None, is_ordered: bool) -> Model:
    """Return the model in which each of the architecture's layers has the first unused tensors of its size.

    A module's tensors are saved in the order of definition, which need not be that of use. So only layers of one size
    go by order, and if the architecture's names are the file's, none do.
    """
    if architecture.has_branches:
        raise VGGError("an architecture with branches cannot be given: a RepVGG is read by its own keys")
    shapes = architecture.tensor_shapes
    wanted = [layer for layer in architecture.layers if isinstance(layer, Conv | BatchNorm)]
    unused = {layer.name: layer for layer in layers}
    names = {name.replace(".", "_"): name for name in unused}
    is_named = all(layer.name in names for layer in wanted)
    tensors: dict[str, Floats] = {}
    for layer in wanted:
        shape = shapes[f"{layer.name}.weight"]
        theirs = unused[names[layer.name]] if is_named else _next(layer, shape, list(unused.values()), is_ordered)
        del unused[theirs.name]
        tensors |= {f"{layer.name}.{role}": array for role, array in _tensors(layer, shape, theirs).items()}
    if unused:
        raise VGGError(f"it has layers with no place in {architecture.name}: {count_and_examples(list(unused))}")
    spec = stated or _known_input(tensors[f"{wanted[0].name}.weight"], architecture)
    if stated and stated.size:
        architecture.check_square(f"the convention's @{stated.size}")
    if architecture.image_width:
        return make_model(architecture, tensors, spec)
    return make_model(replace(architecture, size=spec.size or architecture.size), tensors, spec)


def _next(layer: Layer, shape: tuple[int, ...], unused: Sequence[Weights], is_ordered: bool) -> Weights:
    """Return the first of the unused layers whose weight could have this shape."""
    fitting = [theirs for theirs in unused if _size(_shape(theirs)) == _size(shape)]
    if not fitting:
        flat = f", or {_size(shape)}" if isinstance(layer, FullyConnected) else ""
        left = first_few([f"{theirs.name} {_shape(theirs)}" for theirs in unused]) or "none"
        raise VGGError(f"the architecture's {layer.name} needs a weight of shape {shape}{flat}; those left are {left}")
    if are_numbered(fitting):
        return by_name(fitting)[0]
    if not is_ordered:
        raise VGGError(
            f"it does not record which of {first_few([theirs.name for theirs in fitting])} comes first: give the "
            "architecture's layers the file's names, with _ for each dot"
        )
    return fitting[0]


def _shape(layer: Weights) -> tuple[int, ...]:
    return (layer.weight if isinstance(layer, LayerWeights) else layer.arrays[0]).shape


def _size(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a weight's shape with its filters flattened, as a linear layer has them."""
    return (shape[0], prod(shape[1:])) if len(shape) > 1 else shape


def _tensors(layer: Layer, shape: tuple[int, ...], theirs: Weights) -> dict[str, Floats]:
    """Return their tensors by their roles in our layer, whose weight has this shape."""
    if isinstance(layer, BatchNorm) and isinstance(theirs, NormWeights):
        return theirs.tensors(shape[0])
    if not (isinstance(layer, Conv) and isinstance(theirs, LayerWeights)):
        raise VGGError(f"{theirs.name} is another kind of layer than the architecture's {layer.name}")
    needed = _size(shape) if isinstance(layer, FullyConnected) and theirs.weight.ndim == 2 else shape
    if theirs.weight.shape != needed:
        raise VGGError(f"{theirs.name} has shape {theirs.weight.shape}, and the architecture's {layer.name} {needed}")
    if layer.bias == (theirs.bias is None):
        has, setting = ("no", "false") if layer.bias else ("a", "true")
        raise VGGError(f'{theirs.name} has {has} bias: give the architecture\'s {layer.name} "bias": {setting}')
    theirs.check(*needed[1:])
    return theirs.tensors(*shape[1:])


def _known_input(first: Floats, architecture: Architecture) -> InputSpec:
    """Return the input that the first filters tell. If they do not, ask the user."""
    widths = [layer.channels for layer in architecture.head if isinstance(layer, Conv)]
    if spec := conventions.by_weights(first, widths):
        return spec
    if conventions.by_filters(first) is TORCHVISION:
        return TORCHVISION
    raise conventions.unrecognised(first)
