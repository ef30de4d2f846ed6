"""A whole model on the CPU: named activations, and the gradient of their input."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from math import ceil
from typing import Any

import numpy as np

from vggnet.engine.cpu.kernels.jobs import Address, Map
from vggnet.engine.cpu.plan.backward import BackwardBuilder
from vggnet.engine.cpu.plan.conv import fuses_pool, panel_width
from vggnet.engine.cpu.plan.forward import ForwardBuilder
from vggnet.engine.cpu.plan.packing import PackedWeights
from vggnet.engine.cpu.plan.tape import tape_length
from vggnet.engine.cpu.runtime.arrays import new_array, new_maps, readable
from vggnet.engine.cpu.runtime.program import Program, cached_program
from vggnet.engine.plan import Plan, PlanCache
from vggnet.utils.threads import in_parallel, thread_count
from vggnet.weights import Floats, Model
from vggnet.weights.snapshot import Snapshot

# A longer batch runs in parts, so that the workspace does not grow with it.
MAX_BATCH_VALUES = 32 * 3 * 224 * 224
MAX_BATCH_SIZE = 256
MIN_SHARD_SIZE = 16
"""A long batch runs as two shards, on half the threads each. That is up to 12% quicker where cores share no cache."""
UNPACKED_CALL_COST, PACKING_COST = 4, 50
"""What a call on an unpacked head loses, and what packing it takes, in the time that one more position adds."""


class CpuEngine:
    """A model's weights, packed for this processor and run by our kernels. Any number of threads may call it at once.

    Inputs are (N, 3, H, W) float32 arrays of RGB in [0, 1], with any strides. The model must have no branches.
    With the precision "fast", a pass that keeps no tape may multiply in 16 bits.
    """

    def __init__(self, model: Model, precision: str = "float32") -> None:
        assert not model.architecture.has_branches
        self._fast = precision == "fast"
        self._weights = PackedWeights(model.architecture, Snapshot.of(model.tensors))
        self._plans = PlanCache(model.architecture, model.convention, fuses_pool)
        self._run_pass = cached_program(partial(_build_pass, self._weights))
        self._unpacked_cost = 0

    def activations(
        self, x: Floats, names: Iterable[str], *, after: str | None = None, threads: int | None = None
    ) -> dict[str, Floats]:
        """Return the named layers' (N, C, H, W) maps, stored channels last. With `after`, `x` is that layer's map."""
        names = tuple(names)
        maps, _ = self.run(self.plan(x.shape, names, after), x, threads=threads)
        return {name: maps[name] for name in names}

    def plan(self, shape: tuple[int, ...], names: tuple[str, ...], after: str | None, needs_grad: bool = False) -> Plan:
        """Return the plan that gives the named layers, from images of this shape or from the layer `after`."""
        return self._plans(shape, names, after, needs_grad)

    def run(
        self, plan: Plan, x: Floats, *, hashes: Floats | None = None, threads: int | None = None
    ) -> tuple[dict[str, Floats], Floats]:
        """Run forward. Return the maps of `plan.outputs`, and the tape that `backward` needs, with a row an image.

        `hashes` is (N, 1, H, W), and identifies the receptive field of each pixel of `x` if earlier layers made it.
        """
        x = readable(x)
        maps = {stage.name: new_maps(len(x), shape, panel_width(stage.conv)) for stage, shape in plan.output_shapes()}
        tape = new_array(len(x), tape_length(plan))
        hashes = x if hashes is None else hashes
        assert len(hashes) == len(x) and hashes.shape[2:] == x.shape[2:]
        flags = {"fast": self._fast and not plan.needs_grad, "packs_head": self._should_pack_head(plan, len(x))}
        self._launch(ForwardBuilder, plan, [tape, x, hashes, *maps.values()], threads, **flags)
        return maps, tape

    def backward(
        self,
        plan: Plan,
        tape: Floats,
        grad_outputs: Mapping[str, Floats],
        *,
        total: Floats | None = None,
        in_place: bool = False,
        threads: int | None = None,
    ) -> Floats:
        """Return the (N, C, H, W) gradient of a run's input, as `Backend.backward` does for tensors."""
        shape, grad_input = plan.shapes[0], total
        if grad_input is None:
            grad_input = new_array(len(tape), *shape) if plan.convention else new_maps(len(tape), shape)
        grads = [grad_input, *(grad_outputs[name] for name in plan.outputs)]
        shapes = [shape, *(shape for _, shape in plan.output_shapes())]
        assert [grad.shape for grad in grads] == [(len(tape), *shape) for shape in shapes]
        self._launch(BackwardBuilder, plan, [tape, *grads], threads, in_place=in_place, accumulate=total is not None)
        return grad_input

    def _should_pack_head(self, plan: Plan, images: int) -> bool:
        """Return whether reading the head where it lies would by now have cost more than packing it."""
        if self._unpacked_cost < PACKING_COST:
            outputs = zip(plan.stages, plan.shapes[1:], strict=True)
            heads = [shape for stage, shape in outputs if stage.conv and self._weights.is_large_head(stage.conv)]
            if heads:
                cost = UNPACKED_CALL_COST + images * heads[0].height * heads[0].width
                self._unpacked_cost += PACKING_COST if plan.needs_grad else cost  # the backward pass needs it packed
            if self._unpacked_cost >= PACKING_COST:  # the programs so far would keep the unpacked weights in memory
                self._run_pass = cached_program(partial(_build_pass, self._weights))
        return self._unpacked_cost >= PACKING_COST

    def _launch(self, builder: type, plan: Plan, arrays: Sequence[Floats], threads: int | None, **flags: bool) -> None:
        """Run a pass on each part of a batch. The arrays are the tape, and then the maps for the builder's `build`."""
        threads = thread_count(threads)
        parts, shards = _split_batch(arrays[1], threads)
        if parts == 1 and len(arrays[0]):
            return self._run_pass(threads, builder, plan, *arrays, **flags)
        runs = []
        for part in zip(*(np.array_split(array, parts) for array in arrays), strict=True):
            if len(part[0]):
                runs.append(partial(self._run_pass, threads // shards, builder, plan, *part, **flags))
        in_parallel(runs, shards)


def _split_batch(x: Floats, threads: int) -> tuple[int, int]:
    """Return how many parts a batch runs in, and how many of them run at once."""
    batch_size = max(1, min(MAX_BATCH_SIZE, MAX_BATCH_VALUES * len(x) // max(1, x.size)))
    shards = 2 if threads % 2 == 0 and min(batch_size, len(x) // 2) >= MIN_SHARD_SIZE else 1
    return shards * max(1, ceil(len(x) / (shards * batch_size))), shards


def _build_pass(
    weights: PackedWeights, program: Program, builder: Any, plan: Plan, tape: Address, *maps: Map, **flags: bool
) -> None:
    builder(weights, program, plan, tape, maps[0].images).build(*maps, **flags)
