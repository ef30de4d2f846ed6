"""Each stage of VGG-16 on the engine, against what this machine's arithmetic and memory allow.

python benchmarks/floors.py PHOTOS [--batch 16] [--threads 1] [--precision fast]

The arithmetic floor counts Winograd's products with tiles of 7 and no transforms, and for the head the nonzero inputs.
The memory floor is one reading of the weights that are needed. Stages are timed inside whole runs.
conv1_1 runs inside conv1_2, so they share a row. Integer products count as two for one.
"""

import argparse
import ctypes
import statistics
import time
from collections import defaultdict, namedtuple
from functools import partial
from pathlib import Path

import numpy as np
import torch
from photos import batch_of
from timing import heading, row, seconds_of

import vggnet
from vggnet.architecture import Architecture, Conv, FullyConnected
from vggnet.engine.cpu import engine as cpu_engine
from vggnet.engine.cpu.engine import CpuEngine
from vggnet.engine.cpu.plan.forward import ForwardBuilder
from vggnet.engine.cpu.runtime import compiler
from vggnet.weights import open_model

ROUNDS = 15
PRODUCTS_PER_OUTPUT = 81 / 49

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("photos", type=Path)
parser.add_argument("--batch", type=int, default=1, choices=range(1, 17))
parser.add_argument("--threads", type=int, default=torch.get_num_threads())
parser.add_argument("--precision", default="float32", choices=["float32", "fast"])
arguments = parser.parse_args()

# Nothing multiplies quicker here than the engine's direct convolution, at its best.
layers = Conv("first", channels=256), Conv("direct", channels=512, stride=2)
direct = CpuEngine(vggnet.create(Architecture("products", layers)).to_model())
maps = np.ones((1, 48, 48, 256), "f").transpose(0, 3, 1, 2)
block = np.ones((1 << 15, 4096), "f")
multiply = partial(direct.activations, maps, ["direct"], after="first", threads=arguments.threads)
macs_per_second = 24 * 24 * 9 * 256 * 512 / min(seconds_of(multiply) for _ in range(300))
bytes_per_second = block.nbytes / min(seconds_of(np.dot, block, block[0]) for _ in range(9))

# A step before and after each stage reads the clock.
marks, stages = [], []
no_job = namedtuple("NoJob", [])()
clock = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(lambda *_: marks.append(time.perf_counter()))
compiler._addresses[clock_kernel := object()] = ctypes.cast(clock, ctypes.c_void_p).value


def clocked(add_stages, count):
    def add(builder, index, *maps):
        builder.program.add(clock_kernel, no_job, tasks=1)
        add_stages(builder, index, *maps)
        builder.program.add(clock_kernel, no_job, tasks=1)
        stages.append(index + count - 1)

    return add


ForwardBuilder._add_stage = clocked(ForwardBuilder._add_stage, 1)
ForwardBuilder._add_two_from_stem = clocked(ForwardBuilder._add_two_from_stem, 2)
cpu_engine.PACKING_COST = 0
engine, is_fast = CpuEngine(open_model("vgg16"), arguments.precision), arguments.precision == "fast"
batches = [x.numpy() for x in batch_of(arguments.photos, ROUNDS * arguments.batch, 224).split(arguments.batch)]
plan = engine.plan(batches[0].shape, ("fc8",), None)
for x in batches:
    engine.run(plan, x, threads=arguments.threads)
durations = np.diff(np.reshape(marks, (ROUNDS, -1, 2)))[..., 0]
seconds = defaultdict(float)
for index, duration in zip(stages, np.median(durations, axis=0), strict=True):
    seconds[index] += duration
inputs = [engine.activations(x, [stage.name for stage in plan.stages[-4:-1]]) for x in batches]

print(f"{macs_per_second / 1e9:.0f} GMAC and {bytes_per_second / 1e9:.0f} GB a second; times are in ms a photo")
heading("stage", "time", "arithmetic floor", "memory floor", "over the higher floor")
totals, waiting = np.zeros(4), 0
for index, stage in enumerate(plan.stages):
    shape, conv = plan.shapes[index], stage.conv
    weights = shape.channels * conv.channels * conv.kernel**2
    macs = arguments.batch * shape.channels * conv.channels * shape.height * shape.width * PRODUCTS_PER_OUTPUT
    macs /= 2 if is_fast and index else 1
    if isinstance(conv, FullyConnected):
        nonzeros = [activations[plan.stages[index - 1].name] != 0 for activations in inputs]
        macs = weights * statistics.median(nonzero.mean() * len(nonzero) for nonzero in nonzeros)
        weights *= statistics.median(nonzero.any(0).mean() for nonzero in nonzeros) / (2 if is_fast else 1)
    floors = macs / macs_per_second, 4 * weights / bytes_per_second
    waiting += np.array([seconds[index], *floors, max(floors)]) * 1000 / arguments.batch
    if seconds[index]:
        row(conv.name, *(f"{ms:.2f}" for ms in waiting[:3]), f"{waiting[0] / waiting[3]:.2f}")
        totals, waiting = totals + waiting, 0
row("all", *(f"{ms:.1f}" for ms in totals[:3]), f"{totals[0] / totals[3]:.2f}")
