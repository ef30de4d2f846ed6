"""The layers that PyTorch has no module for, or none that is quick and safe."""

import re
from collections import OrderedDict
from collections.abc import Iterator
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional

from vggnet.architecture import (
    BranchedConv,
    L2Pool,
)
from vggnet.architecture.layers import L2_POOL_EPSILON
from vggnet.nn.devices import at_least_float32, on_device_of, without_autocast


class HeadConv2d(nn.Conv2d):
    """A convolution that is a plain matrix product where its kernel covers the input, which is much quicker."""

    def forward(self, input: Tensor) -> Tensor:
        if input.shape[2:] != self.kernel_size or self.padding != (0, 0) or self.groups != 1 or self.dilation != (1, 1):
            return super().forward(input)
        return functional.linear(input.flatten(1), self.weight.flatten(1), self.bias)[:, :, None, None]


class PointConv2d(nn.Conv2d):
    """A strided 1x1 convolution. It drops the unused pixels first, since PyTorch's own gradient can crash on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        used = input[..., :: self.stride[0], :: self.stride[1]]
        return functional.conv2d(used, self.weight, self.bias, groups=self.groups)


class PaddedConv2d(nn.Conv2d):
    """A convolution with `extra_padding` at the right and the bottom, which `nn.Conv2d` cannot have with a stride."""

    extra_padding = 0

    def forward(self, input: Tensor) -> Tensor:
        edges = (int(self.padding[0]), int(self.padding[0]) + self.extra_padding) * 2
        padded = functional.pad(input, edges, "constant" if self.padding_mode == "zeros" else self.padding_mode)
        return functional.conv2d(padded, self.weight, self.bias, self.stride, 0, self.dilation, self.groups)


def conv_class(kernel: int, stride: int, padding: int) -> type[nn.Conv2d]:
    return PointConv2d if kernel == 1 < stride and not padding else nn.Conv2d


class Branches(nn.Module):
    """RepVGG's block: the sum of the branches `full`, `point` and any `identity`. Each ends in a `norm`."""

    def __init__(self, layer: BranchedConv, inputs: int) -> None:
        super().__init__()
        self.layer, self.inputs = layer, inputs
        for branch, kernel in layer.branches(inputs).items():
            parts: OrderedDict[str, nn.Module] = OrderedDict()
            if kernel:
                window = kernel, layer.stride, kernel // 2
                parts["conv"] = conv_class(*window)(inputs, layer.channels, *window, groups=layer.groups, bias=False)
            parts["norm"] = nn.BatchNorm2d(layer.channels, layer.epsilon)
            self.add_module(branch, nn.Sequential(parts))

    def forward(self, x: Tensor) -> Tensor:
        outputs: Iterator[Tensor] = (branch(x) for branch in self.children())
        return reduce(torch.add, outputs)

    def is_unchanged(self) -> bool:
        """Return whether its parts are still of the kinds and with the settings that `layer` describes."""
        with torch.device("meta"):
            made = Branches(self.layer, self.inputs)
        return _settings(self) == _settings(made)


def _settings(module: nn.Module) -> list[object]:
    """List the parts' classes and settings, but for batch norm's momentum, which changes no output."""
    return [(type(part), re.sub("momentum=[^,]*", "", part.extra_repr())) for part in module.modules()]


class L2Pool2d(nn.Module):
    """The root of the mean square under a Hann window, as DISTS pools."""

    def __init__(self, layer: L2Pool) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        with without_autocast(x):  # squares overflow half precision, and epsilon vanishes
            squares = at_least_float32(x).square()
            weights = on_device_of(squares, (weight for row in self.layer.window for weight in row))
            window = weights.view(self.layer.kernel, -1).expand(x.shape[1], 1, -1, -1)
            mean = functional.conv2d(squares, window, None, self.layer.stride, self.layer.padding, groups=x.shape[1])
            return (mean + L2_POOL_EPSILON).sqrt().to(x.dtype)
