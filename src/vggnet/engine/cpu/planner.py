"""Turns stages into a program: which kernel runs each, and where its maps lie."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from vggnet.architecture import Shape
from vggnet.engine.cpu.compiler import Kernel
from vggnet.engine.cpu.convolutions import add_sparse, add_winograd
from vggnet.engine.cpu.jobs import Finish, Map, Normalisation, Pointwise, Pooling
from vggnet.engine.cpu.kernels import plain
from vggnet.engine.cpu.packing import padded_channels, uses_winograd
from vggnet.engine.cpu.program import Program
from vggnet.engine.cpu.target import LANES, WIDE_PANEL
from vggnet.engine.stages import Stage
from vggnet.weights import Convention, Floats

LARGE_MAP = 56 * 56
"""From this many pixels on, images take a layer one by one and stay in cache. Smaller ones share its weights."""


class Planner:
    def __init__(self, tensors: Mapping[str, Floats], threads: int) -> None:
        self._tensors = tensors
        self._program = Program(threads)
        self._alternating = self._program.temporary(), self._program.temporary()
        self._finishes: dict[Stage, Finish] = {}

    def plan(
        self,
        shape: Sequence[int],
        strides: Sequence[int],
        convention: Convention | None,
        stages: Sequence[Stage],
        wanted: Collection[str],
    ) -> Program:
        """A program that takes an (N, C, H, W) array, then one of (N, H, W, padded channels) for each wanted stage."""
        images, channels, height, width = shape
        given = Map(self._program.argument(), images, height, width, channels, *(strides[i] // 4 for i in (0, 2, 3, 1)))
        shapes = [given.shape]
        for stage in stages:
            shapes.append(stage.output(shapes[-1]))
        large = next((i for i, taken in enumerate(shapes[:-1]) if taken.height * taken.width < LARGE_MAP), len(stages))

        kept: dict[str, Map] = {}
        for depth, stage in enumerate(stages, 1):
            room = padded_channels(stage.conv, shapes[depth].channels)
            if stage.name in wanted:
                kept[stage.name] = Map.dense(self._program.argument(), images, shapes[depth], room)
            elif depth == large:
                kept[stage.name] = self._new_map(self._program.temporary(), images, shapes[depth], room)

        mean, std = np.array((convention.mean, convention.std) if convention else (0, 1))
        normalise = self._finish(channels, 1 / std, -mean / std, relu=False)
        if large:
            for image in range(images):
                own = {name: maps.image(image) for name, maps in kept.items()}
                self._chain(self._take_in(given.image(image), normalise), stages[:large], own)
        self._chain(kept[stages[large - 1].name] if large else self._take_in(given, normalise), stages[large:], kept)
        return self._program

    def _take_in(self, given: Map, finish: Finish) -> Map:
        target = self._new_map(self._alternating[0], given.images, given.shape, given.channels)
        return self._by_rows(plain.pointwise, Pointwise(given, target, finish))

    def _chain(self, source: Map, stages: Sequence[Stage], kept: Mapping[str, Map]) -> None:
        for stage in stages:
            source = self._stage(source, stage, kept.get(stage.name))

    def _stage(self, source: Map, stage: Stage, target: Map | None) -> Map:
        shape = stage.output(source.shape)
        spare = self._alternating[source.address == self._alternating[0]]
        target = target or self._new_map(spare, source.images, shape, padded_channels(stage.conv, shape.channels))
        if conv := stage.conv:
            weights, finish = self._program.constant(self._tensors[f"{conv.name}.weight"]), self._folded(stage, target)
            if uses_winograd(conv):
                add_winograd(self._program, conv, weights, source, target, finish, stage.pool is not None)
            else:
                add_sparse(self._program, conv, weights, source, target, finish)
            return target
        if pool := stage.pool:
            return self._by_rows(plain.max_pool, Pooling(source, target, pool.kernel, pool.stride, pool.padding))
        if lrn := stage.lrn:
            constants = self._program.constant(np.array([lrn.k, lrn.alpha, lrn.beta], np.float32))
            job = Normalisation(source, target, lrn.size, constants)
            return self._by_rows(plain.normalise, job, scratch=source.channels + lrn.size)
        return self._by_rows(plain.pointwise, Pointwise(source, target, self._folded(stage, target)))

    def _by_rows(self, kernel: Kernel, job: Pointwise | Pooling | Normalisation, scratch: int = 0) -> Map:
        self._program.add(kernel, job, job.target.images * job.target.height, scratch)
        return job.target

    def _new_map(self, buffer: int, images: int, shape: Shape, pixel_stride: int) -> Map:
        maps = Map.dense(buffer, images, shape, pixel_stride)
        self._program.reserve(buffer, images * maps.image_stride + LANES)  # the last pixel is read as a whole vector
        return maps

    def _folded(self, stage: Stage, target: Map) -> Finish:
        """The stage's bias and batch norm, as one scale and one shift."""
        if stage not in self._finishes:
            scale, shift = np.ones(1), self._tensors[f"{stage.conv.name}.bias"] if stage.conv else np.zeros(1)
            if stage.norm:
                roles = "weight", "bias", "running_mean", "running_var"
                gain, bias, mean, variance = np.array(
                    [self._tensors[f"{stage.norm.name}.{role}"] for role in roles], float
                )
                scale = gain / np.sqrt(variance + stage.norm.epsilon)
                shift = (shift - mean) * scale + bias
            self._finishes[stage] = self._finish(target.channels, scale, shift, stage.relu is not None)
        return self._finishes[stage]

    def _finish(self, channels: int, scale: ArrayLike, shift: ArrayLike, relu: bool) -> Finish:
        both = np.zeros((2, channels + WIDE_PANEL), np.float32)
        both[0, :channels], both[1, :channels] = scale, shift
        return Finish(self._program.constant(both[0]), self._program.constant(both[1]), relu)
