"""Launches each kernel on tensors. Maps are (N, C, H, W), dense and channels last unless a function says otherwise."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from vggnet.architecture import FullyConnected, MaxPool, Shape
from vggnet.engine.backend import Comparison
from vggnet.engine.device.filters import DeviceFilters, new_maps
from vggnet.engine.device.triton.autotune import fastest
from vggnet.engine.device.triton.kernels.conv import conv2d, conv2d_rgb
from vggnet.engine.device.triton.kernels.distance import distance
from vggnet.engine.device.triton.kernels.epilogue import epilogue_backward, epilogue_forward
from vggnet.errors import VGGError
from vggnet.weights import Convention

MAX_PIXELS = 1 << 30
"""Pixels are numbered in 32 bits."""
ELEMENTWISE_BLOCK = 4096
"""The values in one block of a kernel without a matrix product: 32 for each thread."""
DOT_POOL_RUN = 8
"""One thread's results of `tl.dot` lie this many rows apart."""


class GemmConfig(NamedTuple):
    """A convolution kernel's block of pixels by output channels by input channels, and Triton's options for it."""

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int

    def suits(self, channels: int) -> bool:
        """Return whether it is worth timing for this many output channels, which must not leave it mostly empty."""
        if channels <= 16:
            return self.BLOCK_N == 16
        return 16 < self.BLOCK_N <= max(64, 2 * channels - 1)


CONV_CONFIGS = (
    GemmConfig(128, 16, 64, num_warps=4, num_stages=4),
    GemmConfig(128, 64, 64, num_warps=4, num_stages=3),
    GemmConfig(256, 64, 64, num_warps=8, num_stages=4),
    GemmConfig(256, 128, 64, num_warps=8, num_stages=3),
)
"""Each has at least 32 rows for a warp, so that a thread holds whole windows of a pool."""
RGB_CONFIG = GemmConfig(128, 64, 32, num_warps=4, num_stages=1)


class Epilogue(NamedTuple):
    """What follows a stage's convolution and bias."""

    input: Shape
    relu: bool = False
    pool: MaxPool | None = None
    relu_mask: Tensor | None = None
    """Its part of the tape, if the call needs a gradient: see `kernels/epilogue.py`."""

    @property
    def output(self) -> Shape:
        return self.pool.output(self.input) if self.pool else self.input


def run_conv(x: Tensor, filters: DeviceFilters, epilogue: Epilogue) -> Tensor:
    """Return a convolution and its epilogue, by cuDNN or the fused kernel, whichever is faster.

    Float32 always goes to cuDNN, which follows PyTorch's choice of TF32.
    """

    def fused(config: GemmConfig) -> Tensor:
        return _launch_conv(conv2d, x, filters, epilogue, config, x.shape[1])

    def by_cudnn() -> Tensor:
        return run_epilogue(filters.forward(x, adds_bias=False), filters.bias, epilogue, in_place=True)

    conv = filters.conv
    candidates: list[Callable[[], Tensor]] = [by_cudnn]
    if x.dtype != torch.float32 and conv.groups == 1 and conv.kernel <= 3 and not isinstance(conv, FullyConnected):
        candidates += [partial(fused, config) for config in CONV_CONFIGS if config.suits(conv.channels)]
    # Whether there is a mask is left out, so that a loss's input and target round alike.
    job = filters.weight.shape, conv.stride, conv.groups, epilogue.pool is None, x.dtype, x.device
    return fastest(candidates, job, x.numel())()


def run_rgb_conv(x: Tensor, convention: Convention, filters: DeviceFilters, epilogue: Epilogue) -> Tensor:
    """Return a first convolution and its epilogue, for (N, 3, H, W) images of any strides that are not normalised."""
    mean = tuple(map(float, convention.mean))
    inverse_std = tuple(1 / std for std in convention.std)
    return _launch_conv(conv2d_rgb, x, filters, epilogue, RGB_CONFIG, *x.stride(), mean, inverse_std)


def run_epilogue(x: Tensor, bias: Tensor | None, epilogue: Epilogue, *, in_place: bool) -> Tensor:
    """Return `x` after the bias and the epilogue. With `in_place` it may be overwritten."""
    if in_place and bias is None and not (epilogue.relu or epilogue.pool):
        return x
    output = x if in_place and not epilogue.pool else new_maps(x, len(x), epilogue.output)
    block = _elementwise_block(epilogue.input.channels)
    pool_run = block["BLOCK_M"] // 4 if epilogue.pool else 0
    pointers = bias, output, epilogue.relu_mask
    _launch(epilogue_forward, len(x), epilogue, x, pointers, RELU=epilogue.relu, POOL_RUN=pool_run, **block)
    return output


def run_epilogue_backward(grad_output: Tensor, epilogue: Epilogue, total: Tensor | None = None) -> Tensor:
    """Return the gradient of the epilogue's input, added to `total` if there is one. It may overwrite `grad_output`."""
    if total is not None:
        grad_input = total
    elif epilogue.relu_mask is None:
        return grad_output
    else:
        grad_input = new_maps(grad_output, len(grad_output), epilogue.input) if epilogue.pool else grad_output
    options = {"POOL": epilogue.pool is not None, **_elementwise_block(epilogue.input.channels)}
    pointers = grad_output, grad_input, epilogue.relu_mask
    _launch(epilogue_backward, len(grad_output), epilogue, pointers, ACCUMULATE=total is not None, **options)
    return grad_input


def run_distance(comparison: Comparison, x: Tensor, y: Tensor, grad_x: Tensor | None) -> Tensor:
    """Return each image's sum, as (N,). The maps need not be dense."""
    batch_size, channels, height, width = x.shape
    assert channels == 1 or x.stride(1) == y.stride(1) == 1
    block_n = next_power_of_2(channels)
    block_m = max(1, ELEMENTWISE_BLOCK // 2 // block_n)  # a block holds both maps
    sums = x.new_empty((batch_size, cdiv(height * width, block_m)), dtype=torch.float32)

    def with_strides(maps: Tensor | None) -> tuple[Tensor | None, tuple[int, ...]]:
        image, _, row, pixel = (x if maps is None else maps.expand(batch_size, -1, -1, -1)).stride()
        return maps, (image, row, pixel)

    kind, epsilon, weights, scale, mask, _ = comparison
    inputs = *with_strides(x), *with_strides(y), *with_strides(mask), weights, scale, epsilon**2
    distance[sums.numel(),](*inputs, sums, grad_x, channels, height, width, kind, block_m, block_n)
    return sums.sum(1)


def _launch_conv(
    kernel: Any, x: Tensor, filters: DeviceFilters, epilogue: Epilogue, config: GemmConfig, *input_layout: object
) -> Tensor:
    """Launch either convolution kernel, and return its output. `input_layout` is the arguments in which they differ."""
    output = new_maps(filters.weight, len(x), epilogue.output)
    arguments = x, filters.weight, *x.shape[2:], *input_layout, (filters.bias, output, epilogue.relu_mask)
    window = {"KERNEL": filters.conv.kernel, "STRIDE": filters.conv.stride, "PADDING": filters.conv.padding}
    pool_run = DOT_POOL_RUN if epilogue.pool else 0
    _launch(kernel, len(x), epilogue, *arguments, RELU=epilogue.relu, POOL_RUN=pool_run, **window, **config._asdict())
    return output


def _launch(kernel: Any, batch_size: int, epilogue: Epilogue, *arguments: object, **options: int) -> None:
    """Launch a program for each block of the epilogue's input, with the sizes after `arguments`."""
    channels, height, width = epilogue.input
    pixels = 4 * cdiv(height, 2) * cdiv(width, 2) if options.get("POOL_RUN") else height * width
    if batch_size * pixels >= MAX_PIXELS:
        raise VGGError(f"the GPU kernels take fewer than {MAX_PIXELS:,} pixels at once: use a smaller batch")
    programs = cdiv(batch_size * pixels, options["BLOCK_M"]) * cdiv(channels, options["BLOCK_N"])
    kernel[programs,](*arguments, batch_size, height, width, *epilogue.output[1:], channels, **options)


def _elementwise_block(channels: int) -> dict[str, int]:
    block_n = min(64, max(8, next_power_of_2(channels)))
    return {"BLOCK_M": ELEMENTWISE_BLOCK // block_n, "BLOCK_N": block_n}
