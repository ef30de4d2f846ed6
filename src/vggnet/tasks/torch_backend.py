"""A task's network on a GPU, through a frozen PyTorch module."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from vggnet.images import with_channels
from vggnet.images.protocols import Pixels
from vggnet.nn.devices import find_device, refusing_oom
from vggnet.nn.frozen import Frozen
from vggnet.weights import Floats, Model

OOM_HINT = "use a smaller scale, or the device cpu"


class TorchTaskBackend:
    """A `TaskBackend` that computes in float32, or under autocast in its type."""

    def __init__(self, model: Model, device: str, precision: str) -> None:
        self.device = find_device(device)
        self._net = Frozen(model, precision)

    @refusing_oom(OOM_HINT)
    def activations(self, views: Sequence[Pixels], names: Iterable[str], threads: int) -> dict[str, Floats]:
        pixels = with_channels(np.stack(views), self._net.architecture.in_channels)
        x = torch.from_numpy(pixels).to(self.device).movedim(-1, 1) / 255  # bytes travel four times as fast
        return {name: maps.float().numpy(force=True) for name, maps in self._net.activations(x, names).items()}

    def class_gradients(self, maps: Floats, layer: str, classes: Sequence[int], threads: int) -> Iterator[Floats]:
        score_layer = self._net.architecture.score_layer
        with refusing_oom(OOM_HINT), torch.inference_mode(False), torch.enable_grad():
            x = torch.tensor(maps, device=self.device, requires_grad=True)
            scores = self._net.activations(x, score_layer, after=layer)[score_layer][0].mean((1, 2))
            grads = [torch.autograd.grad(scores[index], x, retain_graph=True)[0][0].cpu() for index in classes]
        return (grad.numpy() for grad in grads)
