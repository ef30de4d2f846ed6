"""`Frozen`, a snapshot of one of our networks. `freeze.py` makes it, and `ops/frozen.py` has its operators."""

from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from vggnet.architecture import Conv, Layer
from vggnet.engine.backend import PRECISIONS, Backend, BackendCache
from vggnet.engine.plan import check_supported, group
from vggnet.errors import VGGError, check_choice
from vggnet.nn.compat import FollowsMoves
from vggnet.nn.convert import is_customised, to_module
from vggnet.nn.devices import at_least_float32
from vggnet.nn.network import Network, NetworkBase
from vggnet.nn.ops import frozen as ops
from vggnet.nn.ops.backends import backend_for, backend_kind, runs_on_engine
from vggnet.nn.ops.register import Handle
from vggnet.weights import Model
from vggnet.weights.fusion import fused


class Frozen(NetworkBase, FollowsMoves):
    """A snapshot of a network, with no parameters. Get one from `freeze`.

    It owns the exact weights, and makes a back end for each device and precision at its first use. On a CPU the engine
    runs on `torch.get_num_threads()` threads. What the engine cannot do runs on a `Network` with the same weights.
    """

    def __init__(self, model: Model, precision: str = "float32") -> None:
        model = fused(model).snapshot()
        check_supported(model.architecture.layers)
        super().__init__(model.architecture, model.convention, model.labels)
        self.protocol, self.task = model.protocol, model.task
        self.training = False
        self._cache = Handle(BackendCache(model, precision))

    @property
    def precision(self) -> str:
        """`"float32"`, or `"fast"`, which lets calls that need no gradient multiply in 16 bits on a CPU."""
        return self._cache.value.precision

    @precision.setter
    def precision(self, precision: str) -> None:
        self._cache.value.precision = check_choice("precision", precision, PRECISIONS)

    def train(self, mode: bool = True) -> Self:
        return self

    def to_model(self) -> Model:
        return replace(self._cache.value.model, protocol=self.protocol, task=self.task)

    def backend(self, device: torch.device, dtype: torch.dtype) -> Backend:
        return backend_for(self._cache.value, device, dtype)

    def moved(self) -> None:
        """Free the weights on other devices. Make any `Network` that will be needed, since a compiled graph cannot."""
        device = self.placement.device
        self._cache.value.drop(lambda key: key[0] != device)
        if not runs_on_engine(self.placement):
            for dtype in {self.placement.dtype, at_least_float32(self.placement).dtype}:
                self._reference(device, dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.moved()

    def _activations(self, x: Tensor, names: tuple[str, ...], after: str | None) -> dict[str, Tensor]:
        kind = backend_kind(x.device)
        has_kernel = kind.has_kernel if kind else None
        layers = self.architecture.layers_between(x.shape, names, after) if has_kernel else ()
        if runs_on_engine(x, layers):
            return ops.activations(self._cache, x, names, after)
        convs = [layer for layer in layers if isinstance(layer, Conv)]
        if has_kernel and runs_on_engine(x, convs if after else [layers[0], *convs]):
            return self._partly_on_engine(x, layers, has_kernel, names, after)
        return self._reference(x.device, x.dtype).activations(x, names, after=after)

    def _partly_on_engine(
        self,
        x: Tensor,
        layers: Sequence[Layer],
        has_kernel: Callable[[Layer], bool],
        names: tuple[str, ...],
        after: str | None,
    ) -> dict[str, Tensor]:
        """Run with PyTorch's layers between those that have kernels. PyTorch's share must have no weights."""
        outputs: dict[str, Tensor] = {}
        for run in group(layers, lambda before, layer: has_kernel(before[-1]) and has_kernel(layer)):
            last = run[-1].name
            if has_kernel(run[0]):
                maps = ops.activations(self._cache, x, [one.name for one in run if one.name in (*names, last)], after)
            else:
                maps = {last: to_module(run[0], x.shape[1])(x)}
            outputs |= {name: maps[name] for name in maps if name in names}
            x, after = maps[last], last
        return {name: outputs[name] for name in names}

    def _reference(self, device: torch.device, dtype: torch.dtype) -> Network:
        return self._cache.value.get((device, dtype, "torch"), partial(_new_reference, device, dtype))


def _new_reference(device: torch.device, dtype: torch.dtype, model: Model) -> Network:
    def make() -> Network:
        net = Network.from_model(model).requires_grad_(False).to(device, dtype)
        if device.type == "cuda":  # cuDNN then keeps all maps channels last
            for layer in net.architecture.trunk_layers:
                getattr(net, layer.name).to(memory_format=torch.channels_last)
        return net

    with ThreadPoolExecutor(1) as other_thread:  # outside this thread's inference mode, transforms and tracers
        return other_thread.submit(make).result()


def check_freezable(net: nn.Module, layers: Collection[str] | None = None) -> None:
    """Refuse a network in which these layers, or any, compute more than their weights and settings say."""
    for name, module in net.named_modules():
        if name and layers is not None and name.partition(".")[0] not in layers:
            continue
        if module.training and (isinstance(module, nn.BatchNorm2d) or (isinstance(module, nn.Dropout) and module.p)):
            raise VGGError(f"{name} is in train mode, where it computes something else: call net.eval() first")
        is_subclass = isinstance(module, NetworkBase) and not type(module).__module__.startswith("vggnet.")
        if is_customised(module) or is_subclass:
            advice = "remove it, and use activations" if isinstance(net, NetworkBase) else "add hooks after freezing"
            raise VGGError(
                f"{name or 'the network'} has a hook or code of its own, which the engine would not call: {advice}"
            )
