"""`vggnet.accelerate`: a network that still trains, with the layers that the engine has run there."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from vggnet.architecture import BatchNorm, Conv, Layer, MaxPool
from vggnet.engine.plan import MAX_POOL_KERNEL, group
from vggnet.errors import VGGError
from vggnet.nn import compat, foreign
from vggnet.nn.convert import check_module, match_conv, match_layer, must_be_called
from vggnet.nn.layers import Branches
from vggnet.nn.network import Network, NetworkBase
from vggnet.nn.ops import convolution, ties
from vggnet.nn.ops import training as ops
from vggnet.nn.ops.register import wants_grad
from vggnet.nn.ops.ties import ReceptiveHashes


def accelerate[Module: nn.Module](net: Module) -> Module:
    """Return a version of any module that trains faster on a CPU.

    Its 3x3 convolutions, batch norm, ReLUs and max-pools run on vggnet's engine, forward and backward. It shares its
    layers, Parameters and mode with `net`, so an existing optimiser keeps working and the `state_dict` is the same.

    Other layers, layers with hooks, float64 and other devices run in PyTorch as before. The engine's layers stay in
    float32 under autocast, and refuse a second derivative.

    For a module that is not one of our networks, the result's `engine_report` says which convolutions were taken.
    """
    check_module(net, "accelerate")
    if not isinstance(net, NetworkBase):
        report = foreign.report_on(net, "accelerate", foreign.why_not_accelerated, takes_other_layers=False)
        twin = _accelerate_foreign(net, {})
        vars(twin)["engine_report"] = report
        return cast(Module, twin)
    if type(net) not in (Network, Accelerated):
        raise VGGError(
            f"accelerate takes a network that can train, from vggnet.load or create, not {type(net).__name__}"
        )
    return cast(Module, compat.sharing_state(Accelerated, net))


class Accelerated(Network):
    """One of our networks, as `accelerate` returns it."""

    def _run_modules(self, modules: Sequence[nn.Module], x: Tensor) -> Tensor:
        return _run_modules(modules, x)


class AcceleratedSequential(nn.Sequential):
    """A `Sequential` of another library's network, as `accelerate` returns it."""

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = foreign.call_sequential(self, partial(_run_modules, list(self)), input)
        return y


class AcceleratedConv2d(nn.Conv2d):
    """A convolution that its model calls by itself, as `accelerate` returns it. It shares all its state."""

    def forward(self, input: Tensor) -> Tensor:
        if not _conv_fits(self, input):
            return super().forward(input)
        return foreign.handed_over(self, input, _convolve(self, input))


CONV_TYPES = nn.Conv2d, AcceleratedConv2d


def _accelerate_foreign(module: nn.Module, twins: dict[nn.Module, nn.Module]) -> nn.Module:
    """Copy only the convolutions and the containers that hold them, each once, and share everything else."""
    if module in twins:
        return twins[module]
    twin = module
    if type(module) is Network:
        twin = compat.sharing_state(Accelerated, module)
    elif type(module) is nn.Conv2d:
        twin = module if foreign.why_not_accelerated(module) else compat.sharing_state(AcceleratedConv2d, module)
    elif type(module) is not Accelerated and any(map(_has_work, module.modules())):
        children = compat.child_slots(module).items()
        twin = compat.with_children(
            module, {name: None if one is None else _accelerate_foreign(one, twins) for name, one in children}
        )
        if type(twin) is nn.Sequential:
            compat.set_class(twin, AcceleratedSequential)
        elif foreign.has_own_code(twin):
            foreign.watch_calls(twin)
            foreign.SharedMode(twin, module)
    twins[module] = twin
    return twin


def _has_work(module: nn.Module) -> bool:
    return foreign.may_call_conv2d(module) or (
        isinstance(module, nn.Conv2d) and not foreign.why_not_accelerated(module)
    )


def _run_modules(modules: Sequence[nn.Module], x: Tensor) -> Tensor:
    # Tied pixels have seen the same input, so the choice among them matters to no gradient but the input's.
    fields = ties.hashes_of(x) if convolution.is_cpu_batch(x) and wants_grad(x) else None
    groups = group(modules, _can_fuse)
    for index, members in enumerate(groups, 1):
        following = groups[index][0] if index < len(groups) else None
        feeds_batch_norm = type(following) is nn.BatchNorm2d and following.training and not must_be_called(following)
        fuses = len(members) == 1 or all(_has_operator(one, x) for one in members if type(one) is not nn.ReLU)
        for part in [members] if fuses else [[one] for one in members]:
            x = _run_fused(part, x, fields, feeds_batch_norm and len(members) == 1)
            fields = fields and fields.after(map(_engine_layer, part), x)
    if fields:
        ties.attach(x, fields)
    return x


def _can_fuse(before: Sequence[nn.Module], module: nn.Module) -> bool:
    """A ReLU joins a convolution or batch norm, and a 2x2 max-pool joins a batch norm's ReLU."""
    if must_be_called(module):
        return False
    if len(before) == 1:
        return type(before[0]) in (*CONV_TYPES, nn.BatchNorm2d) and type(module) is nn.ReLU
    layer = _engine_layer(module)
    return len(before) == 2 and type(before[0]) is nn.BatchNorm2d and isinstance(layer, MaxPool) and layer.halves


def _run_fused(
    modules: Sequence[nn.Module], x: Tensor, fields: ReceptiveHashes | None, feeds_batch_norm: bool
) -> Tensor:
    """Run one module, or several that `_can_fuse` has grouped, in one operator if there is one."""
    first, *followers = modules
    relu, pools = (any(type(module) is kind for module in followers) for kind in (nn.ReLU, nn.MaxPool2d))
    if branches := _plain_branches(first):
        return reduce(torch.add, (_run_modules(branch, x) for branch in branches))
    y: Tensor
    if not _has_operator(first, x):
        y = first(x)
    elif isinstance(first, nn.Conv2d):
        y = _convolve(first, x, relu, feeds_batch_norm)
    elif isinstance(first, nn.BatchNorm2d):
        y = _batch_norm(first, x.float(), fields.hashes() if fields and pools else None, relu=relu, pools=pools)
    else:
        pool = cast(MaxPool, _engine_layer(first))
        y, _ = ops.max_pool(x, fields.hashes() if fields else None, pool.kernel, pool.stride, pool.padding)
    return y


def _plain_branches(module: nn.Module) -> list[list[nn.Module]]:
    """Return each branch's layers, if the module does nothing but add up their outputs."""
    branches = list(module.children()) if type(module) is Branches else []
    if any(type(branch) is not nn.Sequential or must_be_called(branch) for branch in branches):
        return []
    return [] if must_be_called(module) else [list(branch.children()) for branch in branches]


def _engine_layer(module: nn.Module) -> Layer | None:
    return match_layer(module) if type(module) in (*CONV_TYPES, nn.BatchNorm2d, nn.MaxPool2d) else None


def _conv_fits(module: nn.Conv2d, x: Tensor) -> bool:
    conv = None if foreign.why_not_accelerated(module) else match_conv(module, "layer")
    return conv is not None and convolution.fits(x, module.weight, conv.padding, conv.dilation)


def _convolve(module: nn.Conv2d, x: Tensor, relu: bool = False, feeds_batch_norm: bool = False) -> Tensor:
    conv = cast(Conv, match_conv(module, "layer"))
    padding = conv.padding
    if conv.padding_mode != "zeros":
        x, padding = functional.pad(x, (padding,) * 4, conv.padding_mode), 0
    return convolution.convolve(x, module.weight, module.bias, padding, conv.dilation, relu, feeds_batch_norm)


def _has_operator(module: nn.Module, x: Tensor) -> bool:
    """Return whether a training operator can run this module on `x`. Any wrong shape is PyTorch's to refuse."""
    if must_be_called(module) or not convolution.is_cpu_batch(x):
        return False
    if any(not (tensor.is_cpu and tensor.dtype == torch.float32) for tensor in module.parameters()):
        return False
    match module, _engine_layer(module):
        case nn.Conv2d(), Conv():
            return _conv_fits(module, x)
        case nn.BatchNorm2d(momentum=float(), running_mean=Tensor(), num_features=channels), BatchNorm():
            return x.numel() > x.shape[1] == channels
        case nn.MaxPool2d(return_indices=False), MaxPool() as pool:
            rests = ((side + 2 * pool.padding - pool.kernel) % pool.stride for side in x.shape[2:])
            overhangs = pool.round_up and any(rests)
            return not overhangs and x.dtype == torch.float32 and pool.kernel <= min(MAX_POOL_KERNEL, *x.shape[2:])
    return False


def _batch_norm(norm: nn.BatchNorm2d, x: Tensor, hashes: Tensor | None, *, relu: bool, pools: bool) -> Tensor:
    assert norm.momentum is not None
    assert norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None
    running = None if norm.training else torch.stack([norm.running_mean, norm.running_var])
    y, statistics, _, _ = ops.batch_norm(x, norm.weight, norm.bias, running, hashes, norm.eps, relu, pools)
    if norm.training:
        (mean, variance), count = statistics, x.numel() // x.shape[1]
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked += 1
    return cast(Tensor, y)
