"""A network's layers as ONNX nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vggnet.architecture import (
    LRN,
    AveragePool,
    BatchNorm,
    Conv,
    Dropout,
    GlobalMaxPool,
    GlobalPool,
    L2Pool,
    Layer,
    MaxPool,
    ReLU,
)
from vggnet.architecture.layers import L2_POOL_EPSILON, Window
from vggnet.errors import VGGError
from vggnet.weights.formats.onnx.graph import Graph, Value
from vggnet.weights.model import Model

PAD_MODES = {"reflect": "reflect", "replicate": "edge"}
"""ONNX's names for the kinds of padding that its convolution lacks."""


def add_network(graph: Graph, model: Model, weights: Mapping[str, Value], image: Value, scope: str = "layers") -> Value:
    """Append the network for (N, C, H, W) values in [0, 1], and return its score map, or a trunk's last map.

    `weights` are the model's tensors in the graph. Copies of the network share them, each with a `scope` for its names.
    """
    architecture = model.architecture
    mean, std = np.array([model.convention.mean, model.convention.std], np.float32).reshape(2, -1, 1, 1)
    x = graph.add("Div", graph.add("Sub", image, mean), std)
    for layer in architecture.layers:
        inputs = architecture.input_channels[layer.name]
        shapes = layer.parameters(inputs) | layer.statistics(inputs)
        tensors = [weights[f"{layer.name}.{role}"] for role, shape in shapes.items() if shape]  # not the counter
        x = _add_layer(graph, f"{scope}/{layer.name}", layer, x, tensors, inputs)
    if not architecture.head:
        return x
    return graph.add("Slice", x, [0], [architecture.class_count], [1])  # boxes may follow the scores


def add_scores(graph: Graph, score_map: Value) -> Value:
    """Append the (N, classes) means of a score map."""
    return graph.add("Flatten", graph.add("GlobalAveragePool", score_map))


def _add_layer(graph: Graph, name: str, layer: Layer, x: Value, tensors: Sequence[Value], inputs: int) -> Value:
    """Append the nodes that compute a layer with this number of input channels."""
    match layer:
        case Conv():
            return _add_conv(graph, name, layer, x, tensors)
        case MaxPool():
            return graph.add("MaxPool", x, name=name, ceil_mode=layer.round_up, **_window(layer))
        case AveragePool():
            return graph.add(
                "AveragePool", x, name=name, ceil_mode=layer.round_up, count_include_pad=1, **_window(layer)
            )
        case GlobalMaxPool():
            return graph.add("GlobalMaxPool", x, name=name)
        case GlobalPool():
            return graph.add("GlobalAveragePool", x, name=name)
        case L2Pool():
            windows = np.array([[layer.window]] * inputs, np.float32)
            mean = graph.add("Conv", graph.add("Pow", x, np.float32(2)), windows, group=inputs, **_window(layer))
            return graph.add("Sqrt", graph.add("Add", mean, np.float32(L2_POOL_EPSILON)), name=name)
        case BatchNorm():
            return graph.add("BatchNormalization", x, *tensors, name=name, epsilon=float(layer.epsilon))
        case ReLU():
            return graph.add("Relu", x, name=name)
        case LRN() if layer.size % 2:
            alpha = float(layer.alpha * layer.size)  # ONNX divides it by the size
            return graph.add(
                "LRN", x, name=name, size=layer.size, alpha=alpha, beta=float(layer.beta), bias=float(layer.k)
            )
        case Dropout():
            return x
    raise VGGError(f"ONNX has no operator that computes {layer}: export to .safetensors")


def _add_conv(graph: Graph, name: str, conv: Conv, x: Value, tensors: Sequence[Value]) -> Value:
    """Append a convolution. Padding that is not zeros takes a node of its own."""
    before, after = conv.padding, conv.padding + conv.extra_padding
    if after and conv.padding_mode != "zeros":
        x = graph.add("Pad", x, [0, 0, before, before, 0, 0, after, after], mode=PAD_MODES[conv.padding_mode])
        before = after = 0
    window = _window(conv) | {"pads": [before, before, after, after], "dilations": [conv.dilation] * 2}
    return graph.add("Conv", x, *tensors, name=name, group=conv.groups, **window)


def _window(layer: Window) -> dict[str, Any]:
    return {"kernel_shape": [*layer.kernel_shape], "strides": [layer.stride] * 2, "pads": [layer.padding] * 4}
