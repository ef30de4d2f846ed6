"""Turns a route into a program: which kernel runs each stage, and where its maps lie."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from vggnet.architecture import L2Pool, MaxPool
from vggnet.engine.cpu.convolutions import add_sparse, add_winograd, constant_finish
from vggnet.engine.cpu.jobs import Finish, Map, Signs, Winograd
from vggnet.engine.cpu.kernels import lrn, pooling, signs
from vggnet.engine.cpu.packing import padded_channels, uses_winograd
from vggnet.engine.cpu.planner import Planner
from vggnet.engine.cpu.program import Program
from vggnet.engine.cpu.tape import Kept


class Forward(Planner):
    def plan(self, strides: Sequence[int]) -> Program:
        """A program that takes the tape, the input, and `new_maps` for each wanted stage."""
        route, large = self.route, self.large_stages
        given = Map.strided(self.program.argument(), (self.images, *route.shapes[0]), strides)
        lasting: dict[int, Map] = {}
        for index, (stage, shape) in enumerate(zip(route.stages, route.shapes[1:], strict=True)):
            room = padded_channels(stage.conv, shape.channels)
            if stage.name in route.wanted:
                lasting[index] = Map.dense(self.program.argument(), self.images, shape, room)
            elif index == large - 1:
                lasting[index] = self.new_map(self.program.temporary(), self.images, shape, room)

        for image in range(self.images if large else 0):
            own = {index: maps.image(image) for index, maps in lasting.items()}
            self._chain(self._take_in(given.image(image)), range(large), own, [kept.image(image) for kept in self.tape])
        rest = range(large, len(route.stages))
        self._chain(lasting[large - 1] if large else self._take_in(given), rest, lasting, self.tape)
        return self.program

    def _take_in(self, given: Map) -> Map:
        convention = self.route.convention
        if not convention and given.has_whole_vectors:
            return given
        mean, std = np.array((convention.mean, convention.std) if convention else (0, 1))
        target = self.spare_map(given, given.shape, given.channels)
        return self.pointwise(given, target, constant_finish(self.program, given.channels, 1 / std, -mean / std))

    def _chain(self, source: Map, indices: range, lasting: Mapping[int, Map], tape: Sequence[Kept]) -> None:
        for index in indices:
            stage, shape = self.route.stages[index], self.route.shapes[index + 1]
            target = lasting.get(index) or self.spare_map(source, shape, padded_channels(stage.conv, shape.channels))
            self._stage(index, source, target, tape[index])
            if self.route.records:
                self._record(index, source, target, tape[index])
            source = target

    def _stage(self, index: int, source: Map, target: Map, kept: Kept) -> None:
        stage, finish = self.route.stages[index], self._finishes[index]
        if (conv := stage.conv) and uses_winograd(conv):
            weights, pools = self.weights(stage), stage.pool is not None
            add_winograd(self.program, Winograd(source, target, finish, weights, conv.kernel, conv.padding, pools))
        elif stage.conv:
            add_sparse(self.program, stage.conv, self.weights(stage), source, target, finish)
        elif stage.pool:
            kernel = pooling.max_pool if isinstance(stage.pool, MaxPool) else pooling.average_pool
            pool = self.pooling(stage.pool, source, target, kept)
            self.program.add(kernel, pool, target.rows, pooling.scratch_size(pool))
        elif stage.lrn:
            job = self.normalisation(stage.lrn, source, target, kept)
            self.program.add(lrn.normalise, job, target.rows, lrn.scratch_size(job))
        else:
            self.pointwise(source, target, finish)

    def _record(self, index: int, source: Map, target: Map, kept: Kept) -> None:
        """A max-pool has noted its own winners."""
        stage = self.route.stages[index]
        if stage.relu:
            self.program.add(signs.note_signs, Signs(target, kept.signs), target.rows)
        if stage.lrn or isinstance(stage.pool, L2Pool):
            self.pointwise(source, kept.source)
        if isinstance(stage.pool, L2Pool):
            self.pointwise(target, kept.target)

    @cached_property
    def _finishes(self) -> list[Finish]:
        stages = zip(self.route.stages, self.route.shapes[1:], strict=True)
        return [
            constant_finish(self.program, shape.channels, *self.folded(stage), stage.relu is not None)
            for stage, shape in stages
        ]
