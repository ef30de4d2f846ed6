"""Creating, loading, fusing and saving networks."""

import copy
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Unpack

import torch
from torch import nn

from vggnet.architecture import Architecture, Variation, resolve
from vggnet.errors import VGGError
from vggnet.nn.adapt import with_classes, with_in_channels
from vggnet.nn.from_module import open_any
from vggnet.nn.init import convention_for, initialise
from vggnet.nn.network import Network, NetworkBase
from vggnet.weights import Convention, Source
from vggnet.weights.formats import native
from vggnet.weights.fusion import fused
from vggnet.weights.model import as_labels


def create(
    architecture: Source | Architecture, *, labels: Iterable[str] = (), init: str = "he", **variation: Unpack[Variation]
) -> Network:
    """Return an untrained network in train mode, from a name, an architecture file or an `Architecture`.

    `labels` names the classes, and so also sets their number. `init` is `he`, `glorot`, `paper` or `identity`.

    >>> net = create("vgg19", classes=10, width=0.25, batch_norm=True)
    >>> net.conv1_1.out_channels, net.fc8.out_channels
    (16, 10)
    """
    named = as_labels(labels)
    if named:
        variation.setdefault("classes", len(named))
    architecture = resolve(architecture, **variation)
    if named and len(named) != architecture.class_count:
        raise VGGError(f"there are {len(named)} labels for {architecture.class_count} classes")
    convention = convention_for(init, Convention()).for_channels(architecture.in_channels)
    with torch.device("meta"):
        try:
            net = Network(architecture, convention, named)
        except KeyError as error:  # a layer named like a module's attribute, such as `train`
            raise VGGError(f"a layer needs another name, since in the module the {error.args[0]}") from error
    initialise(net.to_empty(device=torch.get_default_device()), init)
    return net


def load(
    source: Source | nn.Module = "vgg16",
    *,
    head: bool = True,
    convention: str | None = None,
    architecture: Source | Architecture | None = None,
    classes: int | None = None,
    labels: Iterable[str] = (),
    in_channels: int | None = None,
) -> Network:
    """Return a pretrained network by name, or one from a file of ours, PyTorch's, Keras's or Caffe's, in eval mode.

    `head=False` gives the trunk alone. `convention` names the input that another library's weights take, such as
    "torchvision" or "caffe". The network itself takes RGB in [0, 1] whichever it is. A torchvision VGG, or one of
    our networks, is copied. `architecture` gives the layers of a state dict whose layout is not known.

    Another number of `classes`, or of `labels` to name them, gives a new output layer. `in_channels` adapts the first
    filters to another input, such as grey.

    >>> net = load("vgg16", labels=["benign", "malignant"], in_channels=1)
    >>> net.conv1_1.in_channels, net.fc8.out_channels
    (1, 2)
    """
    model = open_any(source, convention, architecture)
    model = with_classes(model if head else model.trunk, classes, as_labels(labels))
    if in_channels is not None:
        model = with_in_channels(model, in_channels)
    net = Network.from_model(copy.deepcopy(model) if isinstance(source, nn.Module) else model)
    net.checks_range = True
    return net


def fuse(net: Network) -> Network:
    """Return a RepVGG with each layer's branches fused into one convolution. It computes the same in eval mode.

    >>> fuse(create("repvgg_a0")).conv1_1
    Conv2d(3, 48, kernel_size=(3, 3), stride=(2, 2), padding=(1, 1))
    """
    if not isinstance(net, Network):
        raise VGGError(f"fuse takes a network from vggnet.load or vggnet.create, not {type(net).__name__}")
    model = net.to_model()
    resolve(model.architecture, fused=True)  # refuses one without branches
    plain = Network.from_model(copy.deepcopy(fused(model))).to(next(net.parameters()))
    plain.checks_range = net.checks_range
    return plain


def save(net: NetworkBase, path: str | os.PathLike[str]) -> None:
    """Write the weights, in float32, with the architecture, input convention and labels, as one safetensors file."""
    if not isinstance(net, NetworkBase):
        raise VGGError(f"save takes a network from vggnet.load or vggnet.create, not {type(net).__name__}")
    native.write(net.to_model(), Path(path).expanduser())
