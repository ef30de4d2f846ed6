"""Writes a plan's backward pass into a program: from the gradients of its outputs, and its tape, to the input's."""

from functools import partial

import numpy as np

from vggnet.engine.cpu.kernels import lrn, pointwise
from vggnet.engine.cpu.kernels.jobs import NO_MAP, LrnGradientJob, Map, ReluMaskJob
from vggnet.engine.cpu.plan.builder import add_copy, add_pool_gradient, constant_epilogue
from vggnet.engine.cpu.plan.conv import add_input_gradient, panel_width
from vggnet.engine.cpu.plan.passes import PassBuilder
from vggnet.engine.cpu.plan.tape import Saved
from vggnet.engine.cpu.plan.windows import plain_form
from vggnet.weights.fusion import fold


class BackwardBuilder(PassBuilder):
    """Writes a backward pass. Images take the small stages together, and then the large ones one by one."""

    def build(self, grad_input: Map, *grad_outputs: Map, in_place: bool, accumulate: bool) -> None:
        """Write the steps from the gradient of each of `plan.outputs` to the input's.

        With `in_place` they overwrite the last of `grad_outputs`. With `accumulate` they add to `grad_input`.
        """
        self._accumulate = accumulate
        large, depth = self.large_stage_count, len(self.plan.stages)
        incoming = dict(zip(self.output_stages, grad_outputs, strict=True))
        grad = incoming.pop(depth - 1) if in_place else None
        if large == 0:
            return self._add_stages(range(depth), grad, incoming, self.tape, grad_input)
        if large < depth:
            between = self.program.new_map(None, grad_input.images, self.plan.shapes[large])
            self._add_stages(range(large, depth), grad, incoming, self.tape, between)
            grad = between
        for image in range(grad_input.images):
            image_grad = grad.image(image) if grad else None
            image_incoming = {index: maps.image(image) for index, maps in incoming.items()}
            image_tape = [saved.image(image) for saved in self.tape]
            self._add_stages(range(large), image_grad, image_incoming, image_tape, grad_input.image(image))

    def _add_stages(
        self, indices: range, grad: Map | None, incoming: dict[int, Map], tape: list[Saved], grad_input: Map
    ) -> None:
        """Add consecutive stages, last first, and leave the result in `grad_input`.

        `grad` comes from later stages and is overwritten. `incoming` has the caller's gradients, which join it.
        """
        program, shapes = self.program, self.plan.shapes
        convention = self.plan.convention if indices.start == 0 else None
        accumulate = self._accumulate and indices.start == 0
        for index in reversed(indices):
            stage = self.plan.stages[index]
            if index in incoming:
                total = grad or self.next_map(incoming[index], shapes[index + 1])
                grad = add_copy(program, incoming[index], total, accumulate=grad is not None)
            assert grad
            if stage.relu:
                program.add(pointwise.relu_backward, ReluMaskJob(grad, tape[index].relu_mask), grad.rows)
            if stage.norm:
                scale, _ = fold(self.weights.tensors, stage.conv, stage.norm)
                add_copy(program, grad, grad, constant_epilogue(program, grad.channels, scale))
            if stage.conv or stage.pool or stage.lrn:
                # The first stage writes the result itself, unless that must be scaled or added. Only a pool can add.
                is_final = index == indices.start and not convention and (stage.pool is not None or not accumulate)
                result = grad_input if is_final else self.next_map(grad, shapes[index])
                self._add_stage(index, grad, result, tape[index], accumulate and is_final)
                grad = result
        assert grad
        if grad is not grad_input:
            epilogue = constant_epilogue(program, grad.channels, 1 / np.array(convention.std if convention else 1))
            add_copy(program, grad, grad_input, epilogue, accumulate=accumulate)

    def _add_stage(self, index: int, grad_output: Map, grad_input: Map, saved: Saved, accumulate: bool) -> None:
        stage = self.plan.stages[index]
        if stage.conv:
            # Flipped weights are kept only where each image would need them anew. The others are most of the memory.
            flipped = self.weights.flipped if index < self.large_stage_count else None
            add = partial(add_input_gradient, self.program, weights=self.packed(stage.conv), flipped=flipped)
            if stage.conv.has_plain_window:
                return add(stage.conv, grad_output, grad_input)
            plain = plain_form(self.program, stage.conv, grad_input, grad_output, panel_width(stage.conv))
            plain.add_output_gradient()
            add(plain.conv, plain.output, plain.input)
            plain.add_input_gradient()
        elif stage.pool:
            add_pool_gradient(self.program, stage.pool, grad_output, grad_input, saved, accumulate=accumulate)
        elif stage.lrn:
            job = LrnGradientJob(grad_output, grad_input, self.lrn_job(stage.lrn, saved.input, NO_MAP))
            self.program.add(lrn.lrn_backward, job, grad_input.rows, lrn.scratch_size(job.forward))
