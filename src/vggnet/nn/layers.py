"""The layers that PyTorch has no module for, or none that is quick and safe."""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import reduce, wraps
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional

from vggnet.architecture import (
    BranchedConv,
    Conv,
    L2Pool,
)
from vggnet.architecture.layers import L2_POOL_EPSILON
from vggnet.nn import compat
from vggnet.nn.devices import at_least_float32, on_device_of, without_autocast


def traced_whole[Forward: Callable[..., Tensor]](forward: Forward) -> Forward:
    """Make a module one node of a `torch.fx` graph, as PyTorch's own are. Its `forward` can then look at shapes."""

    @wraps(forward)
    def run_or_record(self: nn.Module, input: Any) -> Any:
        if isinstance(input, Proxy):
            tracer: Any = input.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input,), {})
        return forward(self, input)

    return cast(Forward, run_or_record)


def takes_rows(module: nn.Module) -> bool:
    """Return whether a module takes (N, features), as an `nn.Linear` does, or a `Sequential` around some."""
    if isinstance(module, nn.Sequential):
        return not any(isinstance(part, nn.Conv2d) for part in module) and any(map(takes_rows, module))
    return isinstance(module, nn.Linear)


def on_windows(module: nn.Module, layer: Conv, x: Tensor) -> Tensor:
    """Run a module that takes rows in the place of a convolution: each of that layer's windows on `x` is a row."""
    if layer.total_padding:
        x = _padded(x, layer.padding, layer.extra_padding, layer.padding_mode)
    height, width = (layer.dilation * (taps - 1) + 1 for taps in layer.kernel_shape)
    windows = x.unfold(2, height, layer.stride).unfold(3, width, layer.stride)  # (N, C, h, w, k, k)
    rows = windows[..., :: layer.dilation, :: layer.dilation].movedim(1, 3).flatten(3)
    outputs: Tensor = module(rows.flatten(0, 2))
    compat.keep_layer_name(outputs)
    return torch.unflatten(outputs, 0, rows.shape[:3]).movedim(3, 1)


def _padded(x: Tensor, padding: int, extra_padding: int, mode: str) -> Tensor:
    return functional.pad(x, (padding, padding + extra_padding) * 2, "constant" if mode == "zeros" else mode)


class HeadConv2d(nn.Conv2d):
    """A convolution that is a plain matrix product where its kernel covers the input, which is much quicker."""

    @property
    def in_features(self) -> int:
        """What an `nn.Linear` in its place takes."""
        return self.in_channels * self.kernel_size[0] * self.kernel_size[1]

    @property
    def out_features(self) -> int:
        return self.out_channels

    @traced_whole
    def forward(self, input: Tensor) -> Tensor:
        if input.shape[2:] != self.kernel_size or self.padding != (0, 0) or self.groups != 1 or self.dilation != (1, 1):
            return super().forward(input)
        return functional.linear(input.flatten(1), self.weight.flatten(1), self.bias)[:, :, None, None]


class PointConv2d(nn.Conv2d):
    """A strided 1x1 convolution. It drops the unused pixels first, since PyTorch's own gradient can crash on a CPU."""

    @traced_whole
    def forward(self, input: Tensor) -> Tensor:
        used = input[..., :: self.stride[0], :: self.stride[1]]
        return functional.conv2d(used, self.weight, self.bias, groups=self.groups)


class PaddedConv2d(nn.Conv2d):
    """A convolution with `extra_padding` at the right and the bottom, which `nn.Conv2d` cannot have with a stride."""

    extra_padding = 0

    @traced_whole
    def forward(self, input: Tensor) -> Tensor:
        padded = _padded(input, int(self.padding[0]), self.extra_padding, self.padding_mode)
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

    @traced_whole
    def forward(self, x: Tensor) -> Tensor:
        with without_autocast(x):  # squares overflow half precision, and epsilon vanishes
            squares = at_least_float32(x).square()
            weights = on_device_of(squares, (weight for row in self.layer.window for weight in row))
            window = weights.view(self.layer.kernel, -1).expand(x.shape[1], 1, -1, -1)
            mean = functional.conv2d(squares, window, None, self.layer.stride, self.layer.padding, groups=x.shape[1])
            return (mean + L2_POOL_EPSILON).sqrt().to(x.dtype)
