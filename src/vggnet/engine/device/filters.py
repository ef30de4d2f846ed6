"""A stage's convolution, with its batch norm folded in, as tensors on the device."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vggnet.architecture import BatchNorm, Conv, FullyConnected, Shape
from vggnet.weights import Model
from vggnet.weights.fusion import fold

PAD_GRADIENTS: dict[str, Callable[..., Tensor]] = {
    "reflect": torch.ops.aten.reflection_pad2d_backward,
    "replicate": torch.ops.aten.replication_pad2d_backward,
}


def grad_dtype_for(dtype: torch.dtype) -> torch.dtype:
    """Return the gradients' type. A loss computes its own before any scaler acts, so float16 would underflow."""
    return torch.bfloat16 if dtype == torch.float16 else dtype


def channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `x` in this type, dense and with channels last. It is copied only if need be."""
    return x.to(dtype, memory_format=torch.channels_last).contiguous(memory_format=torch.channels_last)


def new_maps(like: Tensor, batch_size: int, shape: Shape, dtype: torch.dtype | None = None) -> Tensor:
    """Return uninitialised maps on the device of `like`."""
    return like.new_empty((batch_size, shape.height, shape.width, shape.channels), dtype=dtype).movedim(-1, 1)


class DeviceFilters:
    """A convolution's (out_channels, in_channels / groups, rows, columns) weight, channels last, and float32 bias."""

    def __init__(self, conv: Conv, weight: Tensor, bias: Tensor | None) -> None:
        self.conv, self.weight, self.bias = conv, weight, bias
        self._rounded_bias = None if bias is None else bias.to(weight.dtype)
        self._pads_first = conv.padding_mode != "zeros" or conv.extra_padding > 0
        self._sides = (conv.padding, conv.padding + conv.extra_padding) * 2
        self._window: dict[str, Any] = {"stride": conv.stride, "dilation": conv.dilation, "groups": conv.groups}
        self._window["padding"] = 0 if self._pads_first else conv.padding

    def forward(self, x: Tensor, *, adds_bias: bool = True) -> Tensor:
        """Return the convolution of `x`."""
        bias, mode = self._rounded_bias if adds_bias else None, self.conv.padding_mode
        if self._covers(x.shape[2:]):
            return functional.linear(_as_rows(x), _as_rows(self.weight), bias)[:, :, None, None]
        if self._pads_first:
            x = functional.pad(x, self._sides, "constant" if mode == "zeros" else mode)
        return channels_last(functional.conv2d(x, self.weight, bias, **self._window), x.dtype)

    def backward(self, grad_output: Tensor, shape: Shape) -> Tensor:
        """Return the gradient of an input of this shape."""
        conv, weight = self.conv, self._backward_weight
        if self._covers(shape[1:]):
            return (_as_rows(grad_output) @ _as_rows(weight)).view(-1, *shape[1:], shape.channels).movedim(-1, 1)
        unseen = [(side + conv.total_padding - conv.extent) % conv.stride for side in shape[1:]]
        grad = functional.conv_transpose2d(grad_output, weight, output_padding=unseen, **self._window)
        if self._pads_first and conv.padding_mode == "zeros":
            grad = functional.pad(grad, [-side for side in self._sides])
        elif self._pads_first:
            grad = PAD_GRADIENTS[conv.padding_mode](grad, new_maps(grad, len(grad), shape), self._sides)
        return channels_last(grad, grad_output.dtype)

    @cached_property
    def flipped(self) -> DeviceFilters | None:
        """The filters whose forward pass is this backward pass, or None where that would be wrong or wasteful."""
        conv = self.conv
        if isinstance(conv, FullyConnected) or conv.stride > 1 or conv.groups > 1 or conv.padding >= conv.kernel:
            return None
        transposed = replace(conv, channels=self.weight.shape[1], padding=conv.kernel - 1 - conv.padding)
        weight = channels_last(self.weight.flip(2, 3).transpose(0, 1), grad_dtype_for(self.weight.dtype))
        return DeviceFilters(transposed, weight, bias=None)

    @cached_property
    def _backward_weight(self) -> Tensor:
        return self.weight.to(grad_dtype_for(self.weight.dtype))

    def _covers(self, size: tuple[int, ...]) -> bool:
        """Return whether one window is the whole input, so that a matrix product does it, and much more quickly."""
        conv = self.conv
        return size == self.weight.shape[2:] and not conv.total_padding and conv.groups == conv.dilation == 1


def upload_filters(
    model: Model, conv: Conv | None, norm: BatchNorm | None, device: torch.device, dtype: torch.dtype
) -> DeviceFilters:
    """Fold a stage's batch norm into its convolution, and copy the result to the device."""
    scale, bias = (values.astype(np.float32) for values in fold(model.tensors, conv, norm))
    weight = scale[:, None, None, None]
    if conv is None:  # batch norm alone is a 1x1 convolution with a group for each channel
        conv = Conv("batch_norm", channels=len(scale), groups=len(scale), kernel=1, padding=0)
    else:
        stored = model.tensors[f"{conv.name}.weight"]
        weight = stored * weight if norm else stored
    on_device = channels_last(torch.from_numpy(weight).to(device), dtype)
    return DeviceFilters(conv, on_device, torch.from_numpy(bias).to(device))


def _as_rows(x: Tensor) -> Tensor:
    return x.movedim(1, -1).flatten(1)
