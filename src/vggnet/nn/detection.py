"""VGG as the parts of a detector, as in Fast R-CNN (Girshick, arXiv 1504.08083), for torchvision's detection models."""

from collections import OrderedDict

from torch import Tensor, nn

from vggnet.architecture import FullyConnected
from vggnet.architecture.layers import check_square_kernels
from vggnet.errors import VGGError
from vggnet.nn.accelerate import accelerate
from vggnet.nn.devices import on_device_of
from vggnet.nn.factory import load
from vggnet.nn.network import Network
from vggnet.weights import Convention, Source, open_model


class Backbone(nn.Module):
    """A backbone for torchvision's object detectors.

    It is the trunk of `model` without its last pool, and gives a feature map with `out_channels` channels. On a CPU it
    trains on the engine. `model` and `convention` are as for `load`.

    Layers before `tune` do not learn, and batch norm keeps its statistics, since a detector's batches are small. Unlike
    our other modules it takes input that is normalised by ImageNet's statistics, as torchvision's detectors give it.
    """

    def __init__(self, model: Source = "vgg16", tune: str = "conv3_1", *, convention: str | None = None) -> None:
        super().__init__()
        whole = open_model(model, convention)
        if (channels := whole.architecture.in_channels) != 3:
            raise VGGError(f"a detector gives its backbone 3 channels, and {whole.architecture.name} takes {channels}")
        layers = whole.architecture.up_to(whole.architecture.feature_layer)
        self.trunk = accelerate(Network.from_model(whole.with_layers(layers)))
        architecture = self.trunk.architecture
        for name in architecture.names[: architecture.index(tune)]:
            getattr(self.trunk, name).requires_grad_(False)
        self.out_channels = architecture.shapes()[layers[-1].name].channels

    def train(self, mode: bool = True) -> Backbone:
        super().train(mode)
        self.trunk.eval()
        return self

    def forward(self, x: Tensor) -> Tensor:
        mean, std = (on_device_of(x, values)[:, None, None] for values in (Convention.mean, Convention.std))
        maps: Tensor = self.trunk(x * std + mean)
        return maps


class RegionHead(nn.Module):
    """A detector's box head, made of fc6 and fc7.

    It maps regions that are pooled to (N, C, `side`, `side`) to (N, `out_channels`). `model` and `convention` are as
    for `load`. A model without fc6 is refused.
    """

    def __init__(self, model: Source = "vgg16", *, convention: str | None = None) -> None:
        super().__init__()
        net = load(model, convention=convention)
        architecture = net.architecture
        hidden = architecture.head[: architecture.head.index(architecture.output_conv)] if architecture.head else ()
        if not (hidden and isinstance(hidden[0], FullyConnected) and not hidden[0].total_padding):
            raise VGGError(f"{model} has no fc6 to serve as a region head: leave the detector its own")
        check_square_kernels(hidden, "a region head")
        self.layers = nn.Sequential(OrderedDict((layer.name, getattr(net, layer.name)) for layer in hidden)).train()
        self.side, self.out_channels = hidden[0].extent, architecture.shapes()[hidden[-1].name].channels

    def forward(self, regions: Tensor) -> Tensor:
        if regions.shape[2:] != (self.side, self.side):
            raise VGGError(f"fc6 takes regions pooled to {self.side}x{self.side}, not {tuple(regions.shape[2:])}")
        features: Tensor = self.layers(regions).flatten(1)
        return features
