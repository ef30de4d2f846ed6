"""Reads a live torchvision VGG as a `Model`. Unlike a state dict, its modules say exactly what it computes."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import isqrt

from torch import nn

from vggnet.architecture import Architecture, BatchNorm, Conv, FullyConnected, GlobalPool, Layer
from vggnet.architecture.catalog import COLUMNS
from vggnet.architecture.file_format import default_names
from vggnet.architecture.geometry import receptive_field
from vggnet.errors import VGGError
from vggnet.images.protocols import Protocol
from vggnet.nn import compat
from vggnet.nn.convert import as_array, is_customised, match_layer, one_line
from vggnet.nn.network import as_filters
from vggnet.weights import Floats, HoldsModel, Model, Source, conventions, open_model
from vggnet.weights.model import imagenet_labels

IMAGENET_SIZE = 224

type NamedModule = tuple[str, nn.Module]


def open_any(
    source: Source | HoldsModel | nn.Module, convention: str | None = None, layers: Source | Architecture | None = None
) -> Model:
    """Do as `open_model`, but take a torchvision VGG too, or a `Sequential` such as its `features`.

    The model shares a module's float32 tensors on the CPU, and computes what that does in eval mode.
    """
    if isinstance(source, HoldsModel) or not isinstance(source, nn.Module):
        return open_model(source, convention, architecture=layers)
    if layers is not None:
        raise VGGError("a module has its own layers: leave out the architecture")
    stated = None if convention is None else conventions.parse(convention)
    modules = _chain(source)
    architecture = _architecture(source, modules, stated.size if stated else None)
    tensors = {
        f"{name}.{role}": as_array(tensor)
        for name, (_, module) in zip(architecture.names, modules, strict=True)
        for role, tensor in module.state_dict().items()
    }
    first = f"{architecture.names[0]}.weight"
    spec = stated or _usual_input(tensors[first])
    if spec.bgr:
        tensors[first] = tensors[first][:, ::-1].copy()
    is_imagenets = bool(architecture.head) and architecture.class_count == 1000
    has_usual_crop = not architecture.head or (is_imagenets and architecture.size == IMAGENET_SIZE)
    return Model(
        architecture,
        as_filters(architecture, tensors),
        conventions.for_channels(spec, architecture.in_channels).convention,
        imagenet_labels() if is_imagenets else (),
        None if has_usual_crop else Protocol.uncropped(architecture.size),
    )


def _chain(net: nn.Module) -> list[NamedModule]:
    """Return the modules that compute, in order. A last softmax is left out, since our networks give scores."""
    if not _is_container(net):
        raise VGGError(
            "a model is a name, a file, one of vggnet's networks, or a torchvision VGG or its features, "
            f"not {type(net).__name__}"
        )
    modules = [(name, one) for name, one in _leaves("", net) if type(one) not in (nn.Identity, nn.Flatten)]
    if modules and type(modules[-1][1]) in (nn.Softmax, nn.LogSoftmax):
        modules.pop()
    if not (modules and isinstance(modules[0][1], nn.Conv2d)):
        raise VGGError(f"this {type(net).__name__} does not start with a convolution, so it is not a VGG")
    return modules


def _is_vgg(module: nn.Module) -> bool:
    return type(module).forward.__module__ == "torchvision.models.vgg"  # a subclass may have its own `forward`


def _is_container(module: nn.Module) -> bool:
    is_plain = type(module).forward.__module__.startswith(("torch.nn.", "vggnet."))
    return _is_vgg(module) or (isinstance(module, nn.Sequential) and is_plain)


def _leaves(name: str, module: nn.Module) -> Iterator[NamedModule]:
    if is_customised(module):
        raise VGGError(f"{name or 'the network'} has a hook or code of its own, which would not be called: remove it")
    if not _is_container(module):
        yield name, module
        return
    children = compat.child_slots(module)
    for key in ("features", "avgpool", "classifier") if _is_vgg(module) else children:
        if (child := children.get(key)) is None:
            continue
        # A pool to the side that fc6 reads changes nothing at the training size, which `_architecture` checks.
        if not (key == "avgpool" and _is_vgg(module) and _pools_to_square(child)):
            yield from _leaves(f"{name}.{key}".lstrip("."), child)


def _pools_to_square(module: nn.Module) -> bool:
    match module:
        case nn.AdaptiveAvgPool2d(output_size=int(side)):
            return side > 1
        case nn.AdaptiveAvgPool2d(output_size=(int(side), int(other))):
            return side == other > 1
    return False


def _architecture(net: nn.Module, modules: list[NamedModule], size: int | None) -> Architecture:
    """Return the modules' architecture, with the paper's names. Its size is the one that fits fc6, unless stated."""
    layers: list[Layer] = []
    side = None  # of the map that the head flattens
    for name, module in modules:
        if type(module) is nn.Linear:
            kernel = 1
            if not any(isinstance(layer, FullyConnected | GlobalPool) for layer in layers):
                channels = [layer.channels for layer in layers if isinstance(layer, Conv)][-1]
                side = kernel = max(1, isqrt(module.in_features // channels))
                size = size or side * receptive_field(layers).stride
            layers.append(
                FullyConnected("fc", channels=module.out_features, kernel=kernel, bias=module.bias is not None)
            )
        elif layer := match_layer(module):
            layers.append(layer)
        else:
            raise VGGError(f"the model's {name} is {one_line(module)}, and vggnet has no such layer")
    names = default_names(map(type, layers))
    layers = [replace(layer, name=name) for layer, name in zip(layers, names, strict=True)]
    if isinstance(layers[-1], FullyConnected) and "fc8" not in (layer.name for layer in layers):
        layers[-1] = replace(layers[-1], name="fc8")  # as in a model from a file, however short the head
    first = modules[0][1]
    assert isinstance(first, nn.Conv2d)
    architecture = Architecture(_name(layers), tuple(layers), size or IMAGENET_SIZE, in_channels=first.in_channels)
    if side and architecture.shapes()[architecture.score_layer].height > 1:
        raise VGGError(
            f"the head of this {type(net).__name__} reads {side}x{side} positions, too few for {size} pixels"
        )
    return architecture


def _name(layers: list[Layer]) -> str:
    """Return the name of Table 1's column with these convolutions, or else `vgg`."""

    def kernels(trunk: Iterable[Layer]) -> list[tuple[str, int]]:
        return [(layer.name, layer.kernel) for layer in trunk if type(layer) is Conv]

    name = next((name for name, column in COLUMNS.items() if kernels(column.trunk()) == kernels(layers)), "vgg")
    return f"{name}_bn" if any(isinstance(layer, BatchNorm) for layer in layers) else name


def _usual_input(first_weight: Floats) -> conventions.InputSpec:
    """Return torchvision's input, unless the first filters show that they take another."""
    if (channels := first_weight.shape[1]) != 3:
        raise conventions.ask_for_convention(f"the model has {channels} input channel(s), unlike torchvision's")
    origins = {conventions.by_filters(weight) for weight in (first_weight, first_weight[:, ::-1])}
    if origins - {None, conventions.TORCHVISION}:
        raise conventions.ask_for_convention("the model has Oxford's filters, which do not take torchvision's input")
    return conventions.TORCHVISION
