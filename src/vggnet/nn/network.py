"""The network as a plain PyTorch module, which is the reference for the engine, and the calls that both offer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from vggnet.architecture import Architecture, FullyConnected, Layer
from vggnet.errors import VGGError
from vggnet.images.protocols import Protocol
from vggnet.nn import compat
from vggnet.nn.convert import as_array, to_layer, to_module
from vggnet.nn.devices import on_device_of
from vggnet.nn.layers import on_windows, takes_rows
from vggnet.nn.ops.backends import is_tracing
from vggnet.weights import Convention, Floats, Label, Model, Task
from vggnet.weights.model import as_labels


class NetworkBase(nn.Module, ABC):
    """The calls of `Network` and `Frozen`. They take (N, C, H, W) images in [0, 1], and do their own preprocessing."""

    task = Task()
    """What the scores stand for."""

    def __init__(self, architecture: Architecture, convention: Convention, labels: tuple[Label, ...]) -> None:
        super().__init__()
        self.architecture, self.convention, self.labels = architecture, convention, labels
        self.protocol: Protocol | None = None
        """How a `Classifier` shows images to the saved network, if not by a centre crop."""
        self.checks_range = False
        """Whether the next call in eval mode refuses input far outside [0, 1]. One call that passes turns it off."""

    def forward(self, x: Tensor) -> Tensor:
        """Return (N, classes) logits, averaged over the score map. A trunk returns its last feature map."""
        if not self.architecture.head:
            last = self.architecture.names[-1]
            return self.activations(x, [last])[last]
        return self.score_map(x).mean(dim=(2, 3))

    def score_map(self, x: Tensor) -> Tensor:
        """Return (N, classes, h, w) logits for every position. At the training size there is one position."""
        name = self.architecture.score_layer
        outputs = self.activations(x, [name])[name]
        return outputs if self.architecture.regression == "none" else outputs[:, : self.architecture.class_count]

    def activations(self, x: Tensor, names: str | Iterable[str], *, after: str | None = None) -> dict[str, Tensor]:
        """Return the named layers' feature maps, in a dict.

        Each is (N, C, H, W), and no layer past the deepest runs. With `after`, `x` is that layer's output in place of
        images.
        """
        names = (names,) if isinstance(names, str) else tuple(names)
        if isinstance(x, Proxy):
            return self._trace(x, names, after)
        if not (isinstance(x, Tensor) and x.is_floating_point()):
            actual = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise VGGError(f"expected a float tensor in [0, 1], not {actual}: convert it, and divide bytes by 255")
        if self.checks_range and after is None and not (self.training or is_tracing()) and x.numel():
            check_range(x)
            self.checks_range = False
        return self._activations(x, names, after)

    def _trace(self, x: Tensor, names: tuple[str, ...], after: str | None) -> dict[str, Tensor]:
        """Return the activations of `torch.fx`'s stand-in for a tensor, which has no shape or values to check."""
        raise VGGError("a frozen network has no layers for torch.fx to trace: trace the network that it was made from")

    @abstractmethod
    def to_model(self) -> Model: ...

    @abstractmethod
    def _activations(self, x: Tensor, names: tuple[str, ...], after: str | None) -> dict[str, Tensor]: ...


def check_range(x: Tensor, value_range: tuple[float, float] | None = None) -> None:
    """Refuse values more than half the range outside a loss's `value_range`, or outside a network's [0, 1]."""
    black, white = value_range or (0, 1)
    subject = "the loss" if value_range else "the network"
    low, high = (black, white) if x.is_meta else map(float, x.detach().aminmax())
    if low < black - (white - black) / 2 or high > white + (white - black) / 2:
        if low >= 0 and high > 10:
            cause = "like 0-255: " + ("pass value_range=(0, 255)" if value_range else "divide them by 255")
        elif low >= -1 and high <= 1:
            cause = "like [-1, 1]: " + ("pass value_range=(-1, 1)" if value_range else "pass (x + 1) / 2")
        else:
            cause = f"already normalised: leave that step out, since {subject} does it"
        raise VGGError(
            f"{subject} takes RGB in [{black:g}, {white:g}], but the values run from {low:.3g} to {high:.3g} "
            f"and look {cause}"
        )


class Network(NetworkBase):
    """The trainable module that `load` and `create` return.

    It takes (N, C, H, W) images in [0, 1] and normalises them itself. Its layers are submodules, such as `net.conv3_2`,
    and take hooks. `labels` names its classes, and `architecture` describes its layers.

    An `nn.Linear` can replace any layer of the head that has weights. It gets a row for each image and position, and is
    saved and frozen as a convolution. A `Sequential` of linear layers trains there too, but cannot be saved or frozen.

    `torch.fx` traces each layer as a node of its own name. The graph checks no input, and runs on PyTorch's layers even
    if the network was accelerated.
    """

    def __init__(self, architecture: Architecture, convention: Convention, labels: tuple[Label, ...] = ()) -> None:
        super().__init__(architecture, convention, labels)
        for layer in architecture.layers:
            self.add_module(layer.name, to_module(layer, architecture.input_channels[layer.name]))

    def _activations(self, x: Tensor, names: tuple[str, ...], after: str | None) -> dict[str, Tensor]:
        layers = self.architecture.layers_between(x.shape, names, after)
        x = self._normalise(x) if after is None else x
        outputs = {}
        pending: list[nn.Module] = []
        for layer in layers:
            module = getattr(self, layer.name)
            if isinstance(layer, FullyConnected) and takes_rows(module):
                x, pending = on_windows(module, layer, self._run_modules(pending, x) if pending else x), []
            else:
                pending.append(module)
            if layer.name in names:
                x = outputs[layer.name] = self._run_modules(pending, x) if pending else x
                pending = []
        return {name: outputs[name] for name in names}

    def _trace(self, x: Tensor, names: tuple[str, ...], after: str | None) -> dict[str, Tensor]:
        architecture = self.architecture
        start = 0 if after is None else architecture.index(after) + 1
        x = self._normalise(x) if after is None else x
        outputs = {}
        for layer in architecture.layers[start : max(map(architecture.index, names)) + 1]:
            module = getattr(self, layer.name)
            x = on_windows(module, layer, x) if isinstance(layer, FullyConnected) and takes_rows(module) else module(x)
            compat.keep_layer_name(x)
            outputs[layer.name] = x
        return {name: outputs[name] for name in names}

    def _normalise(self, x: Tensor) -> Tensor:
        mean, std = on_device_of(x, self.convention.mean), on_device_of(x, self.convention.std)
        return (x - mean[:, None, None]) / std[:, None, None]

    def _run_modules(self, modules: Sequence[nn.Module], x: Tensor) -> Tensor:
        for module in modules:
            x = module(x)
        return x

    @classmethod
    def from_model(cls, model: Model) -> Self:
        """Return a network in eval mode that shares the model's memory."""
        with torch.device("meta"):
            net = cls(model.architecture, model.convention, model.labels)
        net.protocol, net.task = model.protocol, model.task
        with torch.inference_mode(False):
            net.load_state_dict({key: torch.from_numpy(tensor) for key, tensor in model.tensors.items()}, assign=True)
        return net.eval()

    def to_model(self) -> Model:
        """Return the network as it is now. Tensors that are float32 and on the CPU are shared, not copied."""
        architecture = self.architecture.with_layers(map(self._as_it_is_now, self.architecture.layers))
        tensors = {key: as_array(tensor) for key, tensor in self.state_dict().items()}
        labels = as_labels(self.labels)
        if not (architecture.head and len(labels) == architecture.class_count):  # fc8 may be new
            labels = ()
        task = self.task if labels else Task(self.task.name)
        return Model(architecture, as_filters(architecture, tensors), self.convention, labels, self.protocol, task)

    def _as_it_is_now(self, layer: Layer) -> Layer:
        """Return the layer for the module in this one's place, which the network's owner may have changed."""
        module = getattr(self, layer.name)
        if isinstance(layer, FullyConnected) and type(module) is nn.Linear:
            return replace(layer, channels=module.out_features, groups=1, bias=module.bias is not None)
        return to_layer(layer.name, module, layer in self.architecture.head)


def as_filters(architecture: Architecture, tensors: Mapping[str, Floats]) -> dict[str, Floats]:
    """Return the tensors, with each `nn.Linear`'s rows as the filters of its layer in the architecture."""
    filters = dict(tensors)
    for key, shape in architecture.tensor_shapes.items():
        if key in tensors and (tensors[key].ndim, len(shape)) == (2, 4):
            if (inputs := tensors[key].shape[1]) != (given := prod(shape[1:])):
                raise VGGError(f"{key.partition('.')[0]} takes {inputs} values, but the layers before it give {given}")
            filters[key] = tensors[key].reshape(shape)
    return filters
