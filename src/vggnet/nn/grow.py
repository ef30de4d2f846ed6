"""Deepening a trained network without changing what it computes, as in Net2Net (Chen et al., arXiv 1511.05641)."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from vggnet.architecture import (
    Architecture,
    AveragePool,
    BatchNorm,
    BranchedConv,
    Conv,
    Dropout,
    Layer,
    MaxPool,
    ReLU,
    resolve,
)
from vggnet.errors import VGGError
from vggnet.nn.factory import create
from vggnet.nn.init import copy_layers
from vggnet.nn.network import Network
from vggnet.weights import Source


@torch.no_grad()
def grow(net: Network, deeper: Source | Architecture, pictures: Tensor | None = None) -> Network:
    """Deepen a network without changing its outputs.

    It returns a new network with the layers that the architecture `deeper` adds, which start as the identity. Widths,
    batch norm and the head are `net`'s. New batch norm is the identity in eval mode; given a batch of typical
    `pictures`, it is close to that in train mode too.

    >>> shallow, x = create("vgg11", width=0.1, size=32).eval(), torch.rand(1, 3, 32, 32)
    >>> torch.allclose(grow(shallow, "vgg16")(x), shallow(x), atol=1e-6)
    True
    """
    if not isinstance(net, Network):
        raise VGGError(f"grow takes a network from vggnet.load or vggnet.create, not {type(net).__name__}")
    model = net.to_model()
    old = model.architecture
    has_norms = any(isinstance(layer, BatchNorm | BranchedConv) for layer in old.trunk_layers)
    target = resolve(deeper, batch_norm=has_norms)
    grown = create(_deepened(old, target)).to(next(net.parameters())).eval()
    grown.convention, grown.labels, grown.protocol = model.convention, model.labels, model.protocol
    grown.task = model.task
    grown.checks_range = net.checks_range
    copy_layers(grown, net, old.names)

    added = [layer for layer in grown.architecture.layers if layer.name not in old.names]
    for layer in added:
        module = getattr(grown, layer.name)
        before = grown.architecture.input_of(layer.name)
        if isinstance(layer, BranchedConv):
            module.full.norm.weight.zero_()
            module.point.norm.weight.zero_()
            module = module.identity.norm
        elif isinstance(layer, Conv):
            nn.init.dirac_(module.weight)
        if isinstance(layer, BatchNorm | BranchedConv):
            if pictures is not None and before:
                module.running_var, module.running_mean = torch.var_mean(
                    grown.activations(pictures, before)[before], dim=(0, 2, 3)
                )
            module.weight.copy_((module.running_var + module.eps).sqrt())
            module.bias.copy_(module.running_mean)
    return grown.train(net.training)


def _deepened(old: Architecture, target: Architecture) -> Architecture:
    """Return `old` with the trunk's layers that only `target` has, at the width of their inputs."""
    refusal = f"{old.name} cannot grow into {target.name}"
    wanted = {layer.name: layer for layer in target.trunk_layers}
    convs = [layer for layer in old.trunk_layers if isinstance(layer, Conv)]
    for conv in convs:
        if getattr(wanted.get(conv.name), "kernel", None) != conv.kernel:
            raise VGGError(f"{refusal}, which has no {conv.kernel}x{conv.kernel} {conv.name}")

    layers: list[Layer] = list(old.layers)
    place = 0
    for layer in target.trunk_layers:
        if layer.name in old.names:
            place = [kept.name for kept in layers].index(layer.name) + 1
            continue
        if isinstance(layer, Conv) and _can_be_identity(layer):
            before = [kept for kept in layers[:place] if not isinstance(kept, MaxPool | AveragePool | Dropout)]
            fits = bool(before) and isinstance(before[-1], ReLU)  # or the new ReLU would cut off negative values
            channels = [old.in_channels, *(kept.channels for kept in before if isinstance(kept, Conv))][-1]
            layer = replace(layer, channels=channels, groups=1)
        else:
            fits = isinstance(layer, BatchNorm | ReLU) and place > 0 and layers[place - 1].name not in old.names
        if not fits:
            raise VGGError(f"{refusal}: {layer.name} cannot start as the identity")
        layers.insert(place, layer)
        place += 1
    if len(layers) == len(old.layers):
        raise VGGError(f"{refusal}, which adds no layer")
    return replace(old, name=target.name, layers=tuple(layers))


def _can_be_identity(conv: Conv) -> bool:
    """Return whether it keeps the map's size, and has a middle weight that meets the output's own position."""
    return conv.stride == 1 and conv.kernel % 2 == 1 and conv.extent == 2 * conv.padding + 1 and not conv.extra_padding
