"""Writing a model as a state dict for torchvision's VGG, which gives the same scores at the training size."""

from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from vggnet.architecture import Architecture, BatchNorm, Conv, Dropout, FullyConnected, GlobalPool, Layer, MaxPool, ReLU
from vggnet.errors import VGGError
from vggnet.utils.files import replacing
from vggnet.weights.formats.tensor_file import narrowed
from vggnet.weights.model import Convention, Model

POOLED_SIDE = 7
"""torchvision pools or stretches the last map to this."""
WIDENING = 8
"""From its last map's 512 channels to its hidden layers' 4096."""
MAX_MEAN_SHIFT = 1 / 255
"""From torchvision's mean. Padding has the mean's colour, so no weights can make up for another one at the edges."""


class LinearWeights(NamedTuple):
    weight: Tensor
    bias: Tensor


def write(model: Model, path: Path, float16: bool = False, keep_normalisation: bool = False) -> None:
    """Write the state dict. It takes torchvision's usual input, unless it is to `keep_normalisation`."""
    architecture = model.architecture
    if architecture.head:  # a trunk has no size
        architecture.check_square("torchvision's VGG")
    tensors = {key: torch.from_numpy(array) for key, array in model.tensors.items()}
    for layer in architecture.layers:
        if isinstance(layer, Conv) and not layer.bias:  # all of torchvision's have one
            tensors[f"{layer.name}.bias"] = torch.zeros(layer.channels)
    trunk = [layer for layer in architecture.trunk_layers if not isinstance(layer, Dropout)]
    _check_trunk(architecture, trunk)
    if not keep_normalisation:
        tensors |= _fold_normalisation(model.convention, trunk[0].name, tensors)
    state = {
        f"features.{index}.{key.partition('.')[2]}": tensor
        for index, layer in enumerate(trunk)
        for key, tensor in tensors.items()
        if key.startswith(f"{layer.name}.")
    }
    if architecture.head:
        for index, (weight, bias) in enumerate(_classifier(architecture, tensors)):
            state |= {f"classifier.{3 * index}.weight": weight.flatten(1), f"classifier.{3 * index}.bias": bias}
    if float16:
        arrays = narrowed({key: tensor.numpy() for key, tensor in state.items()})
        state = {key: torch.from_numpy(array) for key, array in arrays.items()}
    with replacing(path) as draft, draft.open("wb") as file:
        try:
            torch.save({key: tensor.contiguous() for key, tensor in state.items()}, file)
        except RuntimeError as error:  # from closing the archive after a failed write, whose error says more
            raise error.__context__ or error from None


def _check_trunk(architecture: Architecture, trunk: list[Layer]) -> None:
    """Refuse a layer that torchvision's `features` cannot have in that place."""
    if architecture.in_channels != 3:
        raise VGGError(
            f"torchvision's VGG takes 3 channels, and {architecture.names[0]} takes {architecture.in_channels}: "
            "export to .onnx or .safetensors"
        )
    if not trunk:
        raise _unsupported_layer(architecture.head[0] if architecture.head else architecture.layers[0])
    has_norms = any(isinstance(layer, BatchNorm) for layer in trunk)
    shapes = architecture.shapes()
    for before, layer in zip([None, *trunk], trunk, strict=False):
        match layer:
            case Conv(kernel=3, stride=1, padding=1, groups=1, has_plain_window=True) if type(layer) is Conv:
                fits = before is None or isinstance(before, ReLU | MaxPool)
            case BatchNorm(epsilon=1e-5):
                fits = isinstance(before, Conv)
            case ReLU():
                fits = isinstance(before, BatchNorm if has_norms else Conv)
            case MaxPool(halves=True) if isinstance(before, ReLU):
                fits = shapes[layer.name].height == shapes[before.name].height // 2
            case _:
                fits = False
        if not fits:
            raise _unsupported_layer(layer)


def _fold_normalisation(convention: Convention, first: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the first convolution's weight and bias, changed to take torchvision's normalisation."""
    mean, std, usual_mean, usual_std = torch.tensor([*astuple(convention), *astuple(Convention())], dtype=torch.float64)
    if (mean - usual_mean).abs().max() > MAX_MEAN_SHIFT:
        raise VGGError(
            "the model was trained with another mean than torchvision's, which would change its scores: "
            "add --keep-normalisation and normalise as it says, or export to .onnx"
        )
    weight = tensors[f"{first}.weight"].double()
    bias = tensors[f"{first}.bias"] + weight.sum(dim=(2, 3)) @ ((usual_mean - mean) / std)
    return {f"{first}.weight": (weight * (usual_std / std)[:, None, None]).float(), f"{first}.bias": bias.float()}


def _classifier(architecture: Architecture, tensors: dict[str, Tensor]) -> list[LinearWeights]:
    """Return the head as three linear layers. Where it has fewer, the others pass their input on."""
    channels, side, _ = architecture.shapes()[architecture.trunk_layers[-1].name]
    classes = architecture.class_count
    names = [layer.name for layer in _linear_layers(architecture, side)]
    linears = [LinearWeights(tensors[f"{name}.weight"], tensors[f"{name}.bias"]) for name in names]
    linears[-1] = LinearWeights(*(tensor[:classes].clone() for tensor in linears[-1]))  # boxes may follow the scores
    linears[0] = linears[0]._replace(weight=_for_pooled_map(linears[0].weight, side))
    if len(linears) == 1:  # ReLU would drop a negative score, so each is carried as two parts
        positive = torch.eye(max(WIDENING * channels, 2 * classes), classes)
        split = positive - positive.roll(classes, 0)
        first = LinearWeights(split @ linears[0].weight, split @ linears[0].bias)
        linears = [first, LinearWeights(split.T, torch.zeros(classes))]
    if len(linears) == 2:
        hidden = len(linears[0].bias)
        linears.insert(1, LinearWeights(torch.eye(hidden), torch.zeros(hidden)))
    return linears


def _linear_layers(architecture: Architecture, side: int) -> list[FullyConnected]:
    """Return the head's linear layers, which must be at most three with ReLUs between them.

    The first must cover the last map, of this side, or take its mean.
    """
    layers = [layer for layer in architecture.head if not isinstance(layer, Dropout)]
    is_pooled = type(layers[0]) is GlobalPool  # and not its subclass, the maximum
    linears: list[FullyConnected] = []
    for index, layer in enumerate(layers[1:] if is_pooled else layers):
        match layer:
            case FullyConnected(groups=1, padding=0, has_plain_window=True) if index in (0, 2, 4):
                linears.append(layer)
            case ReLU() if index % 2 and layer is not layers[-1]:
                pass
            case _:
                raise _unsupported_layer(layer)
    first = linears[0]
    averages = is_pooled or (len(linears) == first.kernel == first.stride == 1)
    fits = (side <= POOLED_SIDE or side % POOLED_SIDE == 0) if averages else first.kernel == side <= POOLED_SIDE
    if not fits:
        raise _unsupported_layer(first)
    return linears


def _for_pooled_map(weight: Tensor, side: int) -> Tensor:
    """Return the (outputs, channels * 49) weight that computes from torchvision's 7x7 map what ours does from our map.

    `weight` is (outputs, channels, side, side), or (outputs, channels, 1, 1) if it takes the map's mean.
    """
    if weight.shape[-1] == side == POOLED_SIDE:
        return weight.flatten(1)
    stretch = functional.adaptive_avg_pool1d(torch.eye(side, dtype=torch.float64), POOLED_SIDE)
    undo = torch.linalg.pinv(stretch).T.float()
    undo = undo if weight.shape[-1] == side else undo.mean(dim=0, keepdim=True)
    return torch.flatten(undo.T @ weight @ undo, 1)


def _unsupported_layer(layer: Layer) -> VGGError:
    return VGGError(f"torchvision's VGG has no layer like {layer.name} there: export to .onnx or .safetensors")
