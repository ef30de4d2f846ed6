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
    """Create an untrained network, in train mode.

    `architecture` is a name such as "vgg16" or "vgg11_bn", an architecture file or an `Architecture`. The keywords are:

    - `classes`: the number of outputs, by default 1000. `labels` names the classes, and so also sets their number.
    - `init`: the weight initialisation: "he", "glorot", "paper" or "identity". With "he" the last layer's standard
      deviation is 0.01.
    - `in_channels`: the input's channels, by default 3.
    - `size`: the side of a training image, by default 224. It sets fc6's kernel size.
    - `width`: a factor on all channels, the head's included. They are rounded to suit any grouped convolutions.
    - `hidden`: the channels of fc6 and fc7, by default 4096 times `width`.
    - `blocks`: the number of convolutions in each block, as in `[2, 2, 3, 3, 3]`.
    - `kernel`: the convolutions' kernel size.
    - `batch_norm`: whether batch norm follows each convolution of the trunk.
    - `dropout`: the dropout probability, by default 0.5.
    - `head`: False gives the trunk alone.
    - `fused`: True gives a RepVGG without branches.
    - `regression`: "single-class" or "per-class" adds bounding-box outputs after the logits.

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
    """Load a pretrained network or a model file, in eval mode.

    `source` is a pretrained name; a file of ours, PyTorch's, Keras's or Caffe's; or a network to copy, which may be a
    torchvision VGG.

    - `head`: False gives the trunk alone, which returns its last feature map.
    - `convention`: the preprocessing that another library's weights expect, such as "torchvision" or "caffe". The
      returned network takes RGB in [0, 1] whichever it is.
    - `architecture`: an architecture file with the layers of a state dict whose layout is not known.
    - `classes`: the number of classes. Another number than the model's gives a new, untrained output layer.
    - `labels`: the classes' names, which also set their number.
    - `in_channels`: adapts the first filters. With 1, a greyscale image gives what its RGB copy gave, except at the
      padded border. With 2, the channels' mean does. With more than 3, the first three are RGB and the others start
      with zero weights.

    The first call in eval mode refuses values below -0.5 or above 1.5, which are probably normalised already.
    Pretrained weights are memory-mapped from the download cache, so do not write into that file while they are in use.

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
    """Fuse each RepVGG layer's branches into one convolution.

    It returns a new network, which computes the same in eval mode. A network without branches is refused.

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
    """Save a network as one safetensors file.

    The file holds float32 weights, the architecture, the preprocessing and the labels. It is written atomically, and
    replaces any file at `path`. A layer that you have replaced is saved as it is now, or refused by name.
    """
    if not isinstance(net, NetworkBase):
        raise VGGError(f"save takes a network from vggnet.load or vggnet.create, not {type(net).__name__}")
    native.write(net.to_model(), Path(path).expanduser())
