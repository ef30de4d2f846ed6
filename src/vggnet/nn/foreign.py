"""What `freeze` and `accelerate` share for another library's model: its report, and the maps' layout inside it.

The engine stores maps channels last, and PyTorch's layers keep that layout and are quick in it. So maps stay that way
for as long as one call of the model lasts, and only its results go back to the layout of its input.
"""

import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from vggnet.errors import VGGError
from vggnet.nn import compat
from vggnet.nn.ops import convolution
from vggnet.nn.ops.backends import is_tracing
from vggnet.nn.ops.layout import stored_like
from vggnet.utils.text import count_and_examples

CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


@dataclass(frozen=True, repr=False)
class EngineReport:
    """Which of a model's convolutions the engine has `taken`, and why each of those `left` stays with PyTorch."""

    taken: tuple[str, ...]
    left: Mapping[str, str]

    def __repr__(self) -> str:
        lines = [f"The engine runs {len(self.taken)} of {len(self.taken) + len(self.left)} convolutions."]
        for reason in dict.fromkeys(self.left.values()):
            names = [name or "the module" for name, why in self.left.items() if why == reason]
            lines.append(f"  It leaves {count_and_examples(names)}: {reason}.")
        return "\n".join(lines)


def report_on(
    net: nn.Module, caller: str, why_left: Callable[[nn.Conv2d], str | None], takes_other_layers: bool
) -> EngineReport:
    """Return the report on a model's convolutions. If the engine takes none of them and no other layer, refuse it."""
    taken: list[str] = []
    left: dict[str, str] = {}
    for name, module in net.named_modules():
        if isinstance(module, CONVOLUTIONS):
            why = why_left(module) if isinstance(module, nn.Conv2d) else f"the engine has no {type(module).__name__}"
            if why:
                left[name] = why
            else:
                taken.append(name)
        else:  # filters that `forward` hands to conv2d itself
            tensors = (*module.named_parameters(name, recurse=False), *module.named_buffers(name, recurse=False))
            is_own = type(module) is not nn.utils.parametrize.ParametrizationList
            taken += [key for key, tensor in tensors if is_own and tensor.ndim == 4 and tensor.shape[2:] == (3, 3)]
    if not (taken or takes_other_layers):
        cause = next((f"{name or 'it'} stays with PyTorch: {why}" for name, why in left.items()), "it has no Conv2d")
        raise VGGError(f"{caller} finds nothing for the engine in this {type(net).__name__}: {cause}")
    return EngineReport(tuple(taken), left)


def why_not_accelerated(module: nn.Conv2d) -> str | None:
    """Return why the engine's training operator cannot run a convolution, or None if it can."""
    if (module.kernel_size, module.stride, module.groups) != ((3, 3), (1, 1), 1):
        return "the engine trains only 3x3 convolutions with a stride of 1 and no groups"
    if len(set(module.dilation)) > 1 or not (isinstance(module.padding, str) or len(set(module.padding)) == 1):
        return "its padding or dilation differs between rows and columns"
    return None


class ModelCall(TorchFunctionMode):
    """Lasts for one outermost call of a model. It sends `conv2d` to the engine, and lets `view` take any layout."""

    _current = threading.local()

    def __init__(self, module: nn.Module, arguments: object, caller: FrameType) -> None:
        super().__init__()
        self.module, self._inputs, self._caller = module, compat.tensors_in(arguments), caller

    @classmethod
    def current(cls) -> ModelCall | None:
        return call if (call := cls._latest()) and call._is_running() else None

    @classmethod
    def _latest(cls) -> ModelCall | None:
        return None if torch.compiler.is_compiling() else getattr(cls._current, "call", None)

    def _is_running(self) -> bool:
        """Return whether the call is still on the stack. Ctrl-C ends one without `end`, as it skips forward hooks."""
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._caller:
            frame = frame.f_back
        return frame is not None

    def _leave(self) -> None:
        self._current.call = None
        if compat.is_innermost(self):  # or else this would end a mode that was entered after the interruption
            self.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    @classmethod
    def begin(cls, module: nn.Module, *arguments: object) -> None:
        """Start a call, unless one is under way. This is a forward pre-hook."""
        if is_tracing() or cls.current():
            return
        if interrupted := cls._latest():
            interrupted._leave()
        if all(x.is_cpu for x in compat.tensors_in(arguments)):
            cls._current.call = cls(module, arguments, sys._getframe(1)).__enter__()  # type: ignore[no-untyped-call]

    @classmethod
    def end(cls, module: nn.Module, arguments: object, output: Any) -> Any:
        """Finish the call if this module began it, and return the output in the input's layout, as a forward hook."""
        if not (call := cls._latest()) or call.module is not module:
            return output
        call._leave()
        return compat.map_tensors(call._restored, output)

    def _restored(self, y: Tensor) -> Tensor:
        if y.layout != torch.strided or any(y is x for x in self._inputs):
            return y
        return stored_like(next((x for x in self._inputs if x.ndim == 4), y.new_empty(0)), y)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.conv2d and self._is_running():
            return convolution.conv2d(*args, **kwargs)
        if func in (Tensor.view, Tensor.view_as) and args[0].ndim > 2 and not args[0].is_contiguous():
            try:
                return func(*args, **kwargs)
            except RuntimeError:  # it would have worked in PyTorch's own layout
                if not self._is_running():
                    raise
                return func(compat.made_contiguous(args[0]), *args[1:], **kwargs)
        return func(*args, **kwargs)


def watch_calls(module: nn.Module) -> None:
    """Make each outermost call of a container a `ModelCall`. Hooks do that, so that its class stays as it is."""
    compat.unshare_hooks(module)
    module.register_forward_pre_hook(ModelCall.begin, with_kwargs=True)
    module.register_forward_hook(ModelCall.end, prepend=True, always_call=True)


def unwatched(x: Tensor) -> AbstractContextManager[object]:
    """Return a context for our own operations on `x`, in which a `ModelCall` does not look at each small call."""
    return compat.without_function_modes() if ModelCall.current() and type(x) is Tensor else nullcontext()


class SharedMode:
    """Keeps a container's copy in its original's mode, since `forward` may read `self.training`."""

    def __init__(self, twin: nn.Module, original: nn.Module) -> None:
        self.twin, self.original = twin, original
        vars(twin)["train"] = self.train
        self.hook = twin.register_forward_pre_hook(self.follow_original)

    @classmethod
    def removed_from(cls, model: nn.Module) -> nn.Module:
        """Return the model, with its containers no longer tied to any originals."""
        for module in model.modules():
            if isinstance(shared := getattr(module.train, "__self__", None), cls):
                shared.hook.remove()
                del module.train
        return model

    def train(self, *mode: Any, **options: Any) -> nn.Module:
        self.original.train(*mode, **options)
        return type(self.twin).train(self.twin, *mode, **options)

    def follow_original(self, module: nn.Module, arguments: object) -> None:
        if module.training != self.original.training:
            module.training = self.original.training


def may_call_conv2d(module: nn.Module) -> bool:
    """Return whether a module holds 3x3 filters itself, and has code of its own to use them."""
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    return has_own_code(module) and any(tensor.shape[2:] == (3, 3) for tensor in tensors)


def has_own_code(module: nn.Module) -> bool:
    """Return whether a module's `forward` may be other than that of a plain convolution or container."""
    return type(module) not in (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.Conv2d, nn.ConvTranspose2d)


def handed_over(module: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return a layer's output: as it is within a model's call, and otherwise as PyTorch would have stored it."""
    return y if ModelCall.current() and not compat.has_own_hooks(module) else stored_like(x, y)


def call_sequential(module: nn.Module, run: Callable[[Tensor], Any], x: Any) -> Any:
    """Return `run(x)`, as one `ModelCall` of a Sequential."""
    if torch.compiler.is_compiling():
        y = run(x)
        return stored_like(x, y) if isinstance(x, Tensor) and isinstance(y, Tensor) else y
    output = None
    ModelCall.begin(module, x)
    try:
        output = run(x)
    finally:
        output = ModelCall.end(module, x, output)
    is_watched = compat.has_own_hooks(module) or is_tracing()
    return stored_like(x, output) if is_watched and isinstance(x, Tensor) and isinstance(output, Tensor) else output
