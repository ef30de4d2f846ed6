"""`Frozen`, a snapshot of one of our networks. `freeze.py` makes it, and `ops/frozen.py` has its operators."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from vggnet.engine.backend import PRECISIONS, Backend, BackendCache
from vggnet.engine.plan import check_supported
from vggnet.errors import VGGError, check_choice
from vggnet.nn.compat import FollowsMoves
from vggnet.nn.convert import is_customised
from vggnet.nn.devices import at_least_float32
from vggnet.nn.network import Network, NetworkBase
from vggnet.nn.ops import frozen as ops
from vggnet.nn.ops.backends import backend_for, runs_on_engine
from vggnet.nn.ops.register import Handle
from vggnet.weights import Model
from vggnet.weights.fusion import fused


class Frozen(NetworkBase, FollowsMoves):
    """A `Network` after `freeze`, with no parameters.

    It owns a copy of the weights, and prepares them for each device and precision at their first use. `.cpu()` frees a
    GPU's copy, a pickle holds none, and forked workers share what has been prepared by then. On a CPU the engine runs
    on `torch.get_num_threads()` threads. What the engine cannot do runs on a `Network` with the same weights.

    It has no submodules to hook and cannot be traced by `torch.fx`: use `activations`.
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
        if not (runs_on_engine(self.placement) and runs_on_engine(self.placement, torch.float16)):
            for dtype in {self.placement.dtype, at_least_float32(self.placement).dtype}:
                self._reference(device, dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.moved()

    def _activations(self, x: Tensor, names: tuple[str, ...], after: str | None) -> dict[str, Tensor]:
        if runs_on_engine(x):
            return ops.activations(self._cache, x, names, after)
        return self._reference(x.device, x.dtype).activations(x, names, after=after)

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
