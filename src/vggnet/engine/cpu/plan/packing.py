"""Packs weights into panels: the order in which the kernels read them.

A large head is at first read where it lies, such as in a mapped file. `CpuEngine` packs it once those slower calls have
cost as much as packing would. Both kernels add up in the same order, so that changes no result. With the precision
"fast", a large head is rounded to bfloat16 on every processor.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from math import prod
from threading import RLock

import numpy as np

from vggnet.architecture import Architecture, Conv, FullyConnected
from vggnet.engine.cpu.kernels import layout, winograd
from vggnet.engine.cpu.kernels.jobs import Address, ConvGradientJob, ConvJob, Map, PackJob, RoundJob
from vggnet.engine.cpu.kernels.memory import ceil_div
from vggnet.engine.cpu.plan.conv import add_flipping, flipped_size, group_block_count, panel_width
from vggnet.engine.cpu.runtime.arrays import address, new_array
from vggnet.engine.cpu.runtime.program import Program, cached_program
from vggnet.engine.cpu.runtime.target import LANES, PANEL, WIDE_PANEL, round_up
from vggnet.utils.threads import in_parallel, thread_count
from vggnet.weights import Floats
from vggnet.weights.snapshot import Snapshot

CHUNK_FLOATS = 1 << 20
"""Weights that start at an odd byte of their file are copied first, so they go a few panels at a time."""
MAX_PACKING_THREADS = 4
"""Packing is bound by memory."""
MIN_LARGE_HEAD = 1 << 20
"""The fewest weights in a fully connected layer that is worth leaving unpacked, or rounding to bfloat16."""


class PackedWeights:
    """A snapshot's weights in each form that the kernels read. A form is made when a program first needs it."""

    def __init__(self, architecture: Architecture, tensors: Snapshot) -> None:
        self.tensors, self._architecture = tensors, architecture
        self._made: dict[Hashable, Floats] = {}
        self._lock = RLock()

    def is_large_head(self, conv: Conv) -> bool:
        if not isinstance(conv, FullyConnected) or (conv.groups, conv.stride, conv.padding) != (1, 1, 0):
            return False
        return self._architecture.input_channels[conv.name] * conv.channels * prod(conv.kernel_shape) >= MIN_LARGE_HEAD

    def pack(self, convs: Iterable[Conv], *, bfloat16: bool = False) -> list[Floats]:
        """Return each convolution's weights as [panel][input channel][row][column][output channel].

        The last panel is filled up with zeros. The input channels are those of the panel's block of groups, and zeros
        keep the groups apart. Where nothing is rounded or put between them, they take the place of the snapshot's own.
        """
        keys = [(conv, bfloat16) for conv in convs]
        with self._lock:
            missing = {key: self._empty_panels(*key) for key in keys if key not in self._made}
            calls = [call for key, packed in missing.items() for call in self._packing_calls(*key, packed)]
            in_parallel(calls, min(thread_count(None), MAX_PACKING_THREADS))
            self._made.update(missing.items())
        return [self._made[key] for key in keys]

    def unpacked(self, program: Program, conv: Conv) -> Address:
        """Return the table of a `ConvJob` whose weights are `unpacked`, or 0 if they do not lie as it needs."""
        key, starts = f"{conv.name}.weight", []
        for index, rows in enumerate(self.tensors.block_rows(key)):
            if (block := self.tensors.plain_block(key, index)) is None:
                return 0
            program.constant(block)
            starts += [block.ctypes.data + row * block.strides[0] for row in range(0, rows.stop - rows.start, LANES)]
        return program.constant(np.array(starts, np.int64).view(np.float32))

    def flipped(self, job: ConvGradientJob) -> Floats:
        """Return a job's weights, which must come from `pack`, flipped and transposed."""
        return self._derive(("flipped", job.weights), flipped_size(job), partial(add_flipping, job))

    def scales(self, job: ConvJob) -> Floats:
        """Return the scales that quantize a tiled job's weights, which must come from `pack`."""
        return self._derive(("scales", job.weights, job.tile), winograd.scales_size(job), partial(_add_measuring, job))

    def _derive(self, key: Hashable, size: int, add_steps: Callable[[Program, Address], None]) -> Floats:
        """Return values that a program of their own writes, once."""
        with self._lock:
            if key not in self._made:
                program, values = Program(min(thread_count(None), MAX_PACKING_THREADS)), new_array(size)
                add_steps(program, address(values))
                program.run([])
                self._made[key] = values
        return self._made[key]

    def _empty_panels(self, conv: Conv, bfloat16: bool) -> Floats:
        inputs, width = self._architecture.input_channels[conv.name], panel_width(conv)
        block_inputs = inputs // group_block_count(conv, inputs)
        return new_array(ceil_div(conv.channels, width), block_inputs, *conv.kernel_shape, width >> bfloat16)

    def _packing_calls(self, conv: Conv, bfloat16: bool, packed: Floats) -> Iterator[Callable[[], None]]:
        for index in range(len(self.tensors.block_rows(f"{conv.name}.weight"))):
            yield partial(_pack_block, conv, self.tensors, index, packed, bfloat16)


def _pack_block(conv: Conv, tensors: Snapshot, index: int, packed: Floats, bfloat16: bool) -> None:
    """Pack one of the blocks of output channels in which a snapshot holds a layer's weights."""
    key, width = f"{conv.name}.weight", panel_width(conv)
    rows, weight = tensors.block_rows(key)[index], tensors.block(key, index)
    panels = packed[rows.start // width : ceil_div(rows.stop, width)]
    groups = packed.shape[1] // weight.shape[1]
    if groups > 1:
        spread = np.zeros((len(weight), groups, *weight.shape[1:]), np.float32)
        group_of_row = np.arange(rows.start, rows.stop) // (conv.channels // conv.groups) % groups
        spread[np.arange(len(weight)), group_of_row] = weight
        weight = spread.reshape(len(weight), *packed.shape[1:-1])
    step = ceil_div(CHUNK_FLOATS, packed[0].size)
    for panel in range(0, len(panels), step):
        chunk = without_gaps(weight[panel * width : (panel + step) * width])
        (_pack_rounded if bfloat16 else _pack)(1, chunk, panels[panel : panel + step], width)
    if groups == 1 and not bfloat16:
        tensors.share(key, index, np.moveaxis(panels, -1, 1))


def without_gaps(weight: Floats) -> Floats:
    """Return (O, I, k, k) weights that are contiguous in either of PyTorch's layouts, by a copy if they are not."""
    return weight if weight.transpose(0, 2, 3, 1).flags.c_contiguous else np.ascontiguousarray(weight)


def add_packing(program: Program, weight: Map, packed: Address, width: int = PANEL, *, unpack: bool = False) -> None:
    """Add a step that packs weights `without_gaps` into panels of this width, or with `unpack` does the reverse."""
    outputs, inputs, taps = weight.images, weight.channels, weight.height * weight.width
    # In planes the taps follow each input channel, as they do in a panel, so they can pass for more channels.
    job = PackJob(weight.address, packed, outputs, inputs * taps, inputs * taps, PANEL)
    if weight.channel_stride == 1:
        job = job._replace(inputs=inputs, taps=taps, tap_stride=inputs)
    program.add(layout.pack_weights, job._replace(panel_width=width, unpack=unpack), ceil_div(outputs, width))


_pack = cached_program(add_packing)


@cached_program
def _pack_rounded(program: Program, weight: Map, packed: Address, width: int) -> None:
    floats = round_up(weight.images, width) * prod(weight.shape)
    exact = program.buffer("weights", floats)
    add_packing(program, weight, exact, width)
    program.add(layout.round_weights, RoundJob(exact, packed, floats // WIDE_PANEL), tasks=1)


def _add_measuring(job: ConvJob, program: Program, scales: Address) -> None:
    input, output = job.input._replace(address=0), job.output._replace(address=0)  # they are another program's
    job = job._replace(input=input, output=output, scales=scales)
    program.add(winograd.measure_scales, job, ceil_div(output.channels, PANEL), winograd.buffer_size(job))
