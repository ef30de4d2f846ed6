"""The CPU engine as a `Backend`, on tensors. This loads LLVM, so other modules import it only inside functions."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from vggnet.engine.backend import Backend, Comparison
from vggnet.engine.cpu import layers
from vggnet.engine.cpu.engine import CpuEngine
from vggnet.engine.cpu.plan.tape import tape_length
from vggnet.engine.cpu.runtime.target import LANES
from vggnet.engine.plan import Plan
from vggnet.nn.ops.layout import fake_maps
from vggnet.nn.ops.openmp import torch_threads
from vggnet.weights import Model


class CpuBackend(Backend):
    """Runs a model on float32 tensors, on as many threads as PyTorch has."""

    dtype = grad_dtype = torch.float32
    batch_pixels = 1 << 17
    has_compare = True

    def __init__(self, model: Model, precision: str) -> None:
        self._engine = CpuEngine(model, precision)

    def plan(self, shape: tuple[int, ...], names: tuple[str, ...], after: str | None, needs_grad: bool) -> Plan:
        return self._engine.plan(shape, names, after, needs_grad)

    def run(self, plan: Plan, x: Tensor, hashes: Tensor | None = None) -> list[Tensor]:
        bits = None if hashes is None else hashes.numpy(force=True).view(np.float32)  # kernels count in floats
        with torch_threads() as threads:
            maps, tape = self._engine.run(plan, x.float().numpy(force=True), hashes=bits, threads=threads)
        # The tape is bits. As integers they pass through hooks that keep autograd's floats in half precision.
        return [torch.from_numpy(array) for array in (*maps.values(), tape.view(np.int32))]

    def backward(
        self, plan: Plan, tape: Tensor, grad_outputs: Mapping[str, Tensor], total: Tensor | None, in_place: bool
    ) -> Tensor:
        saved = tape.contiguous().numpy(force=True).view(np.float32)
        grads = {name: grad.numpy(force=True) for name, grad in grad_outputs.items()}
        so_far = None if total is None else total.numpy()
        with torch_threads() as threads:
            grad_input = self._engine.backward(plan, saved, grads, total=so_far, in_place=in_place, threads=threads)
        return torch.from_numpy(grad_input)

    def compare(self, comparison: Comparison, x: Tensor, y: Tensor, *, needs_grad: bool) -> Tensor:
        kind, epsilon, weights, scale, mask, tied = comparison
        with torch_threads() as threads:
            sums = layers.compare(
                kind,
                x.numpy(),
                y.numpy(),
                weights.numpy() * scale,
                needs_grad=needs_grad,
                tied=_or_ones(tied),
                mask=_or_ones(mask),
                epsilon=epsilon,
                threads=threads,
            )
        return torch.from_numpy(sums)

    def has_similarity(self, channels: int) -> bool:
        return channels % LANES == 0

    def moments(self, x: Tensor, y: Tensor, mask: Tensor | None) -> Tensor:
        with torch_threads() as threads:
            return torch.from_numpy(layers.moments(x.numpy(), y.numpy(), mask=_or_ones(mask), threads=threads))

    def similarity_gradient(self, x: Tensor, y: Tensor, mask: Tensor | None, factors: Tensor) -> None:
        with torch_threads() as threads:
            layers.similarity_gradient(x.numpy(), y.numpy(), factors.numpy(), mask=_or_ones(mask), threads=threads)

    def tape_bytes(self, plan: Plan) -> int:
        return 4 * tape_length(plan)

    def empty_outputs(self, plan: Plan, x: Tensor) -> list[Tensor]:
        maps = [fake_maps(x, shape, stage.conv) for stage, shape in plan.output_shapes()]
        return [*maps, x.new_empty((x.shape[0], self.tape_bytes(plan) // 4), dtype=torch.int32)]

    def empty_gradient(self, plan: Plan, tape: Tensor) -> Tensor:
        shape = plan.shapes[0]
        return tape.new_empty(tape.shape[0], *shape, dtype=self.dtype) if plan.convention else fake_maps(tape, shape)


def _or_ones(by_pixel: Tensor | None) -> ArrayLike:
    return 1 if by_pixel is None else by_pixel.numpy()
