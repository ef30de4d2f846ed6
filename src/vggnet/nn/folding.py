"""Folds batch norm into the convolutions that `freeze` leaves to PyTorch, which spares a pass over each of their maps.

The weights are folded anew in each call. Both layers therefore stay as they are, and follow any change to them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from vggnet.nn import foreign
from vggnet.nn.convert import must_be_called
from vggnet.nn.ops import convolution


def can_fold(conv: nn.Module, norm: nn.Module) -> bool:
    """Return whether `convolve` gives what these two modules would, one after the other."""
    if type(conv) is not nn.Conv2d or type(norm) is not nn.BatchNorm2d or must_be_called(conv) or must_be_called(norm):
        return False
    is_fixed = not norm.training and norm.affine and norm.running_var is not None
    return is_fixed and conv.padding_mode == "zeros" and conv.out_channels == norm.num_features


def convolve(conv: Any, norm: Any, x: Tensor) -> Tensor:
    """Return the output of a convolution's batch norm."""
    with foreign.unwatched(x):
        window = conv.stride, conv.padding, conv.dilation, conv.groups
        weight = conv.weight
        if weight[0].numel() * conv.stride[0] ** 2 > x.numel() // conv.in_channels:  # the map is the smaller to scale
            y: Tensor = norm(convolution.conv2d(x, weight, conv.bias, *window))
            return y
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        shift = -norm.running_mean if conv.bias is None else conv.bias - norm.running_mean
        return convolution.conv2d(x, weight * scale.view(-1, 1, 1, 1), norm.bias.addcmul(shift, scale), *window)
