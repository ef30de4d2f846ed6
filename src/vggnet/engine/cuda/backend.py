"""The `Backend` for NVIDIA GPUs: it runs a plan's stages forward, and then in reverse for the gradient."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache, partial

import torch
from torch import Tensor

from vggnet.architecture import MaxPool
from vggnet.engine.backend import Backend
from vggnet.engine.cuda import launch
from vggnet.engine.cuda.filters import DeviceFilters, channels_last, grad_dtype_for, upload_filters
from vggnet.engine.cuda.graphs import GraphCache
from vggnet.engine.cuda.launch import CudaEpilogue, new_maps
from vggnet.engine.plan import Plan, PlanCache, Stage
from vggnet.errors import VGGError
from vggnet.weights import Model

MIN_GRAPH_STAGES = 6
"""The fewest stages that get a CUDA graph. With fewer, it does not repay the copies of its input and outputs."""


class CudaBackend(Backend):
    """Runs plans whose layers all pass `has_kernel`. `Backend` documents the public methods."""

    batch_pixels = 1 << 20

    def __init__(self, model: Model, device: torch.device, dtype: torch.dtype) -> None:
        if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
            raise VGGError("the GPU kernels need an NVIDIA card from Ampere on: unset VGGNET_GPU_KERNELS")
        self.dtype, self.grad_dtype = dtype, grad_dtype_for(dtype)
        self._device = device
        self._convention = model.convention
        self._plans = PlanCache(model.architecture, model.convention, fuses_pool=lambda conv, pool, needs_grad: True)
        self._graphs = GraphCache()
        # Each upload is made once, since it makes the host wait for all that is queued on the device.
        self._upload_filters = cache(partial(upload_filters, model, device=device, dtype=dtype))
        self._upload_floats = lru_cache(256)(partial(torch.as_tensor, dtype=torch.float32, device=device))

    def plan(self, shape: tuple[int, ...], names: tuple[str, ...], after: str | None, needs_grad: bool) -> Plan:
        return self._plans(shape, names, after, needs_grad)

    def run(self, plan: Plan, x: Tensor, hashes: Tensor | None = None) -> list[Tensor]:
        with self._device_context():
            if len(plan.stages) < MIN_GRAPH_STAGES:
                return self._forward(plan, x)
            return self._graphs.run(partial(self._forward, plan), x, plan)

    def backward(
        self, plan: Plan, tape: Tensor, grad_outputs: Mapping[str, Tensor], total: Tensor | None, in_place: bool
    ) -> Tensor:
        if not len(tape):
            return self.empty_gradient(plan, tape)
        with self._device_context():
            deepest = grad_outputs[plan.outputs[-1]].to(self.grad_dtype, copy=not in_place)
            grad = channels_last(deepest, self.grad_dtype)
            for index, epilogue in reversed(list(enumerate(_epilogues(plan, tape)))):
                stage = plan.stages[index]
                if stage.name in plan.outputs[:-1]:
                    grad += grad_outputs[stage.name]
                filters = self._filters(stage)
                if index == 0 and not filters and not plan.convention:  # the last kernel, so it can add to `total`
                    return launch.run_epilogue_backward(grad, epilogue, total)
                grad = launch.run_epilogue_backward(grad, epilogue)
                if filters and filters.flipped:
                    grad = launch.run_conv(grad, filters.flipped, CudaEpilogue(plan.shapes[index]))
                elif filters:
                    grad = filters.cudnn_backward(grad, plan.shapes[index])
            if plan.convention:
                _, std = self._mean_and_std()
                grad = torch.div(grad, std, out=self.empty_gradient(plan, tape))
            return grad if total is None else total.add_(grad)

    def compare(
        self, kind: int, x: Tensor, y: Tensor, weights: Tensor, scale: float, *, needs_grad: bool, tied: Tensor | None
    ) -> Tensor:
        with self._device_context():
            grad_x = x.view(self.grad_dtype) if needs_grad else None
            return launch.run_distance(kind, x, y, self._upload_floats(weights), scale, grad_x)

    def tape_bytes(self, plan: Plan) -> int:
        return sum(epilogue.mask_bytes for epilogue in _epilogues(plan, tape=None)) if plan.needs_grad else 0

    def empty_outputs(self, plan: Plan, x: Tensor) -> list[Tensor]:
        maps = [new_maps(x, x.shape[0], shape, self.dtype) for _, shape in plan.output_shapes()]
        return [*maps, self._new_tape(plan, x)]

    def empty_gradient(self, plan: Plan, tape: Tensor) -> Tensor:
        if plan.convention:
            return tape.new_empty((tape.shape[0], *plan.shapes[0]), dtype=torch.float32)
        return new_maps(tape, tape.shape[0], plan.shapes[0], self.grad_dtype)

    def _forward(self, plan: Plan, x: Tensor) -> list[Tensor]:
        if not len(x):
            return self.empty_outputs(plan, x)
        tape = self._new_tape(plan, x)
        outputs = []
        for index, (stage, epilogue) in enumerate(zip(plan.stages, _epilogues(plan, tape), strict=True)):
            x = self._run_stage(x, self._filters(stage), epilogue, normalise=index == 0 and plan.convention is not None)
            if stage.name in plan.outputs:
                outputs.append(x)
        return [*outputs, tape]

    def _run_stage(self, x: Tensor, filters: DeviceFilters | None, epilogue: CudaEpilogue, normalise: bool) -> Tensor:
        if normalise:
            if filters and filters.conv.groups == 1 and x.shape[1] == 3:
                return launch.run_rgb_conv(x, self._convention, filters, epilogue)
            mean, std = self._mean_and_std()
            x = (x - mean) / std
        x = channels_last(x, self.dtype)
        if filters:
            return launch.run_conv(x, filters, epilogue)
        return launch.run_epilogue(x, None, epilogue, in_place=False)

    def _filters(self, stage: Stage) -> DeviceFilters | None:
        return self._upload_filters(stage.conv, stage.norm) if stage.conv or stage.norm else None

    def _mean_and_std(self) -> Tensor:
        """Return the input's normalisation, as (2, C, 1, 1)."""
        return self._upload_floats((self._convention.mean, self._convention.std))[:, :, None, None]

    def _new_tape(self, plan: Plan, x: Tensor) -> Tensor:
        return x.new_empty((x.shape[0], self.tape_bytes(plan)), dtype=torch.uint8)

    @contextmanager
    def _device_context(self) -> Iterator[None]:
        """Make the device current, since Triton launches there, and turn autocast off, since the type is chosen."""
        index = self._device.index if self._device.type == "cuda" else -1  # the CPU is for Triton's interpreter
        with torch.cuda.device(index), torch.autocast(self._device.type, enabled=False):
            yield


def _epilogues(plan: Plan, tape: Tensor | None) -> Iterator[CudaEpilogue]:
    """Yield each stage's epilogue. The tape holds their ReLU masks one after another, each for the whole batch."""
    start = 0
    for stage, shape in zip(plan.stages, plan.shapes, strict=False):
        assert stage.pool is None or isinstance(stage.pool, MaxPool)
        epilogue = CudaEpilogue(stage.conv.output(shape) if stage.conv else shape, stage.relu is not None, stage.pool)
        if tape is not None and plan.needs_grad and epilogue.mask_bytes:
            epilogue = epilogue._replace(relu_mask=tape.view(-1)[start:])
            start += len(tape) * epilogue.mask_bytes
        yield epilogue
