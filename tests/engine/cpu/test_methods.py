"""Which kernel and tile each layer gets. A fall to a slower one would give right answers, and so fail no other test."""

from types import SimpleNamespace

import numpy as np
import pytest

from vggnet.architecture import build
from vggnet.engine.cpu.kernels import direct, pooling, sparse, stem, winograd
from vggnet.engine.cpu.kernels.jobs import Map
from vggnet.engine.cpu.plan import conv
from vggnet.engine.cpu.plan.backward import BackwardBuilder
from vggnet.engine.cpu.plan.conv import fuses_pool, panel_width
from vggnet.engine.cpu.plan.forward import ForwardBuilder
from vggnet.engine.cpu.runtime.program import Program
from vggnet.engine.plan import PlanCache

NAMES = {
    stem.convolve_stem: "stem",
    direct.convolve_strided: "strided",
    direct.convolve_backward: "direct",
    sparse.convolve_sparse: "sparse",
    pooling.max_pool: "pool",
}


class Recorder(Program):
    """Keeps the name of each convolution's and max-pool's kernel.

    Winograd's is its tile, with i for integers, + for a fused pool, and `stem>` in front for a fused stem.
    """

    def __init__(self):
        super().__init__(threads=2)
        self.methods = []

    def add(self, kernel, job, tasks, scratch=0):
        if kernel is winograd.convolve_winograd:
            marks = "i" * bool(job.conv.scales) + "+" * job.conv.pool
            self.methods.append("stem>" * bool(job.stem.weights) + f"{job.conv.tile}{marks}")
        elif kernel in NAMES:
            self.methods.append(NAMES[kernel])


def methods(architecture, size, backward=False, fast=False):
    """Return what a pass over one image runs, in the order of the layers. It is only planned, on stand-in weights."""
    tensors = {key: np.ones(shape[:1], np.float32) for key, shape in architecture.tensor_shapes.items()}
    any_weights = np.ones(1, np.float32)
    weights = SimpleNamespace(tensors=tensors, is_large_head=lambda conv: False)
    weights.pack = lambda convs, **_: [any_weights for _ in convs]
    weights.flipped = weights.scales = lambda job: any_weights
    plan = PlanCache(architecture, None, fuses_pool)((1, 3, size, size), architecture.names[-1:], None, backward)
    program = Recorder()
    input = Map.dense(program.argument(), 1, plan.shapes[0])
    output = Map.dense(program.argument(), 1, plan.shapes[-1], panel_width(plan.stages[-1].conv))
    if backward:
        BackwardBuilder(weights, program, plan, 0, 1).build(input, output, in_place=False, accumulate=False)
        return " ".join(reversed(program.methods))
    ForwardBuilder(weights, program, plan, 0, 1).build(input, input, output, fast=fast, packs_head=True)
    return " ".join(program.methods)


def test_vgg16_at_224_px():
    vgg16 = build("vgg16")
    assert methods(vgg16, 224) == "stem>7+ 7 7+ 7 7 7+ 7 7 7+ 7 7 7+" + " sparse" * 3
    assert methods(vgg16, 224, backward=True) == "7 8 8 8 8 8 8 7 7 7 7 7 7" + " direct" * 3


@pytest.mark.parametrize(("quick", "mark"), [(True, "i"), (False, "")])
def test_fast_takes_integers_only_where_the_processor_gains(monkeypatch, quick, mark):
    monkeypatch.setattr(conv, "QUICK_INTEGERS", quick)
    expected = "stem>7+ 7 7+ 7 7 7+ 7 7 7+ 7 7 7+".replace("7", "7" + mark) + " sparse" * 3
    assert methods(build("vgg16"), 224, fast=True) == expected


def test_vgg16_at_32_px():
    """The last two blocks have tiny maps."""
    vgg16 = build("vgg16", size=32)
    assert methods(vgg16, 32) == "stem 7 pool 4 4+ 4 4 4+" + " sparse sparse sparse pool" * 2 + " sparse" * 3
    assert methods(vgg16, 32, backward=True) == "7 8 4 4 4 4 4 4 4 4 2 2 2" + " direct" * 3


def test_repvgg():
    repvgg = build("repvgg_a0").fused
    assert methods(repvgg, 224) == "stem strided 7 strided 7 7 7 strided" + " 7" * 13 + " strided sparse"
    assert methods(repvgg, 224, backward=True) == "7 7 8" + " 7" * 19 + " direct"


def test_each_group_of_a_wide_repvgg_is_a_convolution_of_its_own():
    repvgg = build("repvgg_b1g4").fused
    stages = [" strided" + " 7" * count for count in (0, 9, 14, 39, 0)]  # a layer with groups counts four times
    assert methods(repvgg, 224).split() == ["stem", *"".join(stages).split()[1:], "sparse"]
