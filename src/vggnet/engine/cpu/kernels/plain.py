"""Layers that no convolution absorbs. A task is one row of the target."""

from math import inf, sqrt

import numpy as np

from vggnet.engine.cpu.jobs import Normalisation, Pointwise, Pooling
from vggnet.engine.cpu.kernels.memory import floats, pixel, read


def pointwise(address: int, task: int, scratch: int) -> None:
    """Scale, shift and ReLU. It also brings a caller's array, whatever its strides, into the engine's layout."""
    source, target, finish = read(Pointwise, address)
    image, y = divmod(task, target.height)
    scale, shift, floor = floats(finish.scale), floats(finish.shift), np.float32(0 if finish.relu else -inf)
    for x in range(target.width):
        values, out = floats(pixel(source, image, y, x)), floats(pixel(target, image, y, x))
        for channel in range(target.channels):
            value = values[channel * source.channel_stride] * scale[channel] + shift[channel]
            out[channel] = floor if floor > value else value  # unlike max(), this keeps a NaN


def max_pool(address: int, task: int, scratch: int) -> None:
    source, target, kernel, stride, padding = read(Pooling, address)
    image, y = divmod(task, target.height)
    top = y * stride - padding
    for x in range(target.width):
        out, left = floats(pixel(target, image, y, x)), x * stride - padding
        for channel in range(target.channels):
            out[channel] = -inf
        for row in range(max(top, 0), min(top + kernel, source.height)):
            for column in range(max(left, 0), min(left + kernel, source.width)):
                values = floats(pixel(source, image, row, column))
                for channel in range(target.channels):
                    value, best = values[channel], out[channel]
                    out[channel] = value if (value > best) | (value != value) else best


def normalise(address: int, task: int, scratch: int) -> None:
    """Local response normalisation. The scratch holds a pixel's squares, with zeros on both sides."""
    source, target, size, constants = read(Normalisation, address)
    image, y = divmod(task, target.height)
    k, alpha, beta = floats(constants)[0], floats(constants)[1], floats(constants)[2]
    for i in range(target.channels + size):
        floats(scratch)[i] = 0
    for x in range(target.width):
        values, out = floats(pixel(source, image, y, x)), floats(pixel(target, image, y, x))
        for channel in range(target.channels):
            floats(scratch + size // 2)[channel] = alpha * values[channel] * values[channel]
            out[channel] = k
        for neighbour in range(size):
            for channel in range(target.channels):
                out[channel] += floats(scratch + neighbour)[channel]
        if beta == 0.75:  # the usual value, for which square roots vectorise
            for channel in range(target.channels):
                out[channel] = values[channel] / sqrt(out[channel] * sqrt(out[channel]))
        else:
            for channel in range(target.channels):
                out[channel] = values[channel] / out[channel] ** beta
