"""Distances between two maps, pixel by pixel. The gradient takes the first map's place while that is in cache."""

import numpy as np

from vggnet.engine.backend import ABSOLUTE, CHARBONNIER, SQUARED, UNIT_EPSILON
from vggnet.engine.cpu.kernels.jobs import CompareJob
from vggnet.engine.cpu.kernels.memory import doubles, fill, floats, pixel, read, reduction
from vggnet.engine.cpu.kernels.ties import differ_by_rounding


def compare(address: int, task: int, scratch: int) -> None:
    """Add up the distances of a row's pixels. Each pixel's gradient goes to the scratch first. A task is one row."""
    job = read(CompareJob, address)
    image, row = divmod(task, job.x.height)
    channels = job.x.channels
    is_steep = job.kind == ABSOLUTE or job.kind == CHARBONNIER  # at zero, where rounding would decide the gradient
    total = np.float64(0)
    for column in range(job.x.width):
        x, y = pixel(job.x, image, row, column), pixel(job.y, image, row, column)
        if job.kind == ABSOLUTE:
            distance = _absolute(x, y, job.weights, channels, scratch)
        elif job.kind == CHARBONNIER:
            distance = _charbonnier(x, y, job.weights, channels, scratch)
        elif job.kind == SQUARED:
            distance = _squared(x, y, job.weights, channels, scratch)
        else:
            distance = _unit_squared(x, y, job.weights, channels, scratch)
        weight = floats(pixel(job.mask, image, row, column))[0]
        total += weight * distance
        if job.needs_grad:
            if is_steep and floats(pixel(job.tied, image, row, column))[0] and differ_by_rounding(x, y, channels):
                fill(scratch, channels, 0.0)
            for channel in range(channels):
                floats(x)[channel] = weight * floats(scratch)[channel]
    doubles(job.totals)[task] = total


@reduction
def _absolute(x: int, y: int, weights: int, channels: int, grad: int) -> np.float32:
    total = np.float32(0)
    for channel in range(channels):
        weight, difference = floats(weights)[channel], floats(x)[channel] - floats(y)[channel]
        total += weight * abs(difference)
        floats(grad)[channel] = weight if difference > 0 else -weight if difference < 0 else difference
    return total


@reduction
def _charbonnier(x: int, y: int, weights: int, channels: int, grad: int) -> np.float32:
    total, squared_epsilon = np.float32(0), floats(weights)[channels]
    for channel in range(channels):
        weight, difference = floats(weights)[channel], floats(x)[channel] - floats(y)[channel]
        root = np.sqrt(difference * difference + squared_epsilon)
        total += weight * root
        floats(grad)[channel] = weight * difference / root
    return total


@reduction
def _squared(x: int, y: int, weights: int, channels: int, grad: int) -> np.float32:
    total = np.float32(0)
    for channel in range(channels):
        weight, difference = floats(weights)[channel], floats(x)[channel] - floats(y)[channel]
        total += weight * difference * difference
        floats(grad)[channel] = weight * (difference + difference)
    return total


@reduction
def _squared_length(values: int, channels: int) -> np.float32:
    total = np.float32(0)
    for channel in range(channels):
        total += floats(values)[channel] * floats(values)[channel]
    return total


@reduction
def _unit_squared(x: int, y: int, weights: int, channels: int, grad: int) -> np.float32:
    """Return the squared distance once both pixels have unit length."""
    a, b, out = floats(x), floats(y), floats(grad)
    length = np.sqrt(_squared_length(x, channels))
    to_unit = np.float32(1) / (length + np.float32(UNIT_EPSILON))
    other_to_unit = np.float32(1) / (np.sqrt(_squared_length(y, channels)) + np.float32(UNIT_EPSILON))
    total = along = np.float32(0)
    for channel in range(channels):
        # In this form equal pixels give exactly zero, however the multiplications are fused.
        difference = (a[channel] - b[channel]) * to_unit + b[channel] * (to_unit - other_to_unit)
        weighted = floats(weights)[channel] * difference
        total += weighted * difference
        along += weighted * a[channel]
        out[channel] = weighted
    along = along * to_unit / length if length else np.float32(0)
    for channel in range(channels):
        out[channel] = (out[channel] - along * a[channel]) * (to_unit + to_unit)
    return total
