"""A test protocol as ONNX nodes, from a photo of any size to its probabilities or numbers.

The nodes follow `images.protocols` and `images.geometry`, with sizes that are known only when the graph runs.
A size is (height, width).
"""

from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np

from vggnet.images.channels import LUMA
from vggnet.images.protocols import METHODS, Method, Protocol, centre, corners_and_centre, whole
from vggnet.weights.formats.onnx.graph import Graph, Value
from vggnet.weights.formats.onnx.network import add_network, add_scores
from vggnet.weights.model import Model

SIDES = 2, 3
"""The axes of height and width."""
GRID = 5


def add_protocol(graph: Graph, model: Model, protocol: Protocol, weights: Mapping[str, Value], photo: Value) -> Value:
    """Append all the steps from (H, W, 3) bytes to the (classes,) answer. Each method and scale counts the same."""
    architecture = model.architecture
    crop = architecture.size, architecture.image_width or architecture.size
    pixels = graph.cast(graph.add("Unsqueeze", graph.add("Transpose", photo, perm=[2, 0, 1]), [0]), np.float32)
    groups = []
    for scale in protocol.scales:
        image = _rescale(graph, pixels, [side * scale // min(crop) for side in crop])
        image = _grey(graph, image) if architecture.in_channels == 1 else image
        image = graph.add("Div", image, np.float32(255))
        for method in METHODS[protocol.name]:
            views = _views(graph, image, method, crop)
            if protocol.mirror:
                backwards = [-1], [np.iinfo(np.int64).min], SIDES[1:], [-1]
                views = graph.add("Concat", views, graph.add("Slice", views, *backwards), axis=0)
            scores = add_scores(graph, add_network(graph, model, weights, views, f"views{len(groups)}"))
            values = scores if protocol.averages_scores else _outputs(graph, scores, model)
            groups.append(graph.add("ReduceMean", values, [0], keepdims=0))
    mean = graph.add("Mean", *groups)
    return _outputs(graph, mean, model) if protocol.averages_scores else mean


def _outputs(graph: Graph, scores: Value, model: Model) -> Value:
    return graph.add({"classify": "Softmax", "multi-label": "Sigmoid", "regress": "Identity"}[model.task.name], scores)


def _size(graph: Graph, image: Value) -> Value:
    return graph.add("Shape", image, start=SIDES[0])


def _rescale(graph: Graph, image: Value, covered: Sequence[int]) -> Value:
    """Append Pillow's bilinear resize to the least size that covers this one. It rounds after each direction."""
    size = _size(graph, image)
    shorter = graph.add("ReduceMin", size)
    rounded_up = graph.add("Sub", graph.add("Add", graph.add("Mul", shorter, covered), size), [1])
    scale = graph.add("ReduceMax", graph.add("Div", rounded_up, size))
    wanted = graph.add("Div", graph.add("Mul", size, scale), shorter)
    for side in 1, 0:
        kept = graph.add("Shape", image)
        changed = graph.add("Concat", graph.add("Shape", image, end=SIDES[0]), wanted, axis=0)
        shape = graph.add("Where", np.arange(4) == SIDES[side], changed, kept)
        image = _round(graph, graph.add("Resize", image, "", "", shape, mode="linear", antialias=1, exclude_outside=1))
    return image


def _round(graph: Graph, values: Value) -> Value:
    """Round halves up, as Pillow does and ONNX's `Round` does not."""
    return graph.add("Floor", graph.add("Add", values, np.float32(0.5)))


def _grey(graph: Graph, image: Value) -> Value:
    shares = np.round(np.multiply(LUMA, 1 << 16)) / (1 << 16)  # Pillow's, with which float32 sums exactly
    return _round(graph, graph.add("Conv", image, shares.astype(np.float32).reshape(1, 3, 1, 1)))


def _views(graph: Graph, image: Value, method: Method, crop: Sequence[int]) -> Value:
    """Append the batch of a method's views of a rescaled image."""
    if method is whole:
        return image
    slack = graph.add("Sub", _size(graph, image), crop)
    corners = []
    if method is not centre:
        last = 1 if method is corners_and_centre else GRID - 1
        steps = product(range(last + 1), repeat=2)
        corners += [graph.add("Div", graph.add("Mul", slack, step), [last]) for step in steps]
    if method in (centre, corners_and_centre):
        half = graph.add("Div", graph.cast(slack, np.float32), np.float32(2))
        corners.append(graph.cast(graph.add("Round", half), np.int64))
    crops = (graph.add("Slice", image, corner, graph.add("Add", corner, crop), SIDES) for corner in corners)
    return graph.add("Concat", *crops, axis=0)
