"""What a task needs of a network, on NumPy arrays: the activations of images, and the gradients of class scores."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from vggnet.engine.backend import BackendCache, chosen_backend
from vggnet.engine.plan import check_supported
from vggnet.images import with_channels
from vggnet.images.protocols import Pixels
from vggnet.weights import Floats, Model

if TYPE_CHECKING:
    from vggnet.engine.cpu.engine import CpuEngine

CLASS_BATCH = 8
"""This many classes' gradients share one reading of the weights."""


class TaskBackend(Protocol):
    """Runs one model on one device. It packs the weights at its first call, and a pickle or copy holds none packed."""

    def activations(self, views: Sequence[Pixels], names: Iterable[str], threads: int) -> dict[str, Floats]:
        """Return the named layers' (N, C, h, w) outputs for N views of one size, each (H, W, 3) bytes.

        A grey model gets their brightness.
        """

    def class_gradients(self, maps: Floats, layer: str, classes: Sequence[int], threads: int) -> Iterator[Floats]:
        """Yield the (C, h, w) gradient of each class's mean score, for a layer's (1, C, h, w) output."""


def is_cpu(device: str | None) -> bool:
    """Return whether a `device` option means the CPU, as None does. Only `auto` needs PyTorch to tell."""
    name = str(device or "cpu").lower()
    if name != "auto":
        return name == "cpu"
    from vggnet.nn.devices import find_device

    return find_device(name).type == "cpu"


def task_backend_for(model: Model, device: str | None, precision: str) -> TaskBackend:
    """Return the back end for a model's snapshot on a device. Only a GPU's imports PyTorch."""
    if is_cpu(device) and not chosen_backend():
        return CpuTaskBackend(model, precision)
    from vggnet.tasks.torch_backend import TorchTaskBackend

    return TorchTaskBackend(model, str(device or "cpu"), precision)


class CpuTaskBackend(TaskBackend):
    """Runs a model on the CPU engine, without PyTorch."""

    def __init__(self, model: Model, precision: str) -> None:
        check_supported(model.architecture.layers)
        self._cache = BackendCache(model, precision)

    @property
    def _engine(self) -> CpuEngine:
        from vggnet.engine.cpu.engine import CpuEngine

        return self._cache.get("cpu", lambda model: CpuEngine(model, self._cache.precision))

    def activations(self, views: Sequence[Pixels], names: Iterable[str], threads: int) -> dict[str, Floats]:
        channels = self._cache.model.architecture.in_channels
        x = np.stack([with_channels(view, channels) for view in views], dtype=np.float32).transpose(0, 3, 1, 2)
        x /= 255
        return self._engine.activations(x, names, threads=threads)

    def class_gradients(self, maps: Floats, layer: str, classes: Sequence[int], threads: int) -> Iterator[Floats]:
        engine = self._engine
        scores = self._cache.model.architecture.score_layer
        plan = engine.plan(maps.shape, (scores,), layer, needs_grad=True)
        _, tape = engine.run(plan, maps, threads=threads)
        for start in range(0, len(classes), CLASS_BATCH):
            batch = classes[start : start + CLASS_BATCH]
            grad_scores = np.zeros((len(batch), *plan.shapes[-1]), np.float32)
            grad_scores[range(len(batch)), batch] = 1 / grad_scores[0, 0].size  # the mean over positions
            yield from engine.backward(plan, tape.repeat(len(batch), axis=0), {scores: grad_scores}, threads=threads)
