"""Weight initialisation: random, or copied from another network."""

from collections.abc import Callable, Iterable, Mapping
from math import pi
from typing import Any

import torch
from torch import Tensor, nn

from vggnet.architecture import Architecture, BatchNorm, BranchedConv, Conv, Layer
from vggnet.errors import VGGError
from vggnet.nn.network import Network
from vggnet.weights import Convention

PAPER_STD = 0.01
STAGED_CONVS = 4
IDENTITY_SHARE = 0.8
"""The share of an output's variance that is the layer's own input, under the scheme `identity`."""
RECTIFIED_MEAN = (pi - 1) ** -0.5
"""The mean of a ReLU's output over its deviation, for normal input."""


def _he(weight: Tensor) -> None:
    nn.init.kaiming_normal_(weight, nonlinearity="relu")


def _near_identity(weight: Tensor) -> None:
    """Initialise so that identity filters give most of the output's variance, and He's weights the rest."""
    _he(weight)
    outputs, inputs, side, _ = weight.shape
    if outputs >= inputs > 3 and side % 2:
        weight.mul_((1 - IDENTITY_SHARE) ** 0.5)[:, :, side // 2, side // 2].diagonal().add_(IDENTITY_SHARE**0.5)


SCHEMES: dict[str, Callable[[Tensor], object]] = {
    "he": _he,
    "glorot": nn.init.xavier_uniform_,
    "paper": lambda weight: nn.init.normal_(weight, std=PAPER_STD),
    "identity": _near_identity,
}


def convention_for(scheme: str, statistics: Convention) -> Convention:
    """Return the input normalisation for a scheme: 0 to 255 less the mean for the paper's, or else unit variance."""
    return Convention(statistics.mean, (1 / 255,) * len(statistics.mean)) if scheme == "paper" else statistics


@torch.no_grad()
def initialise(net: Network, scheme: str) -> None:
    """Draw random weights, with zero biases. Except under Glorot's scheme, the output layer starts small."""
    if scheme not in SCHEMES:
        raise VGGError(f"there is no initialisation {scheme!r}: choose from {', '.join(SCHEMES)}")
    for layer in net.architecture.layers:
        for module in getattr(net, layer.name).modules():
            if isinstance(module, nn.BatchNorm2d):
                module.reset_parameters()
            elif isinstance(module, nn.Conv2d):
                SCHEMES[_scheme_for(layer, net.architecture, scheme)](module.weight)
                if module.bias is not None:
                    module.bias.zero_()
        if isinstance(layer, BranchedConv):
            _share_variance(dict(getattr(net, layer.name).named_children()), scheme)


def _share_variance(branches: Mapping[str, Any], scheme: str) -> None:
    """Scale a RepVGG layer's branches so that their sum has unit variance, as the next layer's statistics presume."""
    shares = dict.fromkeys(branches, 1 / len(branches))
    if scheme == "identity" and "identity" in branches:
        shares = dict.fromkeys(branches, (1 - IDENTITY_SHARE) / 2) | {"identity": IDENTITY_SHARE}
        # The input gets its mean back, or each ReLU would cut off most of what is passed on.
        branches["identity"].norm.bias.fill_(IDENTITY_SHARE**0.5 * RECTIFIED_MEAN)
    for name, share in shares.items():
        branches[name].norm.weight.fill_(share**0.5)


def _scheme_for(layer: Layer, architecture: Architecture, scheme: str) -> str:
    if layer is architecture.output_conv and scheme != "glorot":
        return "paper"
    takes_image = layer is next((each for each in architecture.layers if isinstance(each, Conv)), None)
    if scheme == "identity" and (takes_image or layer in architecture.head or isinstance(layer, BranchedConv)):
        return "he"
    return scheme


def copy_layers(net: Network, source: Network, names: Iterable[str]) -> None:
    """Copy these layers' tensors from `source`, whose shapes must be the same."""
    for name in names:
        net.architecture.index(name)  # refuses a name that it lacks
        current, copied = (getattr(network, name).state_dict() for network in (net, source))
        for role in copied | current:
            there, here = (tuple(state[role].shape) if role in state else "absent" for state in (copied, current))
            if there != here:
                raise VGGError(
                    f"{name}.{role} is {there} in {source.architecture.name} and {here} in the new "
                    "network: give both the same widths, input, biases and head"
                )
        getattr(net, name).load_state_dict(copied)


def start_from(net: Network, shallower: Network) -> list[str]:
    """Initialise a network from a shallower one, as the paper did.

    It copies the first four convolutions and the head into `net` (section 3.1), and returns those layers' names. The
    input convention comes with them. The output layer stays as it is if the classes differ.
    """
    trunk, head = shallower.architecture.trunk_layers, shallower.architecture.head
    convs = [i for i, layer in enumerate(trunk) if isinstance(layer, Conv)]
    if head and (net.labels != shallower.labels or net.architecture.class_count != shallower.architecture.class_count):
        head = head[: head.index(shallower.architecture.output_conv)]  # a batch norm after it goes by class too
    layers = [*trunk[: convs[STAGED_CONVS] if len(convs) > STAGED_CONVS else None], *head]
    names = [layer.name for layer in layers if isinstance(layer, Conv | BatchNorm)]
    copy_layers(net, shallower, names)
    net.convention = shallower.convention
    return names
