"""Heat maps that show where a class is, and boxes from them for a classifier that predicts none.

Objects of one class that touch get one box, and related classes get nearly the same.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import ndimage

from vggnet.architecture import Architecture, BatchNorm, Conv, Dropout, GlobalMaxPool, Layer, ReLU
from vggnet.images.boxes import Coordinates, Size, centres
from vggnet.images.protocols import Pixels
from vggnet.tasks.ensemble import View
from vggnet.tasks.members import Member
from vggnet.weights import Floats, Model
from vggnet.weights.fusion import scale_and_shift
from vggnet.weights.snapshot import Snapshot

type LayerMaps = dict[str, Floats]
"""One view's (C, h, w) outputs, by the name of the layer."""
type ViewOutputs = Sequence[View[LayerMaps]]
"""One network's outputs for all its views of an image."""

BOX_THRESHOLD = 0.4
"""The share of a heat map's range above which a position is in the object. From 0.3 to 0.45 it matters little."""
OUTSIDE_WEIGHT = 1e-6
"""A view's weight beyond its edges, which counts only where no view reaches."""
EPSILON = 1e-30


def _grad_cam(features: Floats, gradient: Floats) -> Floats:
    """Weigh each channel by its mean gradient (Selvaraju et al., arXiv 1610.02391)."""
    heat: Floats = gradient.mean(axis=1) @ features
    return heat


def _layer_cam(features: Floats, gradient: Floats) -> Floats:
    """Weigh each position by its own positive gradient, which suits shallow layers too (Jiang et al., 2021)."""
    heat: Floats = (gradient.clip(min=0) * features).sum(axis=0)
    return heat


def _spread_evidence(features: Floats, summed_gradients: Floats) -> Floats:
    """Return (classes, positions) heat, from (C, positions) features and (classes, C) gradients summed over positions.

    Channels with a positive gradient show where the evidence is, as in Grad-CAM, but mark only an object's most telling
    part. So each position gets the mean evidence of all, weighted by the cosine between their features and its own.
    """
    directions = features.clip(min=0) / (np.linalg.norm(features, axis=0) + EPSILON)
    evidence = summed_gradients.clip(min=0) @ features
    heat: Floats = (evidence @ directions.T) @ directions / (directions.sum(axis=1) @ directions + EPSILON)
    return heat


HEAT_METHODS: dict[str, Callable[[Floats, Floats], Floats]] = {
    "grad-cam": _grad_cam,
    "layer-cam": _layer_cam,
    "evidence": lambda features, gradient: _spread_evidence(features, gradient.sum(axis=1)[None])[0],
}
"""From (C, positions) features and one class's gradient for them to the (positions,) heat."""


def heat_maps(member: Member, view: Pixels, classes: Sequence[int], layer: str, method: str, threads: int) -> Floats:
    """Return one view's (classes, h, w) heat at a layer, from the gradient of each class's mean score."""
    features = member.backend.activations([view], [layer], threads)[layer]
    if layer == member.model.architecture.score_layer:  # which has a map for each class already
        return features[0, list(classes)]
    flat = features.reshape(features.shape[1], -1)
    gradients = member.backend.class_gradients(features, layer, classes, threads)
    maps = [HEAT_METHODS[method](flat, gradient.reshape(flat.shape)) for gradient in gradients]
    return np.stack(maps).clip(min=0).reshape(-1, *features.shape[2:])


class Evidence:
    """Makes the `evidence` heat maps of one network from all its views at once, with no backward pass.

    They need only each channel's summed gradient. That is estimated by running the head in reverse, with each filter
    summed over its window and each ReLU scaled by how often it was active. It reads a 49th of fc6's weights.
    """

    def __init__(self, model: Model) -> None:
        self._architecture = model.architecture
        self._feature_layer = model.architecture.feature_layer
        head = model.architecture.head
        self._gains = {layer.name: _gains(model, layer) for layer in head if isinstance(layer, Conv | BatchNorm)}
        self.layers = [self._feature_layer, *(layer.name for layer in head if isinstance(layer, ReLU))]
        """The layers whose outputs `maps` needs."""

    def maps(self, views: ViewOutputs, classes: Sequence[int], grid: Size) -> Coordinates:
        """Return (classes, height, width) heat from 0 to 1, on a grid that covers the whole image."""
        heat = _spread_evidence(_all_positions(views, self._feature_layer), self._summed_gradients(views, classes))
        view_heat = []
        for frame, maps in views:
            _, height, width = maps[self._feature_layer].shape
            part, heat = np.split(heat, [height * width], axis=1)
            view_heat.append(View(frame, part.reshape(-1, height, width)))
        return stretch_to_unit(stitch(self._architecture, self._feature_layer, view_heat, grid))

    def _summed_gradients(self, views: ViewOutputs, classes: Sequence[int]) -> Floats:
        """Return (classes, C): each class's gradient for the feature layer, summed over positions."""
        gradients = np.equal.outer(classes, range(self._architecture.class_count)).astype(np.float32)
        following = None
        for layer in reversed(self._architecture.head):  # a pool, of either kind, keeps the gradient's sum
            if isinstance(layer, ReLU):
                gradients *= _active_share(views, layer, following)
            elif (gains := self._gains.get(layer.name)) is not None:
                by_group = gradients.reshape(len(classes), len(gains), -1).swapaxes(0, 1) @ gains
                gradients = by_group.swapaxes(0, 1).reshape(len(classes), -1)
            following = following if isinstance(layer, Dropout) else layer
        return gradients


def _active_share(views: ViewOutputs, relu: ReLU, following: Layer | None) -> Floats:
    """Return (C,): the share of a ReLU's positions that were active, among those that the gradient reaches."""
    if isinstance(following, GlobalMaxPool):  # which sends all of it to each view's winner
        outputs = np.stack([maps[relu.name].max(axis=(1, 2)) for _, maps in views], axis=1)
    else:
        outputs = _all_positions(views, relu.name)
    share: Floats = (outputs > 0).mean(axis=1, dtype=np.float32)
    return share


def _gains(model: Model, layer: Conv | BatchNorm) -> Floats:
    """Return (groups, outputs, inputs): what each output channel gains if an input channel rises by 1 everywhere."""
    if isinstance(layer, BatchNorm):
        return scale_and_shift(model.tensors, layer.name, layer.epsilon)[0].astype(np.float32).reshape(-1, 1, 1)
    blocks = Snapshot.of(model.tensors).blocks(f"{layer.name}.weight")
    summed: Floats = np.concatenate([np.einsum("oiyx->oi", block) for block in blocks])
    return summed.reshape(layer.groups, layer.channels // layer.groups, -1)


def _all_positions(views: ViewOutputs, layer: str) -> Floats:
    """Return a layer's outputs for all views, as (C, positions)."""
    return np.hstack([maps[layer].reshape(len(maps[layer]), -1) for _, maps in views])


def stitch(architecture: Architecture, layer: str, views: Sequence[View[Floats]], grid: Size) -> Coordinates:
    """Interpolate the views' (K, h, w) maps of a layer onto a (K, height, width) grid, averaged where views overlap."""
    total = total_weight = np.zeros(())
    for frame, maps in views:
        known = centres(architecture.up_to(layer), *maps.shape[-2:])
        cells = frame.into(np.outer(np.arange(max(grid)) + 0.5, np.ones(4)), grid)  # the grid's diagonal, as boxes
        across, weight_x = _interpolation(cells[: grid[0], 0], known[0, :, 0], frame.width)
        down, weight_y = _interpolation(cells[: grid[1], 1], known[:, 0, 1], frame.height)
        weight = np.outer(weight_y, weight_x)
        total = total + down @ maps @ across.T * weight
        total_weight = total_weight + weight
    return total / total_weight


def _interpolation(wanted: Coordinates, known: Coordinates, length: int) -> tuple[Coordinates, Coordinates]:
    """Return the (wanted, known) matrix of linear interpolation on one axis, and the view's weight at each place."""
    indices = np.arange(len(known))
    matrix = (1 - np.abs(np.interp(wanted, known, indices)[:, None] - indices)).clip(min=0)
    return matrix, np.where((wanted >= 0) & (wanted <= length), 1, OUTSIDE_WEIGHT)


def stretch_to_unit(maps: Coordinates) -> Coordinates:
    """Stretch each of (K, height, width) maps to run from 0 to 1. One that is flat but for rounding becomes all 0."""
    low, high = maps.min(axis=(1, 2), keepdims=True), maps.max(axis=(1, 2), keepdims=True)
    result: Coordinates = (maps - low) / np.where(high - low > 1e-5 * np.abs(high), high - low, np.inf)
    return result


def box_from_heat(heat: Coordinates, size: Size) -> Coordinates:
    """Return the box around the connected region with the most heat, in the pixels of an image of this size.

    >>> box_from_heat(np.array([[0, 0, 0, 1], [0.8, 0.9, 0, 0]]), (400, 200))
    array([  0., 100., 200., 200.])
    """
    regions, _ = ndimage.label(heat >= BOX_THRESHOLD * heat.max())
    rows, columns = ndimage.find_objects(regions)[np.bincount(regions.ravel(), heat.ravel())[1:].argmax()]
    box: Coordinates = np.multiply([columns.start, rows.start, columns.stop, rows.stop], size * 2)
    return box / (heat.shape[::-1] * 2)
