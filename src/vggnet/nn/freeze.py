"""`vggnet.freeze`. Another library's module keeps its classes and code, and only its layers are replaced."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise, starmap
from typing import Any, cast, overload

import numpy as np
import torch
from torch import Tensor, nn

from vggnet.architecture import Architecture, AveragePool, Conv, FullyConnected, Layer, ReLU
from vggnet.architecture.geometry import smallest_input
from vggnet.engine.backend import PRECISIONS
from vggnet.engine.plan import group
from vggnet.errors import VGGError, check_choice
from vggnet.nn import compat, folding, foreign
from vggnet.nn.accelerate import Accelerated, AcceleratedConv2d, AcceleratedSequential
from vggnet.nn.convert import as_array, check_module, match_conv, match_layer, must_be_called, one_line
from vggnet.nn.frozen import Frozen, check_freezable
from vggnet.nn.layers import HeadConv2d, PaddedConv2d, PointConv2d
from vggnet.nn.network import Network, NetworkBase
from vggnet.nn.ops.layout import channels_last
from vggnet.weights import Convention, Model

NO_NORMALISATION = Convention((0, 0, 0), (1, 1, 1))

TENSOR_ROLES = "weight", "bias", "running_mean", "running_var"
BATCH_COUNTER = "num_batches_tracked"
MIN_HEAD_FEATURES = 4096
"""The inputs from which a lone linear or 1x1 layer is taken for a VGG's head, where skipping zeros pays."""
MIN_GROUP_CHANNELS = 16
"""The engine fills narrower groups up with zeros, which PyTorch need not multiply."""
MAX_DILATION = 12
"""A wider one, as in DeepLab's head, splits a map of the usual size into images of a few pixels."""

type NamedModule = tuple[str, nn.Module]


@overload
def freeze(net: NetworkBase, *, precision: str = ...) -> Frozen: ...
@overload
def freeze[Module: nn.Module](net: Module, *, precision: str = ...) -> Module: ...
def freeze(net: nn.Module, *, precision: str = "float32") -> nn.Module:
    """Return a faster copy of any module, with fixed weights.

    The copy has the same calls and runs on vggnet's engine. Later changes to `net` do not reach it. One of our networks
    gives a `Frozen`, and a RepVGG is fused. Any other module keeps its class, and the result's `engine_report` says
    which convolutions were taken. Its frozen layers have no `parameters()`, their `weight` is a copy, and changing one
    of their settings raises an error. Its `state_dict` loads into the original module.

    `precision` is "float32" or "fast". With "fast", calls that need no gradient multiply in 16 bits on a CPU, and are
    about as exact as bfloat16.

    - A module with hooks, or with dropout or batch norm in train mode, is refused.
    - Gradients reach the input only, and a second derivative is refused. The backward pass keeps a bit for each ReLU
      and a byte for each pooled value. Only LRN and L2 pooling keep activations.
    - On a CPU, half-precision input runs in float32. Float64, `torch.func` and `torch.export` run on a PyTorch copy of
      the weights.
    - A NaN comes out as NaN in its own image, over a somewhat wider area than in PyTorch.

    >>> import torch, torchvision
    >>> features = torchvision.models.vgg11().features[:6]
    >>> x = torch.randn(1, 3, 32, 32)
    >>> torch.allclose(freeze(features)(x), features(x), atol=1e-4)
    True
    """
    check_module(net, "freeze")
    if not isinstance(net, NetworkBase):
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
        with foreign.unwatched(x):
            return self._run_layers(count, x)

    def _run_layers(self, count: int, x: Tensor) -> Tensor:
        architecture = self.chain.architecture
        after, last = architecture.input_of(architecture.names[self.index]), architecture.names[self.index + count - 1]
        if isinstance(self, nn.Linear):
            y = self.chain.activations(x.reshape(-1, x.shape[-1], 1, 1), last, after=after)[last]
            return y.reshape(*x.shape[:-1], y.shape[1]).to(x.dtype).contiguous()
        batch = x[None] if x.ndim == 3 else x
        y = self.chain.activations(channels_last(batch), last, after=after)[last]
        y = foreign.handed_over(self, batch, y).to(x.dtype)
        return y[0] if x.ndim == 3 else y

    def __getattr__(self, name: str) -> Any:
        """Give a copy of `weight` and the like, for a `forward` that reads them."""
        if name in TENSOR_ROLES and ((tensor := self._tensor(name)) is not None or name == "bias"):
            return tensor
        return super().__getattr__(name)

    def _tensor(self, role: str) -> Tensor | None:
        """Return a copy of one of the original layer's tensors, if it had that one."""
        key, tensors = f"{self.chain.architecture.names[self.index]}.{role}", self.chain.to_model().tensors
        if key not in tensors:
            return None
        tensor = torch.from_numpy(tensors[key])
        if role == BATCH_COUNTER:
            return tensor.long()
        tensor = tensor.to(self.chain.placement)
        return tensor.flatten(1) if isinstance(self, nn.Linear) and role == "weight" else tensor

    def _state(self, prefix: str) -> dict[str, Tensor]:
        tensors = {prefix + role: self._tensor(role) for role in (*TENSOR_ROLES, BATCH_COUNTER)}
        return {key: tensor for key, tensor in tensors.items() if tensor is not None}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Save what the original layer would, so that a checkpoint is whole."""
        if not keep_vars:  # with which an export asks for live tensors, and there are none
            destination.update(self._state(prefix))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *details: Any) -> None:
        """Accept a checkpoint with this layer's weights, or without any. Other weights cannot be loaded."""
        *_, unexpected_keys, error_messages = details
        state = self._state(prefix)
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in state]
        for key, own in state.items():
            given = state_dict.get(key, own)
            coarsest = min(torch.float32, own.dtype, given.dtype, key=lambda dtype: dtype.itemsize)
            if given.is_floating_point() and not torch.equal(own.to(coarsest), given.to(own.device, coarsest)):
                error_messages.append(f"{key} is frozen at other values: load the original, and freeze that again")

    def __setattr__(self, name: str, value: Any) -> None:
        is_setting = name in TENSOR_ROLES or (name in vars(self) and name != "training" and name[0] != "_")
        if is_setting and "index" in vars(self):
            raise VGGError(f"{name} of a frozen layer cannot change: set it on the original, and freeze that again")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"Frozen({self.chain.architecture.layers[self.index]})"


class FrozenConv2d(FrozenLayer, nn.Conv2d): ...


class FrozenLinear(FrozenLayer, nn.Linear): ...


class FrozenBatchNorm2d(FrozenLayer, nn.BatchNorm2d): ...


class FrozenMaxPool2d(FrozenLayer, nn.MaxPool2d): ...


class FrozenAvgPool2d(FrozenLayer, nn.AvgPool2d): ...


FROZEN_CLASSES = {frozen.__bases__[1]: frozen for frozen in FrozenLayer.__subclasses__()}
FROZEN_CLASSES |= dict.fromkeys((HeadConv2d, PaddedConv2d, PointConv2d, AcceleratedConv2d), FrozenConv2d)


class FrozenSequential(nn.Sequential):
    """Runs layers that follow one another in a chain in one call of the engine, unless one has hooks."""

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = foreign.call_sequential(self, partial(_run_modules, list(self)), input)
        return y


class FrozenInside(Network):
    """One of our networks within another model, which may call its layers one by one."""

    def _run_modules(self, modules: Sequence[nn.Module], x: Tensor) -> Tensor:
        return _run_modules(modules, x)


STACKS: dict[type[nn.Module], type[nn.Module]] = {
    **dict.fromkeys((nn.Sequential, AcceleratedSequential), FrozenSequential),
    **dict.fromkeys((Network, Accelerated), FrozenInside),
}


def _run_modules(modules: Sequence[nn.Module], x: Tensor) -> Tensor:
    for first, *rest in group(_layers_in(modules), _continues_chain):
        if not rest:
            x = first(x)
        elif isinstance(first, FrozenLayer):
            x = first.run_layers(1 + len(rest), x)
        else:
            x = folding.convolve(first, rest[0], x)
    return x


def _layers_in(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yield the modules that must run, with the layers of a nested stack in its place."""
    for module in modules:
        is_stack = type(module).forward in (nn.Sequential.forward, FrozenSequential.forward)
        if not (is_stack or type(module) is nn.Identity) or must_be_called(module):
            yield module
        elif is_stack:
            yield from _layers_in(cast(nn.Sequential, module))


def _continues_chain(before: Sequence[nn.Module], module: nn.Module) -> bool:
    first = before[0]
    if not isinstance(first, FrozenLayer):
        return len(before) == 1 and folding.can_fold(first, module)
    if must_be_called(first) or must_be_called(module):
        return False
    index, layers = first.index + len(before), first.chain.architecture.layers
    if isinstance(module, FrozenLayer):
        return module.chain is first.chain and module.index == index
    return type(module) is nn.ReLU and index < len(layers) and isinstance(layers[index], ReLU)


def _freeze_foreign(net: nn.Module, precision: str) -> nn.Module:
    check_choice("precision", precision, PRECISIONS)
    uses = Counter(module for _, module in net.named_modules(remove_duplicate=False))
    # A pool that is used twice may get two widths, and a layer of a chain has one.
    replaceable = {
        module
        for module, count in uses.items()
        if type(module) in FROZEN_CLASSES and _engine_layer(module) and (count == 1 or _inputs(module))
    }
    replacements: dict[nn.Module, nn.Module] = {}
    for name, module in net.named_modules():
        if type(module) is nn.Dropout:
            replacements[module] = nn.Identity()  # so that a later train() cannot bring it back
        elif isinstance(module, nn.Sequential | Network):
            for chain in _chains(name, module, replaceable - replacements.keys()):
                replacements |= _freeze_chain(chain, precision)
        elif module in replaceable and module not in replacements:
            is_narrow = isinstance(module, nn.Linear) and module.in_features < MIN_HEAD_FEATURES
            if name and is_narrow:  # as in attention, on many dense rows, where PyTorch is quicker
                continue
            replacements |= _freeze_chain([(name, module)], precision)
    on_engine = {module for module in uses if isinstance(replacements.get(module, module), FrozenLayer | Frozen)}

    def why_left(conv: nn.Conv2d) -> str | None:
        is_alone = conv in replaceable and conv not in replacements
        return "PyTorch is as quick on a lone 1x1 convolution" if is_alone else _why_left(conv)

    report = foreign.report_on(net, "freeze", why_left, takes_other_layers=bool(on_engine))
    frozen = compat.copy_replacing(net, replacements)
    frozen = foreign.SharedMode.removed_from(frozen).requires_grad_(False).eval()
    for name, original in net.named_modules():
        module = frozen.get_submodule(name)
        uses_engine = any(part in on_engine or foreign.may_call_conv2d(part) for part in original.modules())
        if stack := STACKS.get(type(module)):
            if uses_engine or any(starmap(folding.can_fold, pairwise(module.children()))):
                compat.set_class(module, stack)
        elif uses_engine and original not in replacements and foreign.has_own_code(module):
            foreign.watch_calls(module)
    vars(frozen)["engine_report"] = report
    return frozen


def _engine_layer(module: nn.Module, name: str = "") -> Layer | None:
    """Return a module's layer, if the engine has it and is the quicker."""
    name = re.sub(r"\W+", "_", f"layer.{name}")
    if type(module) not in (*FROZEN_CLASSES, nn.ReLU):
        return None
    if isinstance(module, nn.Linear):
        return FullyConnected(name, channels=module.out_features, bias=module.bias is not None)
    if isinstance(module, nn.Conv2d):
        conv = None if _why_left(module) else match_conv(module, name)
        return FullyConnected(**vars(conv)) if conv and type(module) is HeadConv2d else conv
    layer = match_layer(module, name)
    return None if isinstance(layer, AveragePool) and layer.round_up else layer


def _why_left(module: nn.Conv2d) -> str | None:
    """Return why a convolution stays with PyTorch, or None if it does not."""
    if isinstance(module, FrozenLayer):
        return None
    if type(module) not in FROZEN_CLASSES:  # its own code calls conv2d, with weights that it may have changed
        return foreign.why_not_accelerated(module)
    if not (conv := match_conv(module, "layer")) or conv.dilation > 1 < conv.stride:
        return f"the engine has no layer like {one_line(module)}"
    if conv.groups > 1 and module.in_channels // conv.groups < MIN_GROUP_CHANNELS:
        return "PyTorch is quicker on depthwise convolutions and narrow groups"
    if conv.dilation > MAX_DILATION:
        return f"PyTorch is quicker on dilations above {MAX_DILATION}"
    if module.in_channels < MIN_GROUP_CHANNELS and conv.kernel > 5:
        return "PyTorch is quicker on large kernels with few input channels"
    return None


def _chains(name: str, stack: nn.Module, replaceable: Collection[nn.Module]) -> list[list[NamedModule]]:
    """Return the stretches of a stack of layers that one `Frozen` can hold."""

    def fits(named: NamedModule) -> bool:
        return named[1] in replaceable or type(named[1]) is nn.ReLU

    children = [
        (f"{name}.{key}", child)
        for key, child in compat.child_slots(stack).items()
        if child is not None and not isinstance(child, nn.Dropout | nn.Identity)
    ]

    def can_join(before: Sequence[NamedModule], named: NamedModule) -> bool:
        kinds = {isinstance(module, nn.Linear) for _, module in (*before, named) if type(module) is not nn.ReLU}
        return fits(before[-1]) and fits(named) and len(kinds) < 2  # a Linear takes the last axis, not the channels

    return [chain for chain in group(children, can_join) if fits(chain[0])]


def _freeze_chain(modules: Sequence[NamedModule], precision: str) -> dict[nn.Module, FrozenLayer]:
    """Return a replacement for each module. A ReLU stays, since its caller may rely on its working in place."""
    width = next(filter(None, (_inputs(module) for _, module in modules)), None)
    if not width or not any(_gains(module) for _, module in modules):
        return {}
    layers: list[Layer] = []
    tensors = {}
    if width != 3 or any(isinstance(module, nn.Linear) for _, module in modules):  # an architecture starts from RGB
        layers.append(Conv("unused", channels=width, kernel=1, padding=0))
        tensors = {"unused.weight": np.zeros((width, 3), np.float32), "unused.bias": np.zeros(width, np.float32)}
    start = len(layers)
    for name, module in modules:
        layers.append(layer := cast(Layer, _engine_layer(module, name)))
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


def _gains(module: nn.Module) -> bool:
    """Return whether a layer is worth a call of the engine. Pools, batch norm and 1x1 filters only ride along."""
    if isinstance(module, nn.Conv2d):
        return module.kernel_size != (1, 1) or module.in_channels >= MIN_HEAD_FEATURES or type(module) is HeadConv2d
    return isinstance(module, nn.Linear)


def _inputs(module: nn.Module) -> int | None:
    """Return how many channels a module takes, if it says."""
    match module:
        case nn.Conv2d(in_channels=width) | nn.Linear(in_features=width) | nn.BatchNorm2d(num_features=width):
            return width
    return None
