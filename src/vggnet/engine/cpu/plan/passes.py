"""What the builders of the forward and the backward pass share."""

import numpy as np

from vggnet.architecture import LRN, Conv, Shape
from vggnet.engine.cpu.kernels.jobs import Address, LrnJob, Map
from vggnet.engine.cpu.plan.packing import PackedWeights
from vggnet.engine.cpu.plan.tape import lay_out
from vggnet.engine.cpu.runtime.program import Program
from vggnet.engine.cpu.runtime.target import PANEL
from vggnet.engine.plan import Plan

MIN_LARGE_MAP = 56 * 56
"""From this many pixels on, images take a layer one by one and stay in cache. Smaller ones share its weights."""


class PassBuilder:
    """Writes a forward or backward pass over a plan's stages into a program."""

    def __init__(self, weights: PackedWeights, program: Program, plan: Plan, tape: Address, images: int) -> None:
        self.weights, self.program, self.plan = weights, program, plan
        self.tape = lay_out(plan, tape, images)
        small = (index for index, shape in enumerate(plan.shapes[:-1]) if shape.height * shape.width < MIN_LARGE_MAP)
        self.large_stage_count = next(small, len(plan.stages))
        self.output_stages = [index for index, stage in enumerate(plan.stages) if stage.name in plan.outputs]
        convs = (stage.conv for stage in plan.stages if stage.conv)
        weights.pack(conv for conv in convs if not weights.is_large_head(conv))  # at once, so that threads share it

    def next_map(self, previous: Map, shape: Shape, multiple: int = PANEL) -> Map:
        """Return maps that last for one more stage. Two buffers take turns, so that they do not overlap `previous`."""
        name = "pong" if previous.address == self.program.buffer("ping", 0) else "ping"
        return self.program.new_map(name, previous.images, shape, multiple)

    def packed(self, conv: Conv, *, bfloat16: bool = False) -> Address:
        """Return the address of a convolution's packed weights."""
        return self.program.constant(*self.weights.pack([conv], bfloat16=bfloat16))

    def lrn_job(self, lrn: LRN, input: Map, output: Map) -> LrnJob:
        constants = np.array([lrn.k, lrn.alpha, lrn.beta], np.float32)
        return LrnJob(input, output, lrn.size, self.program.constant(constants))
