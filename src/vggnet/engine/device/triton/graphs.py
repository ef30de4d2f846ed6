"""CUDA graphs for small inputs, whose kernels take less time to run than to launch.

A frozen network's third call at a shape captures a graph, which waits for the GPU once. Losses do not use graphs.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor

type ForwardFn = Callable[[Tensor], list[Tensor]]

MAX_INPUT_VALUES = 8 * 3 * 224 * 224
CALLS_BEFORE_CAPTURE = 2
"""These calls compile and time the kernels, and show that the shape recurs."""
MAX_GRAPHS = 8
"""For each back end, since a graph never frees its maps."""
MAX_COUNTED_KEYS = 1000
CAPTURE_LOCK = Lock()


class CapturedGraph(NamedTuple):
    """A graph, with the tensors that each replay reads and writes."""

    graph: torch.cuda.CUDAGraph
    input: Tensor
    outputs: list[Tensor]


class GraphCache:
    """Captures the forward passes that recur, and replays them."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, CapturedGraph] = {}
        self._calls: Counter[Hashable] = Counter()
        self._lock = Lock()

    def run(self, forward: ForwardFn, x: Tensor, job: Hashable) -> list[Tensor]:
        """Return `forward(x)`, from a graph where that pays. The same `job` and shape must launch the same kernels."""
        if not x.is_cuda or not 0 < x.numel() <= MAX_INPUT_VALUES or is_capturing():
            return forward(x)
        precision = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision  # type: ignore[attr-defined]
        key = job, x.shape, x.dtype, precision, torch.cuda.current_stream()  # two streams must not share a graph's maps
        with self._lock:
            if key not in self._graphs:
                if self._count_call(key) <= CALLS_BEFORE_CAPTURE or len(self._graphs) >= MAX_GRAPHS:
                    return forward(x)
                self._graphs[key] = _capture(forward, x)
            captured = self._graphs[key]
            captured.input.copy_(x)
            captured.graph.replay()
            return [output.clone() for output in captured.outputs]

    def _count_call(self, key: Hashable) -> int:
        if len(self._calls) > MAX_COUNTED_KEYS:
            self._calls.clear()
        self._calls[key] += 1
        return self._calls[key]


def is_capturing() -> bool:
    """Return whether the current stream is recording a graph, without initialising CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def _capture(forward: ForwardFn, x: Tensor) -> CapturedGraph:
    with torch.inference_mode(False):  # or later calls outside that mode could not write to it
        static_input = torch.empty_like(x)
    forward(static_input.copy_(x))  # its strides may need a kernel that is not compiled yet
    graph = torch.cuda.CUDAGraph()
    # On PyTorch's one stream for capturing, graphs would share cuBLAS's workspace, which goes with the first.
    stream = torch.cuda.Stream(x.device)  # type: ignore[no-untyped-call]
    with CAPTURE_LOCK, torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        return CapturedGraph(graph, static_input, forward(static_input))
