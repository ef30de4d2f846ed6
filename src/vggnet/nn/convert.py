"""Converts between an architecture's layers and PyTorch's modules. Saving, `freeze` and `accelerate` all ask here."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from vggnet.architecture import (
    LRN,
    AveragePool,
    BatchNorm,
    BranchedConv,
    Conv,
    Dropout,
    FullyConnected,
    GlobalMaxPool,
    GlobalPool,
    L2Pool,
    Layer,
    MaxPool,
    ReLU,
)
from vggnet.architecture.layers import PADDING_MODES
from vggnet.errors import VGGError
from vggnet.nn import compat
from vggnet.nn.layers import Branches, HeadConv2d, L2Pool2d, PaddedConv2d, conv_class
from vggnet.weights import Floats


def to_module(layer: Layer, inputs: int) -> nn.Module:
    """Return a new module for a layer that takes this many channels."""
    match layer:
        case BranchedConv():
            return Branches(layer, inputs)
        case Conv():
            window = layer.kernel, layer.stride, layer.padding
            kind = HeadConv2d if isinstance(layer, FullyConnected) else conv_class(*window)
            settings: Any = (
                inputs,
                layer.channels,
                layer.kernel_shape,
                *window[1:],
                layer.dilation,
                layer.groups,
                layer.bias,
                layer.padding_mode,
            )
            if not layer.extra_padding:
                return kind(*settings)
            padded = PaddedConv2d(*settings)
            padded.extra_padding = layer.extra_padding
            return padded
        case MaxPool():
            return nn.MaxPool2d(layer.kernel, layer.stride, layer.padding, ceil_mode=layer.round_up)
        case AveragePool():
            return nn.AvgPool2d(layer.kernel, layer.stride, layer.padding, ceil_mode=layer.round_up)
        case GlobalMaxPool():
            return nn.AdaptiveMaxPool2d(1)
        case GlobalPool():
            return nn.AdaptiveAvgPool2d(1)
        case L2Pool():
            return L2Pool2d(layer)
        case BatchNorm():
            return nn.BatchNorm2d(inputs, layer.epsilon)
        case ReLU():
            return nn.ReLU()  # not in place, or it would overwrite the convolution's activation
        case LRN():
            return nn.LocalResponseNorm(layer.size, layer.alpha * layer.size, layer.beta, layer.k)  # it divides by size
        case Dropout():
            return nn.Dropout(layer.rate)
    raise NotImplementedError(layer)


def match_layer(module: nn.Module, name: str = "layer") -> Layer | None:
    """Return the layer that computes what a module does now, or None."""
    if not type(module).__module__.startswith(
        ("torch.nn.", Branches.__module__, "vggnet.nn.accelerate")
    ):  # a subclass could compute anything
        return None
    match module:
        case nn.Conv2d():
            return match_conv(module, name)
        case nn.MaxPool2d(dilation=1 | (1, 1), return_indices=False) if window := _square_window(module):
            return MaxPool(name, round_up=module.ceil_mode, **window)
        case nn.AvgPool2d(count_include_pad=True, divisor_override=None) if window := _square_window(module):
            return AveragePool(name, round_up=module.ceil_mode, **window)
        case nn.AdaptiveAvgPool2d(output_size=1 | (1, 1)):
            return GlobalPool(name)
        case nn.AdaptiveMaxPool2d(output_size=1 | (1, 1), return_indices=False):
            return GlobalMaxPool(name)
        case Branches() if module.is_unchanged():
            return replace(module.layer, name=name)
        case L2Pool2d():
            return replace(module.layer, name=name)
        case nn.BatchNorm2d(affine=True, track_running_stats=True):
            return BatchNorm(name, epsilon=module.eps)
        case nn.ReLU():
            return ReLU(name)
        case nn.LocalResponseNorm():
            return LRN(name, size=module.size, k=module.k, alpha=module.alpha / module.size, beta=module.beta)
        case nn.Dropout():
            return Dropout(name, rate=module.p)
    return None


def match_conv(module: nn.Conv2d, name: str) -> Conv | None:
    """Return the layer with a convolution's settings, or None if no layer has them."""
    is_named = isinstance(module.padding, str)  # "same" or "valid"
    padding = 0 if is_named else module.padding
    window = _square(kernel=module.kernel_size, stride=module.stride, padding=padding, dilation=module.dilation)
    if not window or module.padding_mode not in PADDING_MODES:
        return None
    settings: dict[str, Any] = {"groups": module.groups, "bias": module.bias is not None, **window}
    settings |= {"padding_mode": module.padding_mode, "extra_padding": getattr(module, "extra_padding", 0)}
    conv = Conv(name, channels=module.out_channels, **settings)
    return conv.padded_to_same() if module.padding == "same" else conv


def to_layer(name: str, module: nn.Module, in_head: bool) -> Layer:
    """Return the layer for one of our network's modules, which its owner may have changed or replaced."""
    if not (layer := match_layer(module, name) or (_match_oblong(module, name) if in_head else None)):
        raise VGGError(f"{name} is now {one_line(module)}, which can be neither saved nor frozen")
    return FullyConnected(**vars(layer)) if in_head and type(layer) is Conv else layer


def _match_oblong(module: nn.Module, name: str) -> FullyConnected | None:
    """Return the head's layer for a convolution with an oblong kernel and no other settings, or None."""
    match module:
        case nn.Conv2d(kernel_size=(rows, columns), stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
            if type(module) in (nn.Conv2d, HeadConv2d):
                has_bias = module.bias is not None
                return FullyConnected(
                    name, channels=module.out_channels, kernel=rows, kernel_width=columns, bias=has_bias
                )
    return None


def check_module(net: object, caller: str) -> None:
    if not isinstance(net, nn.Module):
        raise VGGError(f"{caller} takes a PyTorch module, not {type(net).__name__}")


def is_customised(module: nn.Module) -> bool:
    """Return whether a module has hooks or a replaced `forward`, which only calling it would run."""
    return compat.has_own_hooks(module) or "forward" in module.__dict__


def must_be_called(module: nn.Module) -> bool:
    """Return whether running a module's layer on the engine would skip a hook, its own or a global one."""
    return is_customised(module) or compat.has_global_hooks()


def as_array(tensor: Tensor) -> Floats:
    """Return a weight as a float32 array, or a counter as it is. One that is float32 and on the CPU is shared."""
    return np.asarray((tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True))


def one_line(module: nn.Module) -> str:
    return " ".join(repr(module).split())


def _square_window(pool: nn.MaxPool2d | nn.AvgPool2d) -> dict[str, int] | None:
    return _square(kernel=pool.kernel_size, stride=pool.stride, padding=pool.padding)


def _square(**settings: object) -> dict[str, int] | None:
    """Return each setting as one number, if all are the same along both axes."""
    window = {}
    for field, value in settings.items():
        match value:
            case int(side):
                window[field] = side
            case (int(side), other) if other == side:
                window[field] = side
            case _:
                return None
    return window
