"""What a forward pass keeps for the backward one: a bit for each ReLU and a byte for each max-pool's output.

Only LRN and L2 pools need values. A tape is an array with a row of floats for each image.
"""

from typing import NamedTuple

from vggnet.architecture import L2Pool, MaxPool, Shape
from vggnet.engine.cpu.jobs import NO_MAP, Map
from vggnet.engine.cpu.kernels.memory import pieces
from vggnet.engine.cpu.target import LINE, SIGN_GROUP
from vggnet.engine.route import Route


class Kept(NamedTuple):
    """One stage's part of the tape."""

    signs: Map = NO_MAP
    source: Map = NO_MAP
    target: Map = NO_MAP

    def image(self, index: int) -> "Kept":
        return Kept(*(maps.image(index) for maps in self))


def tape_length(route: Route) -> int:
    return _offsets(route)[1]


def lay_out(route: Route, address: int, images: int) -> list[Kept]:
    stages, total = _offsets(route)

    def placed(maps: Map) -> Map:
        return maps._replace(address=address + maps.address, images=images, image_stride=total)

    return [Kept(**{role: placed(maps) for role, maps in parts.items()}) for parts in stages]


def _offsets(route: Route) -> tuple[list[dict[str, Map]], int]:
    stages, total = [], 0
    for stage, taken, given in zip(route.stages, route.shapes, route.shapes[1:], strict=False):
        parts = {}
        if stage.relu:
            groups = pieces(given.channels, SIGN_GROUP)
            row = pieces(given.width * groups * SIGN_GROUP, 32)
            parts["signs"] = _room(given._replace(channels=groups), 0)._replace(row_stride=row)
        if stage.lrn or isinstance(stage.pool, L2Pool):
            parts["source"] = _room(taken, taken.channels)
        if isinstance(stage.pool, L2Pool | MaxPool):
            in_a_float = 4 if isinstance(stage.pool, MaxPool) else 1
            parts["target"] = _room(given, pieces(given.channels, in_a_float))
        for role, maps in parts.items() if route.records else ():
            parts[role] = maps._replace(address=total)
            total += pieces(maps.height * maps.row_stride, LINE) * LINE
        stages.append(parts if route.records else {})
    return stages, total


def _room(shape: Shape, pixel_stride: int) -> Map:
    return Map.dense(0, 1, shape, pixel_stride)
