"""Moves maps and weights from one layout to another."""

from math import inf

import numpy as np

from vggnet.engine.cpu.jobs import Arranging, Axis, Pointwise
from vggnet.engine.cpu.kernels.memory import floats, helper, pixel, read
from vggnet.engine.cpu.target import PANEL


def pointwise(address: int, task: int, scratch: int) -> None:
    """Scale, shift and ReLU, from and to any strides. A task is one row."""
    source, target, finish, adds = read(Pointwise, address)
    image, y = divmod(task, target.height)
    scale, shift, floor = floats(finish.scale), floats(finish.shift), np.float32(0 if finish.relu else -inf)
    for x in range(target.width):
        values, out = floats(pixel(source, image, y, x)), floats(pixel(target, image, y, x))
        for channel in range(target.channels):
            value = values[channel * source.channel_stride] * scale[channel] + shift[channel]
            value = floor if floor > value else value  # unlike max(), this keeps a NaN
            place = channel * target.channel_stride
            out[place] = out[place] + value if adds else value


def arrange_weights(address: int, task: int, scratch: int) -> None:
    """Write weights in the order in which Winograd's kernel reads them. A task is one panel."""
    job = read(Arranging, address)
    width, start = min(PANEL, job.outputs.count - task * PANEL), _offset(job.outputs, task * PANEL)
    for channel in range(job.inputs.count):
        for tap in range(job.taps.count):
            place = _offset(job.inputs, channel) + (job.taps.count - 1 - tap if job.flips else tap) * job.taps.stride
            values = floats(job.source + start + place)
            out = floats(job.target + ((task * job.inputs.count + channel) * job.taps.count + tap) * PANEL)
            for lane in range(PANEL):
                out[lane] = values[lane * job.outputs.stride] if lane < width else np.float32(0)


@helper
def _offset(axis: Axis, index: int) -> int:
    return index // PANEL * axis.panel_stride + index % PANEL * axis.stride
