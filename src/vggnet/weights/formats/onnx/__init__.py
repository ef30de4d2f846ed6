"""Writing a model as an ONNX file, which either states its test protocol or has it inside the graph."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from vggnet.errors import VGGError
from vggnet.images import check_channels
from vggnet.images.protocols import Protocol
from vggnet.utils.files import replacing
from vggnet.weights.formats.onnx.graph import Graph, Value
from vggnet.weights.formats.onnx.network import add_network, add_scores
from vggnet.weights.formats.onnx.protocol import add_protocol
from vggnet.weights.formats.tensor_file import narrowed
from vggnet.weights.fusion import fused
from vggnet.weights.model import Model

MAX_BYTES = 2_000_000_000
"""A protocol buffer holds under 2 GiB."""


def write(model: Model, path: Path, float16: bool = False, end_to_end: bool = False) -> None:
    """Write a graph from `image`, (batch, channels, height, width) in [0, 1], to `scores` and `score_map`.

    A trunk gives `features` in their place. An `end_to_end` graph goes from a `photo`, (height, width, 3) bytes, to
    its `outputs` and `decisions`. A RepVGG is fused.
    """
    model = fused(model)
    tensors = narrowed(model.tensors) if float16 else model.tensors
    if (size := sum(tensor.nbytes for tensor in tensors.values())) > MAX_BYTES:
        raise VGGError(f"an ONNX file holds at most 2 GB, and this model has {size / 1e9:.1f}: export to .safetensors")
    graph = Graph(model.architecture.name)
    weights = {key: graph.constant(tensor, key) for key, tensor in tensors.items() if tensor.shape}
    (_from_photo if end_to_end else _from_image)(graph, model, weights)
    onnx.helper.set_model_props(graph.file, _properties(model))
    with replacing(path) as draft:
        onnx.save_model(graph.file, draft, "protobuf")


def _usual_protocol(model: Model) -> Protocol:
    """Return the protocol by which a model classifies if the user chooses none."""
    return model.protocol or Protocol.named("center", model.architecture.shorter_side)


def _from_image(graph: Graph, model: Model, weights: Mapping[str, Value]) -> None:
    architecture = model.architecture
    image = graph.input("image", np.float32, "batch", architecture.in_channels, "height", "width")
    last_map = add_network(graph, model, weights, image)
    if architecture.head:
        graph.output("scores", add_scores(graph, last_map), "batch", architecture.class_count)
        graph.output("score_map", last_map, "batch", architecture.class_count, "rows", "columns")
    else:
        channels = architecture.shapes()[architecture.names[-1]].channels
        graph.output("features", last_map, "batch", channels, "rows", "columns")


def _from_photo(graph: Graph, model: Model, weights: Mapping[str, Value]) -> None:
    architecture = model.architecture
    check_channels(architecture)
    if not architecture.head:
        raise VGGError(f"this {architecture.name} is a trunk, which gives no answers: leave out --end-to-end")
    if architecture.class_count == 1 and model.task.name == "classify":
        raise VGGError(f"this {architecture.name} gives a single score and no probability: leave out --end-to-end")
    photo = graph.input("photo", np.uint8, "height", "width", 3)
    outputs = add_protocol(graph, model, _usual_protocol(model), weights, photo)
    graph.output("outputs", outputs, architecture.class_count)
    if model.task.name != "regress":
        graph.output("decisions", _add_decisions(graph, model, outputs), architecture.class_count)


def _add_decisions(graph: Graph, model: Model, probabilities: Value) -> Value:
    """Append `Task.decide`, which gives 1 for each label that is the answer under the thresholds, and otherwise 0."""
    limits = model.task.limits(model.names).astype(np.float32)
    reached = graph.cast(graph.add("GreaterOrEqual", probabilities, limits), np.float32)
    if model.task.name == "multi-label":
        return reached
    # Classes that reach a threshold rank first, then those without one, and each rank goes by probability.
    ranks = graph.add("Add", graph.add("Mul", reached, np.float32(4)), np.where(np.isinf(limits), 0, -2).astype("f"))
    return graph.add("Hardmax", graph.add("Add", ranks, probabilities))


def _properties(model: Model) -> dict[str, str]:
    """Return the file's metadata. Every value is JSON."""
    architecture, protocol = model.architecture, _usual_protocol(model)
    properties: dict[str, object] = {"labels": [label.name for label in model.labels], "size": architecture.size}
    if architecture.image_width:
        properties["image_width"] = architecture.image_width
    if protocol.pixel_range:
        properties["pixel_range"] = protocol.pixel_range
    if architecture.head:
        properties |= {"protocol": protocol.name, "scales": protocol.scales, "mirror": protocol.mirror}
        properties |= {"averages_scores": protocol.averages_scores}
        properties |= {"task": model.task.name, "thresholds": dict(model.task.thresholds)}
    return {key: json.dumps(value) for key, value in properties.items()}
