"""What the views that need gradients share: PyTorch's settings, conversions, and the loop with its progress."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import ceil, log2

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vggnet import images
from vggnet.architecture import LRN, Dropout, GlobalMaxPool, GlobalPool, MaxPool, Pool, ReLU, Shape
from vggnet.architecture.geometry import smallest_sides, walk
from vggnet.engine.plan import MAX_POOL_KERNEL
from vggnet.images.boxes import Size
from vggnet.images.protocols import Pixels
from vggnet.nn.devices import find_device, refusing_oom
from vggnet.nn.frozen import Frozen
from vggnet.nn.network import Network, NetworkBase
from vggnet.synthesis import Iterate, Level
from vggnet.tasks.show.subject import Subject

LEAK = 0.05
MIN_SIDE = 16


@contextmanager
def with_gradients(subject: Subject) -> Iterator[torch.device]:
    """Set PyTorch up whatever the caller's modes are, and give the device. The caller's threads come back."""
    device, threads = find_device(subject.device), torch.get_num_threads()
    torch.set_num_threads(subject.threads)
    try:
        with torch.inference_mode(False), torch.enable_grad(), refusing_oom("use a smaller scale"):
            yield device
    finally:
        torch.set_num_threads(threads)


def network(subject: Subject, layers: Collection[str], sides: Sequence[int], device: torch.device) -> NetworkBase:
    """Return a module that gives these layers with gradients, for images of up to this height and width.

    It runs on the engine, unless a max pool's window is too wide for that, as a global one's can be.
    """
    model = subject.snapshot(layers)
    shape = Shape(model.architecture.in_channels, *sides)
    chain = walk(model.architecture.up_to(subject.deepest(layers)), shape)
    pools = (step for step in chain if isinstance(step.layer, MaxPool | GlobalMaxPool))
    if any(step.layer.window_on(step.input)[0] > MAX_POOL_KERNEL for step in pools):
        return Network.from_model(model).requires_grad_(False).to(device)
    return Frozen(model)


def to_tensor(subject: Subject, pixels: Pixels, device: torch.device) -> Tensor:
    """Return an image as the model's (1, C, H, W) input."""
    values = torch.tensor(images.with_channels(pixels, subject.architecture.in_channels), device=device)
    return values.permute(2, 0, 1)[None].contiguous().float() / 255


def to_pixels(subject: Subject, x: Tensor) -> Pixels:
    """Return (N, C, H, W) images in [0, 1] as (N, H, W, 3) bytes."""
    values = subject.finite(x.expand(-1, 3, -1, -1).permute(0, 2, 3, 1).numpy(force=True))
    return np.ascontiguousarray((values * 255).round(), np.uint8)


def noisy_grey(shape: Sequence[int], generator: torch.Generator, device: torch.device) -> Tensor:
    """Return images to start from. The faint noise breaks the ties between positions."""
    return (0.5 + 0.01 * noise(shape, generator)).to(device)


def noise(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Return standard normal values. They are drawn on the CPU, so that a seed means the same on every device."""
    return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)


def excitation(net: NetworkBase, x: Tensor, layer: str) -> Tensor:
    """Return the layer's (N, C, h, w) output as something to increase.

    It is read before any ReLU and pools that end the layer, and rectified with a leak. So a unit that is off still has
    a gradient, and a filter that finds edges does not cancel out over its map. Images that are too small for the
    layer are enlarged.
    """
    chain = net.architecture.up_to(layer)
    passes = ReLU | Pool | GlobalPool | Dropout | LRN
    source = next((one for one in reversed(chain) if not isinstance(one, passes)), chain[-1]).name
    if (zoom := max(np.divide(smallest_sides(chain), x.shape[2:]))) > 1:
        x = functional.interpolate(x, [ceil(side * zoom - 1e-6) for side in x.shape[2:]], mode="bicubic")
    return functional.leaky_relu(net.activations(x, source)[source], LEAK)


def octaves(size: Size, steps: int, count: int) -> list[Level]:
    """Share the steps among up to `count` sizes, which grow by the root of two. Large shapes then form first.

    >>> [tuple(level) for level in octaves((128, 64), 100, 3)]
    [((64, 32), 34), ((91, 45), 33), ((128, 64), 33)]
    """
    count = min(count, steps, 1 + max(0, int(2 * log2(min(size) / MIN_SIDE))))
    factors = [2 ** ((level + 1 - count) / 2) for level in range(count)]
    sizes = [(round(size[0] * factor), round(size[1] * factor)) for factor in factors]
    return [Level(own, len(range(level, steps, count))) for level, own in enumerate(sizes)]


def finish(subject: Subject, runs: Iterable[Iterable[Iterate]], steps: int) -> list[Pixels]:
    """Run each optimisation to its end, under one progress bar of `steps` in all. Return each one's images."""
    iterates = (iterate for run in runs for iterate in run)
    progress = subject.progress(iterates, total=steps, unit=" steps")
    return [to_pixels(subject, iterate.pixels()) for iterate in progress if iterate.done == 1]
