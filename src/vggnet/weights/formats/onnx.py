"""Writing a model as an ONNX graph, with its preprocessing inside and any batch, height and width."""

import json
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper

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
from vggnet.utils.files import replacing
from vggnet.weights.fusion import fused
from vggnet.weights.model import Model

OPSET, IR_VERSION = 17, 8  # of 2022, so that older runtimes read it
MAX_BYTES = 2_000_000_000
"""A protocol buffer holds under 2 GiB."""
PAD_MODES = {"reflect": "reflect", "replicate": "edge"}
"""ONNX's names for the kinds of padding that its convolution lacks."""


class OnnxGraph:
    """A chain of nodes, each of which takes the last one's output first."""

    def __init__(self, name: str, in_channels: int) -> None:
        self.file = helper.make_model(
            helper.make_graph([], name, [_float_tensor("image", "batch", in_channels, "height", "width")], []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="vggnet",
            producer_version=metadata.version("vggnet"),
        )
        self._last = "image"

    def add(self, operator: str, name: str, *constants: ArrayLike, **attributes: Any) -> None:
        """Append a node, whose inputs are the last node's output and then these constants."""
        keys = [f"{name}.{index}" for index in range(len(constants))]
        for key, values in zip(keys, map(np.asarray, constants), strict=True):  # `from_array` would copy twice more
            kind = helper.np_dtype_to_tensor_dtype(values.dtype)
            self.file.graph.initializer.add(name=key, data_type=kind, dims=values.shape, raw_data=values.tobytes())
        self.file.graph.node.append(helper.make_node(operator, [self._last, *keys], [name], name, **attributes))
        self._last = name


def write(model: Model, path: Path) -> None:
    """Write a graph from `image`, (batch, channels, height, width) in [0, 1], to `scores` and `score_map`.

    A trunk gives `features` in their place. A RepVGG is fused.
    """
    model = fused(model)
    if (size := sum(tensor.nbytes for tensor in model.tensors.values())) > MAX_BYTES:
        raise VGGError(f"an ONNX file holds at most 2 GB, and this model has {size / 1e9:.1f}: export to .safetensors")
    architecture = model.architecture
    graph = OnnxGraph(architecture.name, architecture.in_channels)
    mean, std = np.array([model.convention.mean, model.convention.std], np.float32).reshape(2, -1, 1, 1)
    graph.add("Sub", "image/centred", mean)
    graph.add("Div", "image/normalised", std)
    for layer in architecture.layers:
        inputs = architecture.input_channels[layer.name]
        shapes = layer.parameters(inputs) | layer.statistics(inputs)
        tensors = [model.tensors[f"{layer.name}.{role}"] for role, shape in shapes.items() if shape]  # not the counter
        _add_layer(graph, layer, tensors, inputs)
    if architecture.head:
        classes = architecture.class_count
        graph.add("Slice", "score_map", *np.array([[0], [classes], [1]], np.int64))  # boxes may follow the scores
        graph.add("ReduceMean", "scores", axes=[2, 3], keepdims=0)
        score_map = _float_tensor("score_map", "batch", classes, "rows", "columns")
        outputs = [_float_tensor("scores", "batch", classes), score_map]
    else:
        graph.add("Identity", "features")
        channels = architecture.shapes()[architecture.names[-1]].channels
        outputs = [_float_tensor("features", "batch", channels, "rows", "columns")]
    graph.file.graph.output.extend(outputs)
    labels = json.dumps([label.name for label in model.labels])
    properties = {"labels": labels, "size": str(architecture.size)}
    if architecture.image_width:
        properties["image_width"] = str(architecture.image_width)
    if model.protocol and model.protocol.pixel_range:
        properties["pixel_range"] = json.dumps(model.protocol.pixel_range)
    helper.set_model_props(graph.file, properties)
    with replacing(path) as draft:
        onnx.save_model(graph.file, draft, "protobuf")


def _add_layer(graph: OnnxGraph, layer: Layer, tensors: Sequence[ArrayLike], inputs: int) -> None:
    """Append the nodes that compute a layer with this number of input channels."""
    name = f"layers/{layer.name}"
    match layer:
        case Conv():
            _add_conv(graph, name, layer, tensors)
        case MaxPool():
            graph.add("MaxPool", name, ceil_mode=layer.round_up, **_window(layer))
        case AveragePool():
            graph.add("AveragePool", name, ceil_mode=layer.round_up, count_include_pad=1, **_window(layer))
        case GlobalMaxPool():
            graph.add("GlobalMaxPool", name)
        case GlobalPool():
            graph.add("GlobalAveragePool", name)
        case L2Pool():
            graph.add("Pow", f"{name}/squares", np.float32(2))
            windows = np.array([[layer.window]] * inputs, np.float32)
            graph.add("Conv", f"{name}/mean", windows, group=inputs, **_window(layer))
            graph.add("Add", f"{name}/positive", np.float32(L2_POOL_EPSILON))
            graph.add("Sqrt", name)
        case BatchNorm():
            graph.add("BatchNormalization", name, *tensors, epsilon=float(layer.epsilon))
        case ReLU():
            graph.add("Relu", name)
        case LRN() if layer.size % 2:
            factors = {"alpha": layer.alpha * layer.size, "beta": layer.beta, "bias": layer.k}  # it divides by size
            graph.add("LRN", name, size=layer.size, **{key: float(value) for key, value in factors.items()})
        case Dropout():
            pass
        case _:
            raise VGGError(f"ONNX has no operator that computes {layer}: export to .safetensors")


def _add_conv(graph: OnnxGraph, name: str, conv: Conv, tensors: Sequence[ArrayLike]) -> None:
    """Append a convolution. Padding that is not zeros takes a node of its own."""
    before, after = conv.padding, conv.padding + conv.extra_padding
    if after and conv.padding_mode != "zeros":
        pads = np.array([0, 0, before, before, 0, 0, after, after], np.int64)
        graph.add("Pad", f"{name}/padded", pads, mode=PAD_MODES[conv.padding_mode])
        before = after = 0
    window = _window(conv) | {"pads": [before, before, after, after], "dilations": [conv.dilation] * 2}
    graph.add("Conv", name, *tensors, group=conv.groups, **window)


def _window(layer: Window) -> dict[str, list[int]]:
    return {"kernel_shape": [*layer.kernel_shape], "strides": [layer.stride] * 2, "pads": [layer.padding] * 4}


def _float_tensor(name: str, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
