"""Turns a recorded route into a program that takes gradients back to its input."""

from collections.abc import Mapping, Sequence

import numpy as np

from vggnet.architecture import Conv, MaxPool
from vggnet.engine.cpu.convolutions import add_winograd
from vggnet.engine.cpu.jobs import Arranging, Direct, Map, Signs, Winograd
from vggnet.engine.cpu.kernels import direct, layout, lrn, pooling, signs
from vggnet.engine.cpu.kernels.memory import pieces
from vggnet.engine.cpu.packing import padded_channels, uses_winograd
from vggnet.engine.cpu.planner import Planner
from vggnet.engine.cpu.program import Program
from vggnet.engine.cpu.tape import Kept
from vggnet.engine.cpu.target import LINE, PANEL, WIDE_PANEL


class Backward(Planner):
    def plan(self, strides: Sequence[Sequence[int]], in_place: bool, adds: bool) -> Program:
        """A program that takes the tape, the input's gradient, and that of each wanted stage, with these strides.

        With `in_place` it overwrites the last of them. With `adds` it adds to the first.
        """
        route, large, depth = self.route, self.large_stages, len(self.route.stages)
        self._arranged = self.program.temporary()
        places = [-1, *(index for index, stage in enumerate(route.stages) if stage.name in route.wanted)]
        given = {
            index: Map.strided(self.program.argument(), (self.images, *route.shapes[index + 1]), own)
            for index, own in zip(places, strides, strict=True)
        }
        result, gradient = given.pop(-1), given.pop(depth - 1) if in_place else None
        if large == 0:
            self._chain(gradient, range(depth), given, self.tape, result, adds)
            return self.program
        if large < depth:
            shape = route.shapes[large]
            between = self.new_map(self.program.temporary(), self.images, shape, padded_channels(None, shape.channels))
            gradient = self._chain(gradient, range(large, depth), given, self.tape, between, adds=False)
        for image in range(self.images):
            own, tape = {i: maps.image(image) for i, maps in given.items()}, [kept.image(image) for kept in self.tape]
            self._chain(gradient and gradient.image(image), range(large), own, tape, result.image(image), adds)
        return self.program

    def _chain(
        self, gradient: Map | None, indices: range, given: Mapping[int, Map], tape: Sequence[Kept], end: Map, adds: bool
    ) -> Map:
        convention = self.route.convention if indices.start == 0 else None
        for index in reversed(indices):
            stage = self.route.stages[index]
            if index in given:
                room = gradient or self._spare(given[index], index + 1)
                gradient = self.pointwise(given[index], room, adds=gradient is not None)
            assert gradient
            if stage.relu:
                self.program.add(signs.relu_backward, Signs(gradient, tape[index].signs), gradient.rows)
            if stage.norm:
                self.pointwise(gradient, gradient, self.finish(gradient.channels, self.folded(stage)[0]))
            if stage.conv or stage.pool or stage.lrn:
                ends = index == indices.start and not convention and (stage.pool is not None or not adds)
                result = end if ends else self._spare(gradient, index)
                self._stage(index, result, gradient, tape[index], adds and ends)
                gradient = result
        assert gradient
        if gradient is not end:
            scale = 1 / np.array(convention.std if convention else 1)
            self.pointwise(gradient, end, self.finish(end.channels, scale), adds)
        return end

    def _spare(self, beside: Map, depth: int) -> Map:
        shape = self.route.shapes[depth]
        return self.spare_map(beside, shape, padded_channels(None, shape.channels))

    def _stage(self, index: int, source: Map, target: Map, kept: Kept, adds: bool) -> None:
        stage = self.route.stages[index]
        if stage.conv and uses_winograd(stage.conv):
            self._winograd(stage.conv, self.weights(stage), source, target)
        elif conv := stage.conv:
            job = Direct(source, target, self.weights(stage), conv.kernel, conv.stride, conv.padding)
            self.program.add(direct.convolve_backward, job, pieces(source.channels, LINE), WIDE_PANEL)
        elif stage.pool:
            kernel = pooling.max_pool_backward if isinstance(stage.pool, MaxPool) else pooling.average_pool_backward
            self.program.add(kernel, self.pooling(stage.pool, source, target, kept)._replace(adds=adds), source.rows)
        elif stage.lrn:
            normalisation = self.normalisation(stage.lrn, source, target, kept)
            self.program.add(lrn.normalise_backward, normalisation, source.rows, lrn.scratch_size(normalisation))

    def _winograd(self, conv: Conv, weights: int, source: Map, target: Map) -> None:
        """The same kernel, on flipped and transposed weights that last only for this layer."""
        taps, panels = conv.kernel**2, pieces(source.channels, PANEL)
        row, last_tap = taps * PANEL, weights + (taps - 1) * PANEL
        self.program.reserve(self._arranged, panels * conv.channels * row)
        job = Arranging(
            last_tap, self._arranged, source.channels, row, conv.channels, source.channels * row, taps, -PANEL
        )
        self.program.add(layout.arrange_weights, job, panels)
        finish, padding = self.finish(source.channels), conv.kernel - 1 - conv.padding
        add_winograd(
            self.program, Winograd(target, source, finish, self._arranged, conv.kernel, padding), is_gradient=True
        )
