"""The Triton kernels as steps of the back end."""

import torch
from torch import Tensor

from vggnet.architecture import MaxPool, Shape
from vggnet.engine.device.steps import GetFilters, Preprocess, Step, aligned
from vggnet.engine.device.triton import launch
from vggnet.engine.device.triton.graphs import ForwardFn, GraphCache
from vggnet.engine.device.triton.launch import Epilogue
from vggnet.engine.plan import Plan, Stage
from vggnet.errors import VGGError
from vggnet.weights import Convention

MIN_GRAPH_STAGES = 6
"""The fewest stages that get a CUDA graph. With fewer, it does not repay the copies of its input and outputs."""


class TritonKernels:
    """What the back end has beyond PyTorch's operations, on an NVIDIA card."""

    compare = staticmethod(launch.run_distance)

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda" and (torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)):
            raise VGGError("the GPU kernels need an NVIDIA card from Ampere on: unset VGGNET_GPU_KERNELS")
        self._graphs = GraphCache()

    def step_for(self, stage: Stage, shape: Shape, filters: GetFilters | None) -> FusedStage | None:
        """Return one step for a whole stage, unless it has LRN, an unusual window, or any pool but the 2x2 max-pool."""
        pool = stage.pool if isinstance(stage.pool, MaxPool) and stage.pool.halves else None
        if stage.lrn or stage.pool is not pool or (stage.conv and not stage.conv.has_plain_window):
            return None
        epilogue = Epilogue(stage.conv.output(shape) if stage.conv else shape, stage.relu is not None, pool)
        takes_rgb = shape.channels == 3 and stage.conv is not None and stage.conv.groups == 1
        return FusedStage(shape, filters, epilogue, takes_rgb)

    def replay(self, forward: ForwardFn, x: Tensor, plan: Plan) -> list[Tensor]:
        """Return `forward(x)`, from a CUDA graph where that pays."""
        return forward(x) if len(plan.stages) < MIN_GRAPH_STAGES else self._graphs.run(forward, x, plan)


class FusedStage(Step):
    """Any of convolution, batch norm, ReLU and 2x2 max-pool. It saves a bit for each value before the pool."""

    def __init__(self, shape: Shape, filters: GetFilters | None, epilogue: Epilogue, takes_rgb: bool) -> None:
        self._shape, self._filters, self._epilogue, self._takes_rgb = shape, filters, epilogue, takes_rgb
        self._preprocess: tuple[Preprocess, Convention] | None = None
        channels, height, width = epilogue.input
        if epilogue.relu or epilogue.pool:
            self.saved_bytes = aligned(height * width * ((channels + 7) // 8), bits_each=8)

    def after(self, preprocess: Preprocess, convention: Convention) -> list[Step]:
        """Return the steps for a first stage. A convolution on RGB does the preprocessing in its own kernel."""
        if not self._takes_rgb:
            return [preprocess, self]
        self._preprocess = preprocess, convention
        return [self]

    def forward(self, x: Tensor, saved: Tensor | None) -> Tensor:
        epilogue = self._with_mask(saved)
        if not self._filters:
            return launch.run_epilogue(x, None, epilogue, in_place=False)
        if self._preprocess:
            return launch.run_rgb_conv(x, self._preprocess[1], self._filters(), epilogue)
        return launch.run_conv(x, self._filters(), epilogue)

    def backward(self, grad: Tensor, saved: Tensor) -> Tensor:
        grad = launch.run_epilogue_backward(grad, self._with_mask(saved))
        if self._filters and (flipped := self._filters().flipped):
            grad = launch.run_conv(grad, flipped, Epilogue(self._shape))
        elif self._filters:
            grad = self._filters().backward(grad, self._shape)
        return self._preprocess[0].backward(grad, saved) if self._preprocess else grad

    def add_backward(self, grad: Tensor, saved: Tensor, total: Tensor) -> Tensor:
        if self._filters:
            return super().add_backward(grad, saved, total)
        return launch.run_epilogue_backward(grad, self._with_mask(saved), total)

    def _with_mask(self, saved: Tensor | None) -> Epilogue:
        return self._epilogue._replace(relu_mask=saved if self.saved_bytes else None)
