"""Winograd convolution, fused with scale, shift, ReLU and pool.

Transformed weights are up to nine times the size of plain ones, and take longer to fetch from memory than to make
again. So none are kept: each call transforms whichever operand is smaller once, for all threads, and each task
transforms its part of the other while that is in cache.
"""

from vggnet.engine.cpu.jobs import Winograd
from vggnet.engine.cpu.kernels.memory import helper, pieces, pixel, read, share
from vggnet.engine.cpu.kernels.products import UNROLL, multiply
from vggnet.engine.cpu.kernels.transforms import WEIGHT_PLANE, restore_tile, transform_tile, transform_weight_row
from vggnet.engine.cpu.target import DEPTH, LANES, LINE, PANEL, ROWS


@helper
def tile_stride(channels: int) -> int:
    return min(DEPTH, pieces(channels, LANES) * LANES)


@helper
def plane(tiles: int, stride: int) -> int:
    """Floats between one product's rows and the next's: an odd number of lines, to spread over the cache's sets."""
    return (pieces(tiles * stride, LINE) | 1) * LINE


@helper
def inputs_size(span: int, channels: int, tiles: int) -> int:
    """Room for transformed inputs: [channel block][product][tile][channel]."""
    return pieces(channels, DEPTH) * span * span * plane(tiles, tile_stride(channels))


@helper
def weights_size(span: int, channels: int) -> int:
    """Room for a panel's transformed weights: [channel block][product][channel][PANEL]."""
    return pieces(channels, DEPTH) * span * span * WEIGHT_PLANE


def scratch_size(job: Winograd) -> int:
    span, tiles = job.tile + job.kernel - 1, pieces(job.tiles, job.blocks)
    own_inputs = 0 if job.shared_inputs else inputs_size(span, job.source.channels, tiles)
    return span * WEIGHT_PLANE + span * span * plane(tiles, PANEL) + own_inputs


@helper
def _locate(job: Winograd, tile: int) -> tuple[int, int, int]:
    row, x = divmod(job.first_tile + tile, job.tiles_across)
    image, y = divmod(row, job.tiles_down)
    return image, y, x


@helper
def _transform_inputs(job: Winograd, first: int, count: int, target: int, spacing: int) -> None:
    source, span = job.source, job.tile + job.kernel - 1
    for tile in range(count):
        image, y, x = _locate(job, first + tile)
        y, x = y * job.tile - job.padding, x * job.tile - job.padding
        for channel in range(0, source.channels, DEPTH):
            transform_tile(
                span,
                pixel(source, image, y, x) + channel,
                source.row_stride,
                source.pixel_stride,
                max(0, -y),
                min(span, source.height - y),
                max(0, -x),
                min(span, source.width - x),
                min(DEPTH, source.channels - channel),
                target + channel // DEPTH * span * span * spacing + tile * tile_stride(source.channels),
                spacing,
                job.tile * source.pixel_stride,
            )


def share_inputs(address: int, task: int, scratch: int) -> None:
    """A task is one tile."""
    job = read(Winograd, address)
    stride = tile_stride(job.source.channels)
    _transform_inputs(job, task, 1, job.shared_inputs + task * stride, plane(job.tiles, stride))


def share_weights(address: int, task: int, scratch: int) -> None:
    """A task is one panel."""
    job = read(Winograd, address)
    channels, span = job.source.channels, job.tile + job.kernel - 1
    target = job.shared_weights + task * weights_size(span, channels)
    for channel in range(0, channels, DEPTH):
        weights = job.weights + (task * channels + channel) * job.kernel**2 * PANEL
        for row in range(span):
            transform_weight_row(job.kernel, job.tile, row, weights, min(DEPTH, channels - channel), target)
            target += span * WEIGHT_PLANE


def convolve(address: int, task: int, scratch: int) -> None:
    """A task is a block of tiles and a band of panels."""
    job = read(Winograd, address)
    channels, span, target = job.source.channels, job.tile + job.kernel - 1, job.target
    first, count = share(job.tiles, job.blocks, task // job.bands)
    first_panel, panels = share(pieces(target.channels, PANEL), job.bands, task % job.bands)
    stride, sums, sums_plane = tile_stride(channels), scratch + span * WEIGHT_PLANE, plane(count, PANEL)
    if job.shared_inputs:
        inputs, inputs_plane = job.shared_inputs + first * stride, plane(job.tiles, stride)
    else:
        inputs, inputs_plane = sums + span * span * sums_plane, plane(count, stride)
        _transform_inputs(job, first, count, inputs, inputs_plane)
    groups = pieces(count, ROWS)
    rows, longer = divmod(count, groups)
    side = job.tile >> job.pool
    block = DEPTH * job.kernel**2 * PANEL
    fetched = DEPTH * LINE // UNROLL

    for panel in range(first_panel, first_panel + panels):
        left, right = inputs, job.shared_weights + panel * weights_size(span, channels)
        for channel in range(0, channels, DEPTH):
            depth = min(DEPTH, channels - channel)
            weights = job.weights + (panel * channels + channel) * job.kernel**2 * PANEL
            ahead = weights + block
            for row in range(span):
                if not job.shared_weights:
                    right = scratch
                    transform_weight_row(job.kernel, job.tile, row, weights, depth, right)
                for product in range(row * span, (row + 1) * span):
                    if job.shared_weights:
                        ahead = right + WEIGHT_PLANE
                    tile = 0
                    for group in range(groups):
                        height = rows + (group < longer)
                        out = sums + product * sums_plane + tile * PANEL
                        multiply(height, left + tile * stride, stride, right, depth, out, channel, ahead)
                        tile += height
                        ahead = ahead + fetched if job.shared_weights else min(ahead + fetched, weights + 2 * block)
                    left += inputs_plane
                    right += WEIGHT_PLANE

        for tile in range(count):
            image, y, x = _locate(job, first + tile)
            restore_tile(
                job.kernel,
                job.tile,
                sums + tile * PANEL,
                sums_plane,
                job.finish.scale + panel * PANEL,
                job.finish.shift + panel * PANEL,
                job.finish.relu,
                job.pool,
                pixel(target, image, y * side, x * side) + panel * PANEL,
                target.row_stride,
                target.pixel_stride,
                min(side, target.height - y * side),
                target.width - x * side,
                side * target.pixel_stride,
            )
