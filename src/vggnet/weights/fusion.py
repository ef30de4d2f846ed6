"""Folding batch norm into filters, and a RepVGG layer's branches into one convolution."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from vggnet.architecture import BatchNorm, BranchedConv, Conv
from vggnet.weights.model import NORM_ROLES, Floats, Model


def scale_and_shift(
    tensors: Mapping[str, Floats], norm: str, epsilon: float
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the scale and shift, each (channels,), that the batch norm of this name applies in eval mode."""
    gain, bias, mean, variance = np.array([tensors[f"{norm}.{role}"] for role in NORM_ROLES], float)
    scale = gain / np.sqrt(variance + epsilon)
    return scale, bias - mean * scale


def fold(
    tensors: Mapping[str, Floats], conv: Conv | None, norm: BatchNorm | None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the scale and shift, by channel, that apply a convolution's bias and then a batch norm to its sums."""
    bias = np.zeros(conv.channels if conv else 1)
    if conv and conv.bias:
        bias += tensors[f"{conv.name}.bias"]
    scale, shift = scale_and_shift(tensors, norm.name, norm.epsilon) if norm else (np.ones(1), np.zeros(1))
    return scale, bias * scale + shift


def fused(model: Model) -> Model:
    """Return a model without branches that computes the same in eval mode. It shares the other layers' tensors."""
    if not model.architecture.has_branches:
        return model
    tensors = dict(model.tensors)
    for layer in model.architecture.layers:
        if isinstance(layer, BranchedConv):
            tensors |= _fuse_branches(layer, model.architecture.input_channels[layer.name], model.tensors)
    plain = model.architecture.fused
    return replace(model, architecture=plain, tensors={key: tensors[key] for key in plain.tensor_shapes})


def _fuse_branches(layer: BranchedConv, inputs: int, tensors: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return the weight and bias of the one convolution that equals the sum of the layer's branches."""
    weight = np.zeros(layer.fused.parameters(inputs)["weight"], np.float32)
    bias = np.zeros(layer.channels)
    centre = layer.padding
    for branch, kernel in layer.branches(inputs).items():
        scale, shift = scale_and_shift(tensors, f"{layer.name}.{branch}.norm", layer.epsilon)
        bias += shift
        if kernel:
            taps = slice(centre - kernel // 2, centre + kernel // 2 + 1)
            filters = tensors[f"{layer.name}.{branch}.conv.weight"]
            weight[:, :, taps, taps] += filters * scale.astype(np.float32)[:, None, None, None]
        else:  # the identity: each filter passes on its own channel, counted within its group
            channels = np.arange(layer.channels)
            weight[channels, channels % (inputs // layer.groups), centre, centre] += scale
    return {f"{layer.name}.weight": weight, f"{layer.name}.bias": bias.astype(np.float32)}
