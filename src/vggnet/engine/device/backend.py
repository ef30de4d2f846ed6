"""The `Backend` for any device: it runs a plan's steps forward, and then in reverse for the gradient."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from vggnet.engine.backend import Backend, Comparison
from vggnet.engine.device.filters import channels_last, grad_dtype_for, new_maps, upload_filters
from vggnet.engine.device.steps import Preprocess, Step, steps_for
from vggnet.engine.plan import Plan, PlanCache
from vggnet.weights import Model

if TYPE_CHECKING:
    from vggnet.engine.device.triton.steps import TritonKernels


class PlannedStep(NamedTuple):
    step: Step
    output: str | None
    """The layer that it gives, if the caller wants that one."""


class DeviceBackend(Backend):
    """Runs any plan, with `kernels` for the stages that those have. `Backend` documents the public methods.

    Only a first call copies anything to the device, and no call waits for it.
    """

    def __init__(
        self, model: Model, device: torch.device, dtype: torch.dtype, kernels: TritonKernels | None = None
    ) -> None:
        self.dtype, self.grad_dtype = dtype, grad_dtype_for(dtype)
        self.batch_pixels = 1 << 17 if device.type == "cpu" else 1 << 20
        self.has_compare = kernels is not None
        self._device, self._kernels = device, kernels
        self._plans = PlanCache(model.architecture, model.convention, fuses_pool=lambda conv, pool, needs_grad: True)
        self._planned: WeakKeyDictionary[Plan, list[PlannedStep]] = WeakKeyDictionary()
        self._upload_filters = cache(partial(upload_filters, model, device=device, dtype=dtype))
        self._upload = cache(partial(torch.tensor, dtype=torch.float32, device=device))

    def plan(self, shape: tuple[int, ...], names: tuple[str, ...], after: str | None, needs_grad: bool) -> Plan:
        return self._plans(shape, names, after, needs_grad)

    def run(self, plan: Plan, x: Tensor, hashes: Tensor | None = None) -> list[Tensor]:
        if not len(x):
            return self.empty_outputs(plan, x)
        forward = partial(self._forward, plan)
        with self._device_context():
            return self._kernels.replay(forward, x, plan) if self._kernels else forward(x)

    def backward(
        self, plan: Plan, tape: Tensor, grad_outputs: Mapping[str, Tensor], total: Tensor | None, in_place: bool
    ) -> Tensor:
        if not len(tape):
            return self.empty_gradient(plan, tape)
        steps = list(zip(self._steps(plan), self._parts(plan, tape), strict=True))
        with self._device_context():
            grad = grad_outputs[plan.outputs[-1]]
            grad = grad.to(self.grad_dtype, memory_format=torch.channels_last, copy=not in_place)
            grad = channels_last(grad, self.grad_dtype)
            while steps:
                (step, output), saved = steps.pop()
                if output in plan.outputs[:-1]:
                    grad += grad_outputs[output]
                if not steps and total is not None:
                    return step.add_backward(grad, saved, total)
                grad = step.backward(grad, saved)
            return grad

    def compare(self, comparison: Comparison, x: Tensor, y: Tensor, *, needs_grad: bool) -> Tensor:
        assert self._kernels
        with self._device_context():
            return self._kernels.compare(comparison, x, y, x.view(self.grad_dtype) if needs_grad else None)

    def tape_bytes(self, plan: Plan) -> int:
        return sum(step.saved_bytes for step, _ in self._steps(plan)) if plan.needs_grad else 0

    def empty_outputs(self, plan: Plan, x: Tensor) -> list[Tensor]:
        maps = [new_maps(x, x.shape[0], shape, self.dtype) for _, shape in plan.output_shapes()]
        return [*maps, self._new_tape(plan, x)]

    def empty_gradient(self, plan: Plan, tape: Tensor) -> Tensor:
        if plan.convention:
            return tape.new_empty((tape.shape[0], *plan.shapes[0]), dtype=torch.float32)
        return new_maps(tape, tape.shape[0], plan.shapes[0], self.grad_dtype)

    def _forward(self, plan: Plan, x: Tensor) -> list[Tensor]:
        tape, outputs = self._new_tape(plan, x), []
        x = x if plan.convention else channels_last(x, self.dtype)
        for (step, output), saved in zip(self._steps(plan), self._parts(plan, tape), strict=True):
            x = step.forward(x, saved if plan.needs_grad else None)
            if output:
                outputs.append(x.detach())  # if it stayed a view, autograd would not let the caller write to it
        return [*outputs, tape]

    def _steps(self, plan: Plan) -> list[PlannedStep]:
        if plan not in self._planned:
            self._planned[plan] = list(self._choose_steps(plan))
        return self._planned[plan]

    def _choose_steps(self, plan: Plan) -> Iterator[PlannedStep]:
        convention, upload = plan.convention, self._upload
        for stage, shape in zip(plan.stages, plan.shapes, strict=False):
            filters = partial(self._upload_filters, stage.conv, stage.norm) if stage.conv or stage.norm else None
            fused = self._kernels.step_for(stage, shape, filters) if self._kernels else None
            steps: list[Step] = [fused] if fused else list(steps_for(stage, shape, filters, upload))
            if convention:  # in the first stage alone
                preprocess = Preprocess(partial(upload, (convention.mean, convention.std)), self.dtype)
                steps = fused.after(preprocess, convention) if fused else [preprocess, *steps]
                convention = None
            for step in steps:
                yield PlannedStep(step, stage.name if step is steps[-1] and stage.name in plan.outputs else None)

    def _new_tape(self, plan: Plan, x: Tensor) -> Tensor:
        return x.new_empty((x.shape[0], self.tape_bytes(plan)), dtype=torch.uint8)

    def _parts(self, plan: Plan, tape: Tensor) -> list[Tensor]:
        """Return each step's part of the tape, which holds them one after another, each for the whole batch."""
        steps = self._steps(plan)
        if not plan.needs_grad:
            return [tape] * len(steps)
        return list(tape.reshape(-1).split_with_sizes([len(tape) * step.saved_bytes for step, _ in steps]))

    @contextmanager
    def _device_context(self) -> Iterator[None]:
        """Make a CUDA device current, since Triton launches there, and turn autocast off, since the type is chosen."""
        index = self._device.index if self._device.type == "cuda" else -1
        with torch.cuda.device(index), torch.autocast(self._device.type, enabled=False):
            yield
