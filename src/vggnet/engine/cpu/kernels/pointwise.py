"""Work on each value by itself: the epilogue of scale, shift and ReLU, and the backward pass of ReLU and batch norm."""

from math import inf

import numpy as np

from vggnet.engine.cpu.kernels.jobs import AffineJob, BatchNormJob, Epilogue, Map, ReluMaskJob
from vggnet.engine.cpu.kernels.memory import ceil_div, fill, floats, helper, pixel, read, split_range
from vggnet.engine.cpu.kernels.simd import Int, Pointer, Vector, cases, loop, routine, select
from vggnet.engine.cpu.runtime.target import LANES, MASK_GROUP

FACTORS = "centre", "scale", "shift", "mean", "grad_scale", "input_scale", "offset"
"""The rows of a `BatchNormJob`'s table."""


class VectorEpilogue:
    """Applies an `Epilogue` inside a routine, while a convolution's sums are still in registers."""

    def __init__(self, scale: Pointer, shift: Pointer, relu: Int) -> None:
        self._scale, self._shift = scale, shift
        self._floor = select(relu, Vector.of(0), Vector.of(-inf))

    def __call__(self, value: Vector, channel: Int | int) -> Vector:
        return (value * self._scale[channel] + self._shift[channel]).at_least(self._floor)


@routine
def store_sums(count: Int, sums: Pointer, scale: Pointer, shift: Pointer, relu: Int, output: Pointer) -> None:
    """Write `count` channels of a pixel's sums to the output, through the epilogue."""
    epilogue = VectorEpilogue(scale, shift, relu)
    with loop(0, count, LANES) as lane:
        output[lane] = epilogue(sums[lane], lane)


def affine(address: int, task: int, scratch: int) -> None:
    """Apply scale, shift and ReLU, from and to any strides. A task is one row."""
    input, output, epilogue, accumulate = read(AffineJob, address)
    image, y = divmod(task, output.height)
    if input.channel_stride == output.channel_stride == 1 and output.channels % LANES == 0:
        values, out = pixel(input, image, y, 0), pixel(output, image, y, 0)
        strides = input.pixel_stride, output.pixel_stride
        scale, shift, relu = epilogue
        _affine_row(output.width, output.channels, values, strides[0], scale, shift, relu, accumulate, out, strides[1])
    else:
        _affine_strided(input, output, epilogue, accumulate, image, y)


@routine
def _affine_row(
    width: Int,
    channels: Int,
    input: Pointer,
    input_stride: Int,
    scale: Pointer,
    shift: Pointer,
    relu: Int,
    accumulate: Int,
    output: Pointer,
    output_stride: Int,
) -> None:
    epilogue = VectorEpilogue(scale, shift, relu)
    for adds in cases(accumulate, (0, 1)):
        with loop(0, width) as x, loop(0, channels, LANES) as lane:
            value, out = epilogue(input[x * input_stride + lane], lane), output + x * output_stride
            out[lane] = out[lane] + value if adds else value


@helper
def _affine_strided(input: Map, output: Map, epilogue: Epilogue, accumulate: int, image: int, y: int) -> None:
    scale, shift = floats(epilogue.scale), floats(epilogue.shift)
    floor = np.float32(0 if epilogue.relu else -inf)
    for x in range(output.width):
        values, out = floats(pixel(input, image, y, x)), floats(pixel(output, image, y, x))
        for channel in range(output.channels):
            value = values[channel * input.channel_stride] * scale[channel] + shift[channel]
            value = floor if floor > value else value  # unlike max(), this keeps a NaN
            index = channel * output.channel_stride
            out[index] = out[index] + value if accumulate else value


def save_relu_mask(address: int, task: int, scratch: int) -> None:
    """Store a bit for each of a ReLU's outputs, set if it is positive. A task is one row."""
    output, mask = read(ReluMaskJob, address)
    image, y = divmod(task, output.height)
    save_mask(pixel(output, image, y, 0), 0, output.width, output.pixel_stride, mask.channels, pixel(mask, image, y, 0))


@routine
def save_mask(values: Pointer, left: Int, width: Int, stride: Int, groups: Int, mask: Pointer) -> None:
    """Store the bits of `width` pixels in a row of a mask, from its column `left` on."""
    with loop(0, width) as x, loop(0, groups) as group:
        mask.store_mask((left + x) * groups + group, values + x * stride + group * MASK_GROUP)


def relu_backward(address: int, task: int, scratch: int) -> None:
    """Zero a gradient, in place, wherever the mask's bit is clear. A task is one row."""
    grad, mask = read(ReluMaskJob, address)
    image, y = divmod(task, grad.height)
    _apply_mask(pixel(grad, image, y, 0), grad.width, grad.pixel_stride, mask.channels, pixel(mask, image, y, 0))


@routine
def _apply_mask(grad: Pointer, width: Int, stride: Int, groups: Int, mask: Pointer) -> None:
    with loop(0, width) as x, loop(0, groups) as group:
        values = grad + x * stride + group * MASK_GROUP
        bits = mask.load_mask(x * groups + group)
        for lane in range(0, MASK_GROUP, LANES):
            values[lane] = values[lane].where_set(bits, lane)


def batch_norm_reduce(address: int, task: int, scratch: int) -> None:
    """Do a `BatchNormJob`, for batch norm's statistics, its backward pass or ReLU's. A task is a run of rows."""
    grad_output, input, grad_input, factors, relu, sums, tasks = read(BatchNormJob, address)
    first, rows = split_range(input.images * input.height, tasks, task)
    channels = ceil_div(input.channels, LANES) * LANES
    task_sums = sums + 2 * task * channels
    fill(task_sums, 2 * channels, 0.0)
    for row in range(first, first + rows):
        image, y = divmod(row, input.height)
        _reduce_row(
            int(grad_input.address != 0),
            relu,
            input.width,
            pixel(grad_output, image, y, 0),
            grad_output.pixel_stride,
            pixel(input, image, y, 0),
            input.pixel_stride,
            pixel(grad_input, image, y, 0),
            grad_input.pixel_stride,
            channels,
            factors,
            task_sums,
        )


@routine
def _reduce_row(
    has_grad_input: Int,
    has_relu: Int,
    width: Int,
    grad_output: Pointer,
    grad_output_stride: Int,
    input: Pointer,
    input_stride: Int,
    grad_input: Pointer,
    grad_input_stride: Int,
    channels: Int,
    factors: Pointer,
    sums: Pointer,
) -> None:
    for writes in cases(has_grad_input, (0, 1)):
        for relu in cases(has_relu, (0, 1)):
            with loop(0, width) as x, loop(0, channels, LANES) as channel:
                rows = (factors[channels * row + channel] for row in range(len(FACTORS)))
                centre, scale, shift, mean, grad_scale, input_scale, offset = rows
                value = input[x * input_stride + channel]
                grad = grad_output[x * grad_output_stride + channel] - centre
                if relu:
                    grad = (value * scale + shift).where_above(Vector.of(0), grad, Vector.of(0))
                sums[channel] += grad
                sums[channels + channel] += grad * (value - mean)
                if writes:
                    result = grad * grad_scale + offset
                    grad_input[x * grad_input_stride + channel] = result + (value - mean) * input_scale
