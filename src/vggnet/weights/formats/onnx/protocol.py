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
UNIT = 1 << 22
"""A weight of 1 in the fixed point in which Pillow resamples."""


def add_protocol(graph: Graph, model: Model, protocol: Protocol, weights: Mapping[str, Value], photo: Value) -> Value:
    """Append all the steps from (H, W, 3) bytes to the (classes,) answer. Each method and scale counts the same."""
    architecture = model.architecture
    crop = architecture.size, architecture.image_width or architecture.size
    groups: list[Value] = []
    for scale in protocol.scales:
        pixels = _rescale(graph, photo, [side * scale // min(crop) for side in crop])
        image = graph.cast(graph.add("Unsqueeze", graph.add("Transpose", pixels, perm=[2, 0, 1]), [0]), np.float32)
        image = _grey(graph, image) if architecture.in_channels == 1 else image
        image = graph.add("Div", image, np.float32(255))
        for method in METHODS[protocol.name]:
            views = _views(graph, image, method, crop)
            if protocol.mirror:
                backwards = [-1], [np.iinfo(np.int64).min], SIDES[1:], [-1]
                views = graph.add("Concat", views, graph.add("Slice", views, *backwards), axis=0)
            scores = add_scores(graph, add_network(graph, model, weights, views, f"views{len(groups)}"))
            values = scores if protocol.averages_scores else _outputs(graph, scores, model)
            groups.append(graph.add("ReduceMean", values, axes=[0], keepdims=0))
    mean = graph.add("Mean", *groups)
    return _outputs(graph, mean, model) if protocol.averages_scores else mean


def _outputs(graph: Graph, scores: Value, model: Model) -> Value:
    return graph.add({"classify": "Softmax", "multi-label": "Sigmoid", "regress": "Identity"}[model.task.name], scores)


def _rescale(graph: Graph, photo: Value, covered: Sequence[int]) -> Value:
    """Append the resizing of (H, W, 3) bytes to the least size that covers this one."""
    size = graph.add("Shape", photo, end=2)
    shorter = graph.add("ReduceMin", size)
    rounded_up = graph.add("Sub", graph.add("Add", graph.add("Mul", shorter, covered), size), 1)
    scale = graph.add("ReduceMax", graph.add("Div", rounded_up, size))
    wanted = graph.add("Div", graph.add("Mul", size, scale), shorter)
    for axis in 1, 0:  # in Pillow's order, since each pass rounds
        positions, weights = _taps(graph, graph.add("Gather", size, axis), graph.add("Gather", wanted, axis))
        weights = graph.add("Unsqueeze", graph.cast(weights, np.int32), list(range(2, 4 - axis)))
        samples = graph.cast(graph.add("Gather", photo, positions, axis=axis), np.int32)
        sums = graph.add("ReduceSum", graph.add("Mul", samples, weights), [axis + 1], keepdims=0)
        photo = graph.cast(graph.add("Div", graph.add("Add", sums, np.int32(UNIT // 2)), np.int32(UNIT)), np.uint8)
    return photo


def _taps(graph: Graph, old: Value, new: Value) -> tuple[Value, Value]:
    """Append the (new, taps) positions and weights of Pillow's antialiased bilinear filter along one axis.

    ONNX's `Resize` rounds some pixels the other way, which moves a probability by up to 2e-3. Here lengths are whole
    numbers of 1 / (2 * new) of an old pixel, and weights of 1 / `UNIT`.
    """

    def centres(indices: Value, half_pixel: Value) -> Value:
        return graph.add("Mul", graph.add("Add", graph.add("Mul", indices, 2), 1), half_pixel)

    radius = graph.add("Mul", graph.add("Max", old, new), 2)
    middles = centres(graph.add("Unsqueeze", graph.add("Range", 0, new, 1), [1]), old)
    first = graph.add("Max", graph.add("Div", graph.add("Sub", middles, radius), graph.add("Mul", new, 2)), 0)
    positions = graph.add("Add", first, graph.add("Range", 0, graph.add("Add", graph.add("Div", radius, new), 2), 1))
    distances = graph.add("Abs", graph.add("Sub", centres(positions, new), middles))
    triangle = graph.add("Max", graph.add("Sub", radius, distances), 0)
    weights = graph.add("Where", graph.add("Less", positions, old), triangle, 0)
    total = graph.add("ReduceSum", weights, [1])
    rounded = graph.add("Div", graph.add("Add", graph.add("Mul", weights, 2 * UNIT), total), graph.add("Mul", total, 2))
    return graph.add("Min", positions, graph.add("Sub", old, 1)), rounded


def _grey(graph: Graph, image: Value) -> Value:
    shares = np.round(np.multiply(LUMA, 1 << 16)) / (1 << 16)  # Pillow's, with which float32 sums exactly
    grey = graph.add("Conv", image, shares.astype(np.float32).reshape(1, 3, 1, 1))
    return graph.add("Floor", graph.add("Add", grey, np.float32(0.5)))


def _views(graph: Graph, image: Value, method: Method, crop: Sequence[int]) -> Value:
    """Append the batch of a method's views of a rescaled image."""
    if method is whole:
        return image
    slack = graph.add("Sub", graph.add("Shape", image, start=SIDES[0]), crop)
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
