"""Turns stages into a program: which kernel runs each, and where its maps lie."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

import numpy as np
from numpy.typing import ArrayLike

from vggnet.architecture import LRN, Conv, MaxPool, Shape
from vggnet.engine.cpu import jobs, schedule
from vggnet.engine.cpu.jobs import Finish, Map
from vggnet.engine.cpu.kernels import plain, sparse, winograd
from vggnet.engine.cpu.kernels.memory import pieces
from vggnet.engine.cpu.packing import uses_winograd
from vggnet.engine.cpu.program import Program
from vggnet.engine.cpu.target import LANES, PANEL, WIDE_PANEL
from vggnet.engine.stages import Stage
from vggnet.weights import Convention, Floats

LARGE_MAP = 56 * 56
"""From this many pixels on, images go through a layer one by one and stay in cache. Smaller ones share the weights."""


def padded_channels(stage: Stage, channels: int) -> int:
    """The room that a stage needs for each pixel, since kernels write whole panels."""
    panel = WIDE_PANEL if stage.conv and not uses_winograd(stage.conv) else PANEL
    return pieces(channels, panel) * panel


class Planner:
    def __init__(self, tensors: Mapping[str, Floats], threads: int) -> None:
        self._tensors = tensors
        self._program = Program(threads)
        self._alternating = self._program.temporary(), self._program.temporary()
        self._shared = self._program.temporary()
        self._finishes: dict[Stage, Finish] = {}

    def plan(
        self, x: Floats, convention: Convention | None, stages: Sequence[Stage], outputs: Mapping[str, Shape]
    ) -> Program:
        """A program whose arguments are an array like `x`, then (N, H, W, padded channels) for each of `outputs`."""
        images, channels, height, width = x.shape
        image_stride, channel_stride, row_stride, pixel_stride = (stride // 4 for stride in x.strides)
        given = Map(self._program.argument(), images, height, width, channels, image_stride, row_stride, pixel_stride, channel_stride)
        kept = {
            stage.name: _dense(self._program.argument(), images, shape, padded_channels(stage, shape.channels))
            for stage in stages
            if (shape := outputs.get(stage.name))
        }
        mean, std = (np.array(convention.mean), np.array(convention.std)) if convention else (0, 1)
        normalise = self._finish(channels, 1 / std, -mean / std, relu=False)

        shape, large = _shape(given), 0
        while large < len(stages) and shape.height * shape.width >= LARGE_MAP:
            shape, large = stages[large].output(shape), large + 1
        if large and (last := stages[large - 1]).name not in kept:
            kept[last.name] = self._new(self._program.temporary(), images, shape, padded_channels(last, shape.channels))
        if large:
            for image in range(images):
                own = {name: _image(maps, image) for name, maps in kept.items()}
                self._chain(self._take_in(_image(given, image), normalise), stages[:large], own)
        source = kept[stages[large - 1].name] if large else self._take_in(given, normalise)
        self._chain(source, stages[large:], kept)
        self._program.seal()
        return self._program

    def _take_in(self, given: Map, finish: Finish) -> Map:
        target = self._new(self._alternating[0], given.images, _shape(given), given.channels)
        self._by_rows(plain.pointwise, jobs.Pointwise(given, target, finish))
        return target

    def _chain(self, source: Map, stages: Sequence[Stage], kept: Mapping[str, Map]) -> None:
        for stage in stages:
            source = self._stage(source, stage, kept.get(stage.name))

    def _stage(self, source: Map, stage: Stage, destination: Map | None) -> Map:
        def target(shape: Shape, last: bool) -> Map:
            if last and destination:
                return destination
            spare = self._alternating[source.address == self._alternating[0]]
            return self._new(spare, source.images, shape, padded_channels(stage, shape.channels))

        conv, lrn, pool = stage.conv, stage.lrn, stage.pool
        if conv and uses_winograd(conv):
            shape = conv.output(_shape(source))
            fusable = not lrn and pool is not None and (pool.kernel, pool.stride, pool.padding) == (2, 2, 0)
            tile = schedule.best_tile(conv, source.channels, shape, fusable)
            pooled = fusable and tile % 2 == 0
            if pool and pooled:
                shape, pool = pool.output(shape), None
            source = self._winograd(source, target(shape, not (lrn or pool)), conv, self._folded(stage, source), tile, pooled)
        elif conv:
            source = self._sparse(source, target(conv.output(_shape(source)), not (lrn or pool)), conv, self._folded(stage, source))
        elif stage.norm or stage.relu or not (lrn or pool):
            job = jobs.Pointwise(source, target(_shape(source), not (lrn or pool)), self._folded(stage, source))
            source = self._by_rows(plain.pointwise, job)
        if lrn:
            constants = self._program.constant(np.array([lrn.k, lrn.alpha, lrn.beta], np.float32))
            source = self._by_rows(plain.normalise, jobs.Normalisation(source, target(_shape(source), not pool), lrn.size, constants), source.channels + lrn.size)
        if pool:
            source = self._by_rows(plain.max_pool, jobs.Pooling(source, target(pool.output(_shape(source)), True), pool.kernel, pool.stride, pool.padding))
        return source

    def _winograd(self, source: Map, target: Map, conv: Conv, finish: Finish, tile: int, pooled: bool) -> Map:
        program, span, panels = self._program, tile + conv.kernel - 1, pieces(conv.channels, PANEL)
        across, down = pieces(target.width << pooled, tile), pieces(target.height << pooled, tile)
        weights = program.constant(self._tensors[f"{conv.name}.weight"])
        for part in schedule.passes(span, source.channels, conv.channels, source.images * down * across, program.threads):
            job = jobs.Winograd(source, target, finish, weights, conv.kernel, conv.padding, pooled, tile, across, down, *part[:4], 0, 0)
            if part.shares_weights:
                size = panels * winograd.weights_size(span, source.channels)
                job = job._replace(shared_weights=program.reserve(self._shared, size))
                program.add(winograd.share_weights, job, panels)
            else:
                size = winograd.inputs_size(span, source.channels, job.tiles)
                job = job._replace(shared_inputs=program.reserve(self._shared, size))
                program.add(winograd.share_inputs, job, job.tiles)
            program.add(winograd.convolve, job, job.blocks * job.bands, winograd.scratch_size(job))
        return target

    def _sparse(self, source: Map, target: Map, conv: Conv, finish: Finish) -> Map:
        program, panels = self._program, pieces(conv.channels, WIDE_PANEL)
        positions = target.images * target.height * target.width
        blocks = min(positions, max(pieces(positions, schedule.K["SB"]), pieces(program.threads, panels)))
        weights = program.constant(self._tensors[f"{conv.name}.weight"])
        job = jobs.Sparse(source, target, finish, weights, conv.kernel, conv.stride, conv.padding, blocks, self._shared)
        program.reserve(self._shared, sparse.lists_size(job))
        program.add(sparse.list_nonzeros, job, source.images * source.height)
        program.add(sparse.convolve_sparse, job, blocks * panels, sparse.scratch_size(job))
        return target

    def _by_rows(self, kernel, job, scratch: int = 0) -> Map:
        self._program.add(kernel, job, job.target.images * job.target.height, scratch)
        return job.target

    def _new(self, buffer: int, images: int, shape: Shape, pixel_stride: int) -> Map:
        maps = _dense(buffer, images, shape, pixel_stride)
        self._program.reserve(buffer, images * maps.image_stride + LANES)  # the last pixel is read as a whole vector
        return maps

    def _folded(self, stage: Stage, source: Map) -> Finish:
        """The stage's bias and batch norm, as one scale and one shift."""
        if stage not in self._finishes:
            scale, shift = 1.0, self._tensors[f"{stage.conv.name}.bias"].astype(float) if stage.conv else 0.0
            if stage.norm:
                gain, bias, mean, variance = (
                    self._tensors[f"{stage.norm.name}.{role}"].astype(float)
                    for role in ("weight", "bias", "running_mean", "running_var")
                )
                scale = gain / np.sqrt(variance + stage.norm.epsilon)
                shift = (shift - mean) * scale + bias
            channels = stage.output(_shape(source)).channels
            self._finishes[stage] = self._finish(channels, scale, shift, stage.relu is not None)
        return self._finishes[stage]

    def _finish(self, channels: int, scale: ArrayLike, shift: ArrayLike, relu: bool) -> Finish:
        both = np.zeros((2, pieces(channels, WIDE_PANEL) * WIDE_PANEL), np.float32)
        both[0, :channels], both[1, :channels] = scale, shift
        return Finish(self._program.constant(both[0]), self._program.constant(both[1]), relu)


def _dense(address: int, images: int, shape: Shape, pixel_stride: int) -> Map:
    channels, height, width = shape
    return Map(address, images, height, width, channels, height * width * pixel_stride, width * pixel_stride, pixel_stride, 1)


def _image(maps: Map, index: int) -> Map:
    return maps._replace(address=maps.address + index * maps.image_stride, images=1)


def _shape(maps: Map) -> Shape:
    return Shape(maps.channels, maps.height, maps.width)
