"""Local response normalisation, and its backward pass. A task is one row."""

from math import sqrt

import numpy as np

from vggnet.engine.cpu.jobs import Normalisation
from vggnet.engine.cpu.kernels.memory import fill, floats, helper, pixel, read


def scratch_size(job: Normalisation) -> int:
    """Room for three vectors of channels, each with space for zeros on both sides."""
    return 3 * (job.source.channels + job.size)


def normalise(address: int, task: int, scratch: int) -> None:
    job = read(Normalisation, address)
    image, y = divmod(task, job.target.height)
    for x in range(job.target.width):
        values, out = floats(pixel(job.source, image, y, x)), floats(pixel(job.target, image, y, x))
        factors = floats(_bases_and_factors(job, pixel(job.source, image, y, x), scratch)[1])
        for channel in range(job.target.channels):
            out[channel] = values[channel] * factors[channel]


def normalise_backward(address: int, task: int, scratch: int) -> None:
    job = read(Normalisation, address)
    image, y = divmod(task, job.target.height)
    channels, alpha, beta = job.target.channels, floats(job.constants)[1], floats(job.constants)[2]
    for x in range(job.target.width):
        out, given = floats(pixel(job.source, image, y, x)), floats(pixel(job.target, image, y, x))
        values = floats(pixel(job.kept_source, image, y, x))
        bases, factors = _bases_and_factors(job, pixel(job.kept_source, image, y, x), scratch)
        fill(scratch, channels + job.size, 0.0)
        for channel in range(channels):
            out[channel] = given[channel] * floats(factors)[channel]
            floats(scratch + (job.size - 1) // 2)[channel] = out[channel] * values[channel] / floats(bases)[channel]
        for neighbour in range(job.size):
            for channel in range(channels):
                out[channel] -= np.float32(2) * alpha * beta * values[channel] * floats(scratch + neighbour)[channel]


@helper
def _bases_and_factors(job: Normalisation, at: int, squares: int) -> tuple[int, int]:
    """Where it leaves a pixel's `k + alpha * sum of squares`, and those to the power of minus beta."""
    values, channels, room = floats(at), job.target.channels, job.target.channels + job.size
    k, alpha, beta = floats(job.constants)[0], floats(job.constants)[1], floats(job.constants)[2]
    bases, factors = floats(squares + room), floats(squares + 2 * room)
    fill(squares, room, 0.0)
    for channel in range(channels):
        floats(squares + job.size // 2)[channel] = alpha * values[channel] * values[channel]
        bases[channel] = k
    for neighbour in range(job.size):
        for channel in range(channels):
            bases[channel] += floats(squares + neighbour)[channel]
    if beta == 0.75:  # the usual value, for which square roots vectorise
        for channel in range(channels):
            factors[channel] = np.float32(1) / sqrt(bases[channel] * sqrt(bases[channel]))
    else:
        for channel in range(channels):
            factors[channel] = bases[channel] ** -beta
    return squares + room, squares + 2 * room
