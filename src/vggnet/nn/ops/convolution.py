"""PyTorch's `conv2d`, on the engine's training operator wherever that fits."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from vggnet.nn.ops import training
from vggnet.nn.ops.backends import runs_on_engine
from vggnet.nn.ops.layout import channels_last

type PerAxis = int | tuple[int, ...] | list[int]

MIN_DILATIONS_A_SIDE = 5
"""A dilation splits a map into small images. With sides shorter than this, PyTorch is quicker, by up to 50 times."""


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Return what `functional.conv2d` does, stored channels last. Any wrong shape is PyTorch's to refuse."""
    kernel, step = weight.shape[2:], _one_number(stride) or 0
    spacing = _one_number(dilation)
    border = {"valid": 0, "same": spacing}.get(padding) if isinstance(padding, str) else _one_number(padding)
    is_plain = kernel == (3, 3) and step == groups == 1 and (bias is None or bias.shape == weight.shape[:1])
    if is_plain and spacing and border is not None and fits(input, weight, border, spacing):
        return convolve(input, weight, bias, border, spacing)
    skips_pixels = kernel == (1, 1) and border == 0 and step > 1  # as in PointConv2d
    # The layers after it get the engine's layout, in which they are quicker too.
    if (skips_pixels or not input.is_contiguous(memory_format=torch.channels_last)) and is_cpu_batch(input):
        if skips_pixels:
            input, stride = input[..., ::step, ::step], 1
        input = input.contiguous(memory_format=torch.channels_last)
    return functional.conv2d(input, weight, bias, stride, padding, dilation, groups)


def fits(x: Tensor, weight: Tensor, padding: int, dilation: int) -> bool:
    """Return whether `convolve` suits these: a batch on the CPU, 3x3 float32 filters, and a large enough output."""
    if not (is_cpu_batch(x) and weight.is_cpu and weight.dtype == torch.float32 and len(weight)):
        return False
    output_side = min(x.shape[2:]) + 2 * (padding - dilation)
    least_side = MIN_DILATIONS_A_SIDE * dilation if dilation > 1 else 1
    return weight.shape[1:] == (x.shape[1], 3, 3) and padding >= 0 and output_side >= least_side


def is_cpu_batch(x: Tensor) -> bool:
    is_batch = isinstance(x, Tensor) and x.ndim == 4 and x.is_floating_point()
    return is_batch and x.is_cpu and x.numel() > 0 and runs_on_engine(x)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    padding: int,
    dilation: int,
    relu: bool = False,
    to_norm: bool = False,
) -> Tensor:
    """Return a 3x3 convolution, through a ReLU if asked. `to_norm` says that batch norm, in training, takes it next."""
    x = channels_last(x.float())
    if dilation == 1:
        return cast(Tensor, training.convolve(x, weight, bias, padding, relu, to_norm))
    # The pixels that lie a dilation apart form an image of their own, and those go through as one batch.
    (images, channels), sides = x.shape[:2], [side + 2 * padding for side in x.shape[2:]]
    below, beside = (padding + -side % dilation for side in sides)
    padded = functional.pad(x, (padding, beside, padding, below))
    phases = padded.reshape(images, channels, -1, dilation, padded.shape[3] // dilation, dilation)
    batch = phases.permute(0, 3, 5, 2, 4, 1).flatten(0, 2).movedim(-1, 1)
    y: Tensor = training.convolve(batch, weight, bias, 0, relu, False)
    y = y.reshape(images, dilation, dilation, *y.shape[1:]).permute(0, 4, 1, 5, 2, 3).flatten(3, 4).flatten(1, 2)
    return y.movedim(-1, 1)[:, :, : sides[0] - 2 * dilation, : sides[1] - 2 * dilation]


def _one_number(setting: PerAxis) -> int | None:
    numbers = set(setting) if isinstance(setting, tuple | list) else {setting}
    return numbers.pop() if len(numbers) == 1 else None
