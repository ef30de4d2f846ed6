"""ReLU's backward pass, from one bit a value. A task is one row."""

from vggnet.engine.cpu.jobs import Signs
from vggnet.engine.cpu.kernels.memory import pixel, read
from vggnet.engine.cpu.kernels.simd import Int, Pointer, loop, routine
from vggnet.engine.cpu.target import LANES, SIGN_GROUP


@routine
def _note(values: Pointer, width: Int, stride: Int, groups: Int, signs: Pointer) -> None:
    with loop(0, width) as x, loop(0, groups) as group:
        signs.store_signs(x * groups + group, values + x * stride + group * SIGN_GROUP)


@routine
def _apply(gradient: Pointer, width: Int, stride: Int, groups: Int, signs: Pointer) -> None:
    with loop(0, width) as x, loop(0, groups) as group:
        values, bits = gradient + x * stride + group * SIGN_GROUP, signs.load_signs(x * groups + group)
        for lane in range(0, SIGN_GROUP, LANES):
            values[lane] = values[lane].where_set(bits, lane)


def note_signs(address: int, task: int, scratch: int) -> None:
    maps, signs = read(Signs, address)
    image, y = divmod(task, maps.height)
    _note(pixel(maps, image, y, 0), maps.width, maps.pixel_stride, signs.channels, pixel(signs, image, y, 0))


def relu_backward(address: int, task: int, scratch: int) -> None:
    """In place."""
    maps, signs = read(Signs, address)
    image, y = divmod(task, maps.height)
    _apply(pixel(maps, image, y, 0), maps.width, maps.pixel_stride, signs.channels, pixel(signs, image, y, 0))
