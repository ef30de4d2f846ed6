"""`vggnet.freeze`. Another library's module keeps its classes and code, and only its layers are replaced."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import overload

import numpy as np
from torch import Tensor, nn

from vggnet.architecture import Architecture, Conv, Layer, ReLU
from vggnet.architecture.geometry import smallest_input
from vggnet.engine.plan import group
from vggnet.nn import compat
from vggnet.nn.convert import as_array, check_foreign, foreign_layer, must_be_called
from vggnet.nn.frozen import Frozen, check_freezable
from vggnet.nn.network import NetworkBase
from vggnet.nn.ops.layout import channels_last, stored_like
from vggnet.weights import Convention, Model

NO_NORMALISATION = Convention((0, 0, 0), (1, 1, 1))

type NamedModule = tuple[str, nn.Module]


@overload
def freeze(net: NetworkBase, *, precision: str = ...) -> Frozen: ...
@overload
def freeze[Module: nn.Module](net: Module, *, precision: str = ...) -> Module: ...
def freeze(net: nn.Module, *, precision: str = "float32") -> nn.Module:
    """Return a module with the same calls that runs on the engine, with a copy of the weights as they are now.

    It takes one of our networks, or a torchvision or timm VGG, a part of one, or a module that holds such parts.
    Gradients reach the input only. With `precision="fast"`, calls that need no gradient are quicker on a CPU, and about
    as exact as bfloat16.

    >>> import torch, torchvision
    >>> features = torchvision.models.vgg11().features[:6]
    >>> x = torch.randn(1, 3, 32, 32)
    >>> torch.allclose(freeze(features)(x), features(x), atol=1e-4)
    True
    """
    if not isinstance(net, NetworkBase):
        check_foreign(net, "freeze")
        check_freezable(net)
        return _freeze_foreign(net, precision)
    check_freezable(net, net.architecture.names)
    frozen = Frozen(net.to_model(), precision)
    frozen.checks_range = net.checks_range
    return frozen


class FrozenLayer(nn.Module):
    """Layer `index` of a `chain` of consecutive layers. It has the settings and base class of the one it replaces."""

    chain: Frozen
    index: int

    def forward(self, x: Tensor) -> Tensor:
        return self.run_layers(1, x)

    def run_layers(self, count: int, x: Tensor) -> Tensor:
        """Run `count` layers of the chain in one call of the engine, starting with this one."""
        architecture = self.chain.architecture
        after, last = architecture.input_of(architecture.names[self.index]), architecture.names[self.index + count - 1]
        if isinstance(self, nn.Linear):
            y = self.chain.activations(x.reshape(-1, x.shape[-1], 1, 1), last, after=after)[last]
            return y.reshape(*x.shape[:-1], y.shape[1]).to(x.dtype).contiguous()
        batch = x[None] if x.ndim == 3 else x
        y = self.chain.activations(channels_last(batch), last, after=after)[last]
        y = stored_like(batch, y).to(x.dtype)
        return y[0] if x.ndim == 3 else y

    def __repr__(self) -> str:
        return f"Frozen({self.chain.architecture.layers[self.index]})"


class FrozenConv2d(FrozenLayer, nn.Conv2d): ...


class FrozenLinear(FrozenLayer, nn.Linear): ...


class FrozenBatchNorm2d(FrozenLayer, nn.BatchNorm2d): ...


class FrozenMaxPool2d(FrozenLayer, nn.MaxPool2d): ...


class FrozenAvgPool2d(FrozenLayer, nn.AvgPool2d): ...


FROZEN_CLASSES = {frozen.__bases__[1]: frozen for frozen in FrozenLayer.__subclasses__()}


class FrozenSequential(nn.Sequential):
    """Runs layers that follow one another in a chain in one call of the engine, unless one has hooks."""

    def forward(self, input: Tensor) -> Tensor:
        x, modules = input, [module for module in self if type(module) is not nn.Identity or must_be_called(module)]
        for first, *rest in group(modules, _continues_chain):
            x = first.run_layers(1 + len(rest), x) if rest and isinstance(first, FrozenLayer) else first(x)
        return x


def _continues_chain(before: Sequence[nn.Module], module: nn.Module) -> bool:
    first = before[0]
    if not isinstance(first, FrozenLayer) or must_be_called(first) or must_be_called(module):
        return False
    index, layers = first.index + len(before), first.chain.architecture.layers
    if isinstance(module, FrozenLayer):
        return module.chain is first.chain and module.index == index
    return type(module) is nn.ReLU and index < len(layers) and isinstance(layers[index], ReLU)


def _freeze_foreign(net: nn.Module, precision: str) -> nn.Module:
    uses = Counter(module for _, module in net.named_modules(remove_duplicate=False))
    # A pool that is used twice may get two widths, and a layer of a chain has one.
    replaceable = {
        module for module, count in uses.items() if type(module) in FROZEN_CLASSES and (count == 1 or _inputs(module))
    }
    replacements: dict[nn.Module, nn.Module] = {}
    for name, module in net.named_modules():
        if isinstance(module, nn.Dropout):
            replacements[module] = nn.Identity()  # so that a later train() cannot bring it back
        elif isinstance(module, nn.Sequential):
            for chain in _chains(name, module, replaceable):
                replacements |= _freeze_chain(chain, precision)
        elif module in replaceable and module not in replacements:
            replacements |= _freeze_chain([(name, module)], precision)
    frozen = compat.copy_replacing(net, replacements)
    for module in frozen.modules():
        if type(module) is nn.Sequential:
            compat.set_class(module, FrozenSequential)
    return frozen.requires_grad_(False).eval()


def _chains(name: str, stack: nn.Sequential, replaceable: Collection[nn.Module]) -> list[list[NamedModule]]:
    """Return the stretches of a `Sequential` that one `Frozen` can hold."""

    def fits(named: NamedModule) -> bool:
        return named[1] in replaceable or type(named[1]) is nn.ReLU

    children = [
        (f"{name}.{key}", child)
        for key, child in compat.child_slots(stack).items()
        if child is not None and not isinstance(child, nn.Dropout | nn.Identity)
    ]
    return [
        chain for chain in group(children, lambda before, named: fits(before[-1]) and fits(named)) if fits(chain[0])
    ]


def _freeze_chain(modules: Sequence[NamedModule], precision: str) -> dict[nn.Module, FrozenLayer]:
    """Return a replacement for each module. A ReLU stays, since its caller may rely on its working in place."""
    width = next(filter(None, (_inputs(module) for _, module in modules)), None)
    if not width:
        return {}
    layers: list[Layer] = []
    tensors = {}
    if width != 3 or any(isinstance(module, nn.Linear) for _, module in modules):  # an architecture starts from RGB
        layers.append(Conv("unused", channels=width, kernel=1, padding=0))
        tensors = {"unused.weight": np.zeros((width, 3), np.float32), "unused.bias": np.zeros(width, np.float32)}
    start = len(layers)
    for name, module in modules:
        layers.append(layer := foreign_layer(name, module))
        tensors |= {f"{layer.name}.{role}": as_array(tensor) for role, tensor in module.state_dict().items()}
    architecture = Architecture("the module", tuple(layers), smallest_input(layers))
    tensors = {key: tensors[key].reshape(shape) for key, shape in architecture.tensor_shapes.items()}
    chain = Frozen(Model(architecture, tensors, NO_NORMALISATION, ()), precision)
    replacements = {}
    for index, (_, module) in enumerate(modules, start):
        if type(module) is not nn.ReLU:
            replacements[module] = frozen = compat.without_tensors(FROZEN_CLASSES[type(module)], module)
            frozen.chain, frozen.index = chain, index
    return replacements


def _inputs(module: nn.Module) -> int | None:
    """Return how many channels a module takes, if it says."""
    match module:
        case nn.Conv2d(in_channels=width) | nn.Linear(in_features=width) | nn.BatchNorm2d(num_features=width):
            return width
    return None
