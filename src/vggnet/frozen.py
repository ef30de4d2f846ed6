"""The engine behind the PyTorch module's calls."""

import torch
from torch import Tensor, nn

from vggnet.engine import Engine
from vggnet.errors import VGGError
from vggnet.network import Network, Runner
from vggnet.network.runner import is_recording
from vggnet.weights import Model


class Frozen(Runner):
    """A snapshot of a network, with no parameters. Get one from `freeze`.

    The engine runs on `torch.get_num_threads()` threads. What it cannot do (a gradient, float64, another device) goes
    to a reference module with the same weights.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model.architecture, model.convention, model.labels)
        self._engine = Engine(model)
        self._references: dict[tuple[torch.device, torch.dtype], Network] = {}
        self.training = False

    def train(self, mode: bool = True) -> "Frozen":
        return self

    def to_model(self) -> Model:
        return self._engine.to_model()

    def _activations(self, x: Tensor, names: tuple[str, ...], after: str | None) -> dict[str, Tensor]:
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run  # type: ignore[no-untyped-call]
        outputs: dict[str, Tensor] = run(x, names, after)
        return outputs

    def _run(self, x: Tensor, names: tuple[str, ...], after: str | None) -> dict[str, Tensor]:
        if x.is_cpu and x.dtype != torch.float64:
            x = x.float()
            if not ((x.requires_grad and torch.is_grad_enabled()) or is_recording()):
                arrays = self._engine.activations(
                    x.numpy(force=True), names, after=after, threads=torch.get_num_threads()
                )
                return {name: torch.from_numpy(array) for name, array in arrays.items()}
        return self._reference(x.device, x.dtype).activations(x, names, after=after)

    def _reference(self, device: torch.device, dtype: torch.dtype) -> Network:
        if (device, dtype) not in self._references:
            with torch.inference_mode(False):
                net = Network.from_model(self.to_model()).requires_grad_(False)
                self._references[device, dtype] = net.to(device, dtype)
        return self._references[device, dtype]


def freeze(net: Runner) -> Frozen:
    """The same calls on the engine, with a copy of the weights as they are now. Gradients reach the input only."""
    if not isinstance(net, Runner):
        raise VGGError(f"freeze takes a network from vggnet.load or vggnet.create, not {type(net).__name__}")
    for name, module in net.named_modules():
        if module.training and (isinstance(module, nn.BatchNorm2d) or (isinstance(module, nn.Dropout) and module.p)):
            raise VGGError(f"{name} is in train mode, where it computes something else: call net.eval() before freeze")
        if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
            raise VGGError(
                f"{name or 'the network'} has a hook, which the engine would not call: remove it, and use activations"
            )
    frozen = Frozen(net.to_model())
    frozen.checks_range = net.checks_range
    return frozen
