"""Folds batch norm into the convolutions that `freeze` leaves to PyTorch, which spares a pass over each of their maps.

Both layers stay as they are, so either can still be called alone or take a hook. The folded weights lie beside them.
"""

from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from vggnet.nn import compat
from vggnet.nn.convert import match_layer, must_be_called
from vggnet.nn.foreign import ModelCall
from vggnet.nn.ops import convolution


@torch.no_grad()
def fold_norms(model: nn.Module) -> set[nn.Module]:
    """Give folded weights to each plain convolution that batch norm follows in a Sequential, and return those."""
    folded: set[nn.Module] = set()
    for stack in model.modules():
        for conv, norm in pairwise(stack) if isinstance(stack, nn.Sequential) else ():
            if _can_fold(conv, norm):
                _fold(conv, norm)
                folded.add(conv)
    return folded


def _can_fold(conv: nn.Module, norm: nn.Module) -> bool:
    if type(conv) is not nn.Conv2d or type(norm) is not nn.BatchNorm2d or not match_layer(norm):
        return False
    return conv.padding_mode == "zeros" and conv.out_channels == norm.num_features


def _fold(conv: Any, norm: Any) -> None:
    for name, tensor in zip(("folded_weight", "folded_bias"), _folded(conv, norm), strict=True):
        conv.register_buffer(name, tensor, persistent=False)
    vars(conv)["folded_norm"] = norm  # which must not become its child
    for layer in conv, norm:
        layer.register_load_state_dict_post_hook(partial(_refold, conv))


@torch.no_grad()
def _refold(conv: Any, *_: object) -> None:
    """Follow a state dict that has been loaded into either layer."""
    conv.folded_weight, conv.folded_bias = _folded(conv, conv.folded_norm)


def _folded(conv: Any, norm: Any) -> tuple[Tensor, Tensor]:
    statistics = norm.running_mean, norm.running_var, norm.eps
    weight, bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, norm.weight, norm.bias)
    return weight.detach(), bias.detach()


def is_folded(conv: nn.Module, norm: nn.Module) -> bool:
    """Return whether `convolve` gives what these two modules would. It does not once their owner trains them again."""
    if vars(conv).get("folded_norm") is not norm or norm.training or must_be_called(conv) or must_be_called(norm):
        return False
    return not (conv.weight.requires_grad or norm.weight.requires_grad)


def convolve(conv: Any, x: Tensor) -> Tensor:
    """Return the output of a convolution's batch norm."""
    is_plain = ModelCall.current() and type(x) is Tensor
    with compat.without_function_modes() if is_plain else nullcontext():  # the model's call has nothing to add
        window = conv.stride, conv.padding, conv.dilation, conv.groups
        return convolution.conv2d(x, conv.folded_weight, conv.folded_bias, *window)
