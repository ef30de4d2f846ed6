"""Writes a plan's forward pass into a program: which kernel runs each stage, and where its maps lie."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np

from vggnet.architecture import L2Pool, MaxPool
from vggnet.architecture.geometry import WindowStep, steps_through
from vggnet.engine.cpu.kernels import lrn, pointwise
from vggnet.engine.cpu.kernels.jobs import NO_CONV, NO_MAP, ConvJob, Epilogue, Map, ReluMaskJob
from vggnet.engine.cpu.kernels.memory import ceil_div, split_range
from vggnet.engine.cpu.plan import builder, conv
from vggnet.engine.cpu.plan.builder import add_copy, constant_epilogue
from vggnet.engine.cpu.plan.passes import PassBuilder
from vggnet.engine.cpu.plan.tape import Saved
from vggnet.engine.cpu.plan.windows import plain_conv, plain_form
from vggnet.engine.plan import Stage
from vggnet.weights.fusion import fold

MIN_FUSED_STEM = 1 << 20
"""The fewest floats in a stem's output that is made patch by patch. A smaller one stays in cache as it is."""
MAX_CHANNELS_AFTER_STEM = 128
"""The convolution that runs a stem must keep its weights transformed."""
MIN_BANDED_MAP = 1 << 24
"""The fewest floats in a map that is made in bands. A smaller one is not worth the rows that two bands both compute."""
BAND_CELLS = 16
"""Rows of cells in a band, unless that makes fewer than four bands."""


class ForwardBuilder(PassBuilder):
    """Writes a forward pass. Images take the large stages one by one, and then the others together."""

    def build(self, input: Map, hashes: Map, *outputs: Map, fast: bool, packs_head: bool) -> None:
        """Write the steps from the input to each of `plan.outputs`.

        `hashes` has equal pixels where the input's receptive fields are equal. For images it is the input itself.
        `fast` allows 16-bit products. Without `packs_head`, large fully connected layers are read where they lie.
        """
        self._fast, self._packs_head = fast, packs_head
        plan, large = self.plan, self.large_stage_count
        self._hash_fields(hashes)
        kept = dict(zip(self.output_stages, outputs, strict=True))
        if large == 0:
            return self._add_stages(range(len(plan.stages)), self._prepare(input), kept, self.tape)
        if large - 1 not in kept:
            multiple = conv.panel_width(plan.stages[large - 1].conv)
            kept[large - 1] = self.program.new_map(None, input.images, plan.shapes[large], multiple)
        for image in range(input.images):
            image_kept = {index: maps.image(image) for index, maps in kept.items()}
            image_tape = [saved.image(image) for saved in self.tape]
            self._add_stages(range(large), self._prepare(input.image(image)), image_kept, image_tape)
        self._add_stages(range(large, len(plan.stages)), kept[large - 1], kept, self.tape)

    def _hash_fields(self, hashes: Map) -> None:
        """Give each max-pool that saves its winners the hashes of its input, by which it finds ties."""
        steps = [WindowStep(1, 1, 0, hashes.height, hashes.width)] if hashes.channels > 1 else []
        for index, stage in enumerate(self.plan.stages):
            if self.plan.needs_grad and isinstance(stage.pool, MaxPool):
                hashes = builder.add_hashing(self.program, hashes, steps)
                self.tape[index] = self.tape[index]._replace(hashes=hashes)
                steps = []
            steps += steps_through([stage.conv, stage.pool], self.plan.shapes[index])

    def _prepare(self, input: Map) -> Map:
        """Return the caller's input as the kernels read it, and normalised if it is images."""
        if not (convention := self.plan.convention):
            return builder.with_whole_vectors(self.program, input, "ping")
        mean, std = np.array(convention.mean), np.array(convention.std)
        epilogue = constant_epilogue(self.program, input.channels, 1 / std, -mean / std)
        return add_copy(self.program, input, self.next_map(input, input.shape, multiple=1), epilogue)

    def _add_stages(self, indices: range, input: Map, kept: dict[int, Map], tape: list[Saved]) -> None:
        """Add consecutive stages. `kept` says where the outputs go that must outlast the following stage."""
        waiting = list(indices)
        while waiting:
            index = waiting.pop(0)
            add_pair = self._way_to_pair(index, input) if waiting and index not in kept else None
            last = waiting.pop(0) if add_pair else index
            multiple = conv.panel_width(self.plan.stages[last].conv)
            output = kept.get(last) or self.next_map(input, self.plan.shapes[last + 1], multiple)
            (add_pair or self._add_stage)(index, input, output, tape[index])
            if self.plan.needs_grad:
                self._save_for_backward(last, input, output, tape[last])
            input = output

    def _add_stage(self, index: int, input: Map, output: Map, saved: Saved) -> None:
        stage = self.plan.stages[index]
        if stage.conv and stage.conv.has_plain_window:
            self._add_conv(index, input, output)
        elif stage.conv:
            plain = plain_form(self.program, stage.conv, input, output, conv.panel_width(stage.conv))
            plain.add_input()
            self._add_conv(index, plain.input, plain.output)
            plain.add_output()
        elif stage.pool:
            builder.add_pool(self.program, stage.pool, input, output, saved)
        elif stage.lrn:
            job = self.lrn_job(stage.lrn, input, output)
            self.program.add(lrn.lrn_forward, job, output.rows, lrn.scratch_size(job))
        else:
            assert replace(stage, norm=None, relu=None) == Stage(stage.name), f"no kernel runs {stage}"
            add_copy(self.program, input, output, self._epilogues[index])

    def _add_conv(self, index: int, input: Map, output: Map, stem: ConvJob = NO_CONV, mask: Map = NO_MAP) -> None:
        """Add a stage that has a convolution. Its pool, if any, runs by itself where fusing it would cost more."""
        stage = self.plan.stages[index]
        assert stage.conv
        method = conv.choose_method(stage.conv, input.shape)
        jobs = self._conv_jobs(index, input, output, pool=stage.pool is not None)
        unpooled = None
        if stage.pool and not (method is conv.STEM or (method is conv.WINOGRAD and conv.should_fuse_pool(jobs[0]))):
            unpooled = self.program.new_map("unpooled", input.images, stage.conv.output(input.shape))
            jobs = self._conv_jobs(index, input, unpooled, pool=False)
        for job in jobs:
            if method is conv.WINOGRAD:
                conv.add_tiled(self.program, self._tiled(job), stem, mask)
            else:
                method.add_forward(self.program, job)
        if stage.pool and unpooled:
            builder.add_pool(self.program, stage.pool, unpooled, output, Saved())

    def _conv_jobs(self, index: int, input: Map, output: Map, *, pool: bool = False) -> list[ConvJob]:
        layer = self.plan.stages[index].conv
        assert layer
        is_head = self.weights.is_large_head(layer)
        bfloat16 = is_head and self._fast
        table = self.weights.unpacked(self.program, layer) if is_head and not self._packs_head else 0
        weights = table or self.packed(layer, bfloat16=bfloat16)
        jobs = conv.conv_jobs(plain_conv(layer), input, output, weights, self._epilogues[index])
        return [job._replace(pool=pool, bfloat16=bfloat16, unpacked=bool(table)) for job in jobs]

    def _tiled(self, job: ConvJob) -> ConvJob:
        """Return a job for Winograd's method with its tile, and with its weights' scales if it is to use integers."""
        job = conv.with_best_tile(job)
        if self._fast and conv.suits_integers(job):
            return job._replace(scales=self.program.constant(self.weights.scales(job)))
        return job

    def _way_to_pair(self, index: int, input: Map) -> Callable[[int, Map, Map, Saved], None] | None:
        """Return what adds this stage and the next without storing all of the map between them, if that pays."""
        (first, second), shapes = self.plan.stages[index : index + 2], self.plan.shapes[index : index + 3]
        if not (first.conv and second.conv and first.conv.groups == second.conv.groups == 1) or first.pool:
            return None
        method, next_method = conv.choose_method(first.conv, shapes[0]), conv.choose_method(second.conv, shapes[1])
        if next_method is not conv.WINOGRAD or not (first.conv.has_plain_window and second.conv.has_plain_window):
            return None
        if method is conv.STEM and second.conv.kernel == 3 and second.conv.padding <= 1:
            has_few_weights = shapes[1].channels * shapes[2].channels <= MAX_CHANNELS_AFTER_STEM**2
            return self._add_two_from_stem if prod(shapes[1]) >= MIN_FUSED_STEM and has_few_weights else None
        is_large = input.images == 1 and prod(shapes[1]) >= MIN_BANDED_MAP
        return self._add_two_in_bands if method is conv.WINOGRAD and is_large else None

    def _add_two_from_stem(self, index: int, input: Map, output: Map, saved: Saved) -> None:
        """Add a convolution that runs the stem before it on each patch that it needs."""
        between = Map.dense(0, input.images, self.plan.shapes[index + 1])
        (stem,) = self._conv_jobs(index, input, between)
        self._add_conv(index + 1, between, output, stem, saved.relu_mask)

    def _add_two_in_bands(self, index: int, input: Map, output: Map, saved: Saved) -> None:
        """Add two convolutions, some rows at a time, so that the map between them is never whole."""
        between = Map.dense(0, 1, self.plan.shapes[index + 1])
        pools = self.plan.stages[index + 1].pool is not None
        (first,) = map(self._tiled, self._conv_jobs(index, input, between))
        (second,) = map(self._tiled, self._conv_jobs(index + 1, between, output, pool=pools))
        bands = min(second.cells_down, max(4, second.cells_down // BAND_CELLS))
        side = second.tile * second.cell
        for band in range(bands):
            # The second convolution's rows of cells need those of the first from `above` to `below`.
            start, count = split_range(second.cells_down, bands, band)
            above = min(first.cells_down - 1, max(0, start * side - second.padding) // first.tile)
            below = ceil_div((start + count) * side - second.padding + second.kernel - 1, first.tile)
            below = min(first.cells_down, max(above + 1, below))
            top = above * first.tile
            rows = min(between.height, below * first.tile) - top
            buffer = self.program.buffer("band", rows * between.row_stride)
            shifted = between._replace(address=buffer - top * between.row_stride)
            conv.add_tiled(self.program, first._replace(output=shifted).slice_cell_rows(above, below - above))
            if self.plan.needs_grad and self.plan.stages[index].relu:
                job = ReluMaskJob(shifted.slice_rows(top, rows), saved.relu_mask.slice_rows(top, rows))
                self.program.add(pointwise.save_relu_mask, job, rows)
            conv.add_tiled(self.program, second._replace(input=shifted).slice_cell_rows(start, count))

    def _save_for_backward(self, index: int, input: Map, output: Map, saved: Saved) -> None:
        """Write a stage's part of the tape. A max-pool has written its winners already."""
        stage = self.plan.stages[index]
        if stage.relu:
            self.program.add(pointwise.save_relu_mask, ReluMaskJob(output, saved.relu_mask), output.rows)
        if stage.lrn or isinstance(stage.pool, L2Pool):
            add_copy(self.program, input, saved.input)
        if isinstance(stage.pool, L2Pool):
            add_copy(self.program, output, saved.output)

    @cached_property
    def _epilogues(self) -> list[Epilogue]:
        """Each stage's bias, batch norm and ReLU."""
        epilogues = []
        for stage, shape in zip(self.plan.stages, self.plan.shapes[1:], strict=True):
            scale, shift = fold(self.weights.tensors, stage.conv, stage.norm)
            epilogues.append(constant_epilogue(self.program, shape.channels, scale, shift, relu=bool(stage.relu)))
        return epilogues
