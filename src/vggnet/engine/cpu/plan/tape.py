"""What a forward pass saves for the backward one: a bit for each ReLU's output and a byte for each max-pool's.

Only LRN and L2 pools need values. A tape is an array with a row of floats for each image.
"""

from collections.abc import Iterator
from typing import NamedTuple

from vggnet.architecture import GlobalMaxPool, L2Pool, MaxPool, Shape
from vggnet.engine.cpu.kernels.jobs import NO_MAP, Address, Map
from vggnet.engine.cpu.kernels.memory import ceil_div
from vggnet.engine.cpu.runtime.target import CACHE_LINE, LANES, MASK_GROUP, round_up
from vggnet.engine.plan import Plan


class Saved(NamedTuple):
    """One stage's part of the tape."""

    relu_mask: Map = NO_MAP
    input: Map = NO_MAP
    output: Map = NO_MAP
    """An L2 pool's output, or a max-pool's winners."""
    hashes: Map = NO_MAP
    """Those of a max-pool's input. Only the forward pass needs them, so they lie in its workspace."""

    def image(self, index: int) -> Saved:
        return Saved(*(maps.image(index) for maps in self))


def winners_shape(pooled: Shape) -> Shape:
    """Return the shape of a max-pool's winners, in floats. They are a byte each, and written as whole vectors."""
    return pooled._replace(channels=round_up(pooled.channels, LANES) // 4)


def tape_length(plan: Plan) -> int:
    """Return the floats in one image's tape."""
    return sum(_length(maps) for _, _, maps in _entries(plan))


def lay_out(plan: Plan, address: Address, images: int) -> list[Saved]:
    """Return each stage's part of a tape that starts at `address`."""
    tape = [Saved()] * len(plan.stages)
    image_stride = tape_length(plan)
    for index, field, maps in _entries(plan):
        placed = maps._replace(address=address, images=images, image_stride=image_stride)
        tape[index] = tape[index]._replace(**{field: placed})
        address += _length(maps)
    return tape


def _length(maps: Map) -> int:
    return round_up(maps.height * maps.row_stride, CACHE_LINE)


def _entries(plan: Plan) -> Iterator[tuple[int, str, Map]]:
    """Yield all that is saved for one image: the stage's index, the field of `Saved`, and its layout."""
    if not plan.needs_grad:
        return
    for index, stage in enumerate(plan.stages):
        input, output = plan.shapes[index : index + 2]
        if stage.relu:
            groups = output._replace(channels=ceil_div(output.channels, MASK_GROUP))
            row_stride = ceil_div(groups.width * groups.channels * MASK_GROUP, 32)
            yield index, "relu_mask", Map.dense(0, 1, groups)._replace(row_stride=row_stride)
        if stage.lrn or isinstance(stage.pool, L2Pool):
            yield index, "input", Map.dense(0, 1, input, multiple=1)
        if isinstance(stage.pool, L2Pool):
            yield index, "output", Map.dense(0, 1, output, multiple=1)
        if isinstance(stage.pool, MaxPool | GlobalMaxPool):
            yield index, "output", Map.dense(0, 1, winners_shape(output), multiple=1)
