"""The kinds of layer. Each knows the shape that it gives and the tensors that it holds."""

from dataclasses import dataclass
from typing import NamedTuple

from vggnet.errors import VGGError


class Shape(NamedTuple):
    channels: int
    height: int
    width: int


@dataclass(frozen=True)
class Layer:
    name: str

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isidentifier()):
            raise VGGError(f"{self.name!r} cannot name a layer: use letters, digits and underscores, as in conv3_2")

    def output(self, shape: Shape) -> Shape:
        return shape

    def parameters(self, inputs: int) -> dict[str, tuple[int, ...]]:
        """The shapes of the trained tensors, given the number of input channels."""
        return {}

    def statistics(self, inputs: int) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that are stored but not trained."""
        return {}

    def _require_whole(self, least: int, **fields: int) -> None:
        for field, value in fields.items():
            if type(value) is not int or value < least:
                raise VGGError(f"{self.name}: {field} must be a whole number of at least {least}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Window(Layer):
    """A layer that slides a square window over its input."""

    kernel: int
    stride: int
    padding: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_whole(1, kernel=self.kernel, stride=self.stride)
        self._require_whole(0, padding=self.padding)

    def output_side(self, side: int) -> int:
        return (side + 2 * self.padding - self.kernel) // self.stride + 1

    def smallest_input(self, output_side: int) -> int:
        return max(1, (output_side - 1) * self.stride + self.kernel - 2 * self.padding)

    def output(self, shape: Shape) -> Shape:
        return Shape(shape.channels, self.output_side(shape.height), self.output_side(shape.width))


@dataclass(frozen=True, kw_only=True)
class Conv(Window):
    channels: int
    kernel: int = 3
    stride: int = 1
    padding: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_whole(1, channels=self.channels)

    def output(self, shape: Shape) -> Shape:
        return super().output(shape)._replace(channels=self.channels)

    def parameters(self, inputs: int) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.channels, inputs, self.kernel, self.kernel), "bias": (self.channels,)}


@dataclass(frozen=True, kw_only=True)
class FullyConnected(Conv):
    """A layer of the head. As in the paper's dense test it is a convolution, so a larger picture gives a map."""

    kernel: int = 1
    padding: int = 0


@dataclass(frozen=True, kw_only=True)
class MaxPool(Window):
    kernel: int = 2
    stride: int = 2
    padding: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.padding > self.kernel // 2:
            raise VGGError(f"{self.name}: padding must be at most half the kernel, not {self.padding}")


@dataclass(frozen=True)
class ReLU(Layer):
    pass


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Layer):
    epsilon: float = 1e-5

    def parameters(self, inputs: int) -> dict[str, tuple[int, ...]]:
        return {"weight": (inputs,), "bias": (inputs,)}

    def statistics(self, inputs: int) -> dict[str, tuple[int, ...]]:
        return {"running_mean": (inputs,), "running_var": (inputs,), "num_batches_tracked": ()}


@dataclass(frozen=True, kw_only=True)
class LRN(Layer):
    """Local response normalisation as AlexNet writes it: x / (k + alpha * sum of `size` channels' squares) ** beta."""

    size: int = 5
    k: float = 2.0
    alpha: float = 1e-4
    beta: float = 0.75

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_whole(1, size=self.size)


@dataclass(frozen=True, kw_only=True)
class Dropout(Layer):
    rate: float = 0.5


KINDS: dict[str, type[Layer]] = {
    "conv": Conv,
    "fc": FullyConnected,
    "max_pool": MaxPool,
    "relu": ReLU,
    "batch_norm": BatchNorm,
    "lrn": LRN,
    "dropout": Dropout,
}
