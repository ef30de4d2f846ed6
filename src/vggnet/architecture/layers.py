"""The layer types. Each knows its output shape and the shapes of the tensors that it holds.

A new layer type needs:

- here: a frozen dataclass, its rows in `KINDS` and `NAME_PREFIXES`, and an export in `architecture/__init__.py`;
- nn/convert.py: its PyTorch module, both ways (in nn/layers.py, if PyTorch has none);
- engine/plan.py: a field of `Stage`, and its cases in `_stage` and `_can_join`;
- engine/cpu/: a forward and a backward kernel in kernels/, with their job in kernels/jobs.py and their names in
  runtime/compiler.py's `LIBRARIES`; a branch in plan/forward.py and plan/backward.py; in plan/tape.py, what it saves;
- engine/device/: a `Step` in steps.py, and a line in triton/steps.py's `step_for` that leaves its stages to that;
- weights/formats/onnx/: its ONNX operator; to read it from other libraries' files, assembly.py and their readers;
- analysis/costs.py: its costs; analysis/explanation.py too, if it has weights or a window;
- plots/networks.py: a row in `KEYS_BY_KIND` or `HIDDEN_LAYERS`;
- docs/reference/describe.md's table of kinds, and the random layers in tests/engine/ and tests/support/chains.py.

For an activation, also search for `ReLU`: tasks/locate/heat.py, nn/grow.py, nn/init.py and analysis/ assume that one.

Never rename a layer class or its fields: model files hold the fields, and saved loss targets hash the `repr`.
A new field is marked `OPTIONAL`, and then appears in neither while it has its default.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from math import inf, pi, sin
from numbers import Real
from typing import Any, NamedTuple, Self

from vggnet.errors import VGGError, check_whole

MAX_NUMBER = 10**9
L2_POOL_EPSILON = 1e-12
"""Added under the root, whose slope at zero is infinite."""
PADDING_MODES = "zeros", "reflect", "replicate"
OPTIONAL = {"optional": True}


def require_whole(what: str, value: object, least: int = 1) -> None:
    """Refuse anything but a Python int from `least` to MAX_NUMBER, since an architecture is saved as JSON."""
    check_whole(what, value, least)
    if type(value) is not int or value > MAX_NUMBER:
        raise VGGError(f"{what} must be a whole number of at most {MAX_NUMBER:,}, and no bool or NumPy integer")


class Shape(NamedTuple):
    """The shape of one image or feature map."""

    channels: int
    height: int
    width: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


@dataclass(frozen=True)
class Layer:
    """A named layer. By default it keeps its input's shape and holds no tensors."""

    name: str

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isidentifier()):
            raise VGGError(f"{self.name!r} cannot name a layer: use letters, digits and underscores, as in conv3_2")

    @property
    def settings(self) -> dict[str, Any]:
        """Its fields by name, without the optional ones that have their defaults."""
        values = ((one, getattr(self, one.name)) for one in fields(self))
        return {one.name: value for one, value in values if one.metadata != OPTIONAL or value != one.default}

    def output(self, shape: Shape) -> Shape:
        """Return the output shape for an input of this shape."""
        return shape

    def window_on(self, shape: Shape) -> tuple[int, int, int]:
        """Return the kernel, stride and padding with which the layer covers an input of this shape."""
        return 1, 1, 0

    def parameters(self, inputs: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of each trained tensor, given the number of input channels."""
        return {}

    def statistics(self, inputs: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of each tensor that is stored but not trained."""
        return {}

    def _require_whole(self, least: int = 1, **values: int) -> None:
        for name, value in values.items():
            require_whole(f"{self.name}: {name}", value, least)

    def _require_number(self, maximum: float = inf, **values: object) -> None:
        for name, value in values.items():
            if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= maximum:
                bounds = "of at least 0" if maximum == inf else f"from 0 to {maximum}"
                raise VGGError(f"{self.name}: {name} must be a number {bounds}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Window(Layer):
    """A layer that slides a window over its input. Only a fully connected layer's can be oblong."""

    kernel: int
    stride: int
    padding: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_whole(kernel=self.kernel, stride=self.stride)
        self._require_whole(least=0, padding=self.padding)

    @property
    def kernel_shape(self) -> tuple[int, int]:
        """The window's taps, as rows and columns."""
        return self.kernel, self.kernel

    @property
    def extent(self) -> int:
        """The inputs from the first to the last that a window covers, along its longer axis."""
        return self.kernel

    @property
    def total_padding(self) -> int:
        """The padding at both ends of an axis together."""
        return 2 * self.padding

    def window_on(self, shape: Shape) -> tuple[int, int, int]:
        return self.extent, self.stride, self.padding

    def output_side(self, side: int) -> int:
        """Return the output's height or width, given the input's."""
        return (side + self.total_padding - self.extent) // self.stride + 1

    def smallest_input(self, output_side: int) -> int:
        """Return the shortest input side that gives this output side."""
        return max(1, (output_side - 1) * self.stride + self.extent - self.total_padding)

    def smallest_sides(self, height: int, width: int) -> tuple[int, int]:
        """Return the least height and width of an input that gives an output of these."""
        return self.smallest_input(height), self.smallest_input(width)

    def output(self, shape: Shape) -> Shape:
        return Shape(shape.channels, self.output_side(shape.height), self.output_side(shape.width))


@dataclass(frozen=True, kw_only=True, repr=False)
class Conv(Window):
    """A convolution. Its weight is (channels, inputs / groups, kernel, kernel)."""

    channels: int
    kernel: int = 3
    stride: int = 1
    padding: int = 1
    groups: int = 1
    """The channels are split into this many groups, and each filter sees only its own."""
    bias: bool = field(default=True, metadata=OPTIONAL)
    dilation: int = field(default=1, metadata=OPTIONAL)
    """The distance between the inputs that neighbouring weights meet."""
    padding_mode: str = field(default="zeros", metadata=OPTIONAL)
    extra_padding: int = field(default=0, metadata=OPTIONAL)
    """More padding at the right and the bottom alone, as "same" needs with an even kernel or a stride."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_whole(channels=self.channels, groups=self.groups, dilation=self.dilation)
        self._require_whole(least=0, extra_padding=self.extra_padding)
        if not isinstance(self.bias, bool):
            raise VGGError(f"{self.name}: bias must be true or false, not {self.bias!r}")
        if self.padding_mode not in PADDING_MODES:
            raise VGGError(f"{self.name}: padding_mode is one of {', '.join(PADDING_MODES)}, not {self.padding_mode!r}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.settings.items())})"

    @property
    def extent(self) -> int:
        return self.dilation * (max(self.kernel_shape) - 1) + 1

    @property
    def total_padding(self) -> int:
        return 2 * self.padding + self.extra_padding

    @property
    def has_plain_window(self) -> bool:
        """Whether it is square, with no dilation and the same padding of zeros on all sides."""
        return not is_oblong(self) and (self.dilation, self.padding_mode, self.extra_padding) == (1, "zeros", 0)

    def padded_to_same(self, side: int = 1) -> Self:
        """Return it with the padding that Keras and PyTorch call "same". A stride makes it depend on the side.

        >>> Conv("conv", channels=8, kernel=4).padded_to_same()
        Conv(name='conv', kernel=4, stride=1, padding=1, channels=8, groups=1, extra_padding=1)
        """
        total = max(0, self.extent - (side % self.stride or self.stride))
        return replace(self, padding=total // 2, extra_padding=total % 2)

    def smallest_input(self, output_side: int) -> int:
        reflected = self.padding + self.extra_padding if self.padding_mode == "reflect" else 0
        return max(super().smallest_input(output_side), reflected + 1)

    def output(self, shape: Shape) -> Shape:
        return super().output(shape)._replace(channels=self.channels)

    def parameters(self, inputs: int) -> dict[str, tuple[int, ...]]:
        if inputs % self.groups or self.channels % self.groups:
            raise VGGError(
                f"{self.name}: {self.groups} groups must divide both its {inputs} input "
                f"and its {self.channels} output channels"
            )
        weight = {"weight": (self.channels, inputs // self.groups, *self.kernel_shape)}
        return {**weight, "bias": (self.channels,)} if self.bias else {**weight}


@dataclass(frozen=True, kw_only=True, repr=False)
class FullyConnected(Conv):
    """A layer of the head. As in the paper's dense test it is a convolution, so a larger image gives a map."""

    kernel: int = 1
    padding: int = 0
    kernel_width: int | None = field(default=None, metadata=OPTIONAL)
    """The columns of an oblong kernel, whose rows are `kernel`. It is None for a square one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kernel_width is None:
            return
        self._require_whole(kernel_width=self.kernel_width)
        if self.kernel_width == self.kernel:  # so that equal layers compare equal
            object.__setattr__(self, "kernel_width", None)
        elif self.total_padding or (self.stride, self.dilation, self.groups) != (1, 1, 1):
            raise VGGError(f"{self.name}: an oblong kernel takes no padding, stride, dilation or groups")

    @property
    def kernel_shape(self) -> tuple[int, int]:
        return self.kernel, self.kernel_width or self.kernel

    def smallest_sides(self, height: int, width: int) -> tuple[int, int]:
        if not self.kernel_width:
            return super().smallest_sides(height, width)
        return height + self.kernel - 1, width + self.kernel_width - 1

    def output(self, shape: Shape) -> Shape:
        if not self.kernel_width:
            return super().output(shape)
        return Shape(self.channels, shape.height - self.kernel + 1, shape.width - self.kernel_width + 1)


@dataclass(frozen=True, kw_only=True, repr=False)
class BranchedConv(Conv):
    """RepVGG's layer in training: the sum of its filters' output, that of 1x1 filters, and the input if it fits.

    Each of the three has its own batch norm, and the filters have no bias.
    """

    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_number(epsilon=self.epsilon)
        if not (self.has_plain_window and self.bias):
            raise VGGError(f"{self.name}: branches cannot set bias, dilation, padding_mode or extra_padding")
        if self.kernel != 2 * self.padding + 1:
            raise VGGError(f"{self.name}: branches line up only with an odd kernel, and padding of half of it")

    @property
    def fused(self) -> Conv:
        """The plain convolution that the branches fuse into."""
        return Conv(**{one.name: getattr(self, one.name) for one in fields(Conv)})

    def branches(self, inputs: int) -> dict[str, int]:
        """Return each branch's kernel size, which is 0 for the identity."""
        keeps_shape = self.stride == 1 and inputs == self.channels
        return {"full": self.kernel, "point": 1} | ({"identity": 0} if keeps_shape else {})

    def parameters(self, inputs: int) -> dict[str, tuple[int, ...]]:
        channel_axes = super().parameters(inputs)["weight"][:2]
        kernels = {branch: kernel for branch, kernel in self.branches(inputs).items() if kernel}
        filters = {f"{branch}.conv.weight": (*channel_axes, kernel, kernel) for branch, kernel in kernels.items()}
        return filters | self._in_each_branch(inputs, BatchNorm("norm").parameters(self.channels))

    def statistics(self, inputs: int) -> dict[str, tuple[int, ...]]:
        return self._in_each_branch(inputs, BatchNorm("norm").statistics(self.channels))

    def _in_each_branch(self, inputs: int, norm: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
        return {f"{branch}.norm.{role}": shape for branch in self.branches(inputs) for role, shape in norm.items()}


@dataclass(frozen=True, kw_only=True)
class Pool(Window):
    """A pooling layer, which reduces each window of each channel to one value."""

    kernel: int = 2
    stride: int = 2
    padding: int = 0
    round_up: bool = False
    """Whether a last window may hang over the edge, as in Caffe."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.padding > self.kernel // 2:
            raise VGGError(f"{self.name}: padding must be at most half the kernel, not {self.padding}")
        if not isinstance(self.round_up, bool):
            raise VGGError(f"{self.name}: round_up must be true or false, not {self.round_up!r}")

    @property
    def halves(self) -> bool:
        """Whether it is VGG's own window: 2x2, with a stride of 2 and no padding."""
        return (self.kernel, self.stride, self.padding) == (2, 2, 0)

    def output_side(self, side: int) -> int:
        if not self.round_up:
            return super().output_side(side)
        starting_inside = (side + self.padding - 1) // self.stride + 1
        return min(super().output_side(side + self.stride - 1), starting_inside)

    def smallest_input(self, output_side: int) -> int:
        whole_windows = super().smallest_input(output_side)
        if not self.round_up:
            return whole_windows
        return max(1, whole_windows - self.stride + 1, (output_side - 1) * self.stride - self.padding + 1)


@dataclass(frozen=True, kw_only=True)
class MaxPool(Pool):
    """The maximum of each window."""


@dataclass(frozen=True, kw_only=True)
class AveragePool(Pool):
    """The mean of each window, in which padding counts as zeros."""


@dataclass(frozen=True, kw_only=True)
class L2Pool(Pool):
    """The root of the mean square under a Hann window, which does not alias (Ding et al., arXiv 2004.07728)."""

    kernel: int = 3
    padding: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.round_up:
            raise VGGError(f"{self.name}: an L2 pool cannot round up")

    @property
    def window(self) -> list[list[float]]:
        """The Hann window's weights as (kernel, kernel). They add up to 1."""
        hann = [sin(pi * i / (self.kernel + 1)) ** 2 * 2 / (self.kernel + 1) for i in range(1, self.kernel + 1)]
        return [[row * column for column in hann] for row in hann]


@dataclass(frozen=True)
class GlobalPool(Layer):
    """Each channel's mean over a map of any size."""

    def window_on(self, shape: Shape) -> tuple[int, int, int]:
        return max(shape.height, shape.width), 1, 0

    def output(self, shape: Shape) -> Shape:
        return Shape(shape.channels, 1, 1)


@dataclass(frozen=True)
class GlobalMaxPool(GlobalPool):
    """Each channel's maximum over a map of any size."""


@dataclass(frozen=True)
class ReLU(Layer):
    """max(x, 0)."""


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Layer):
    """Batch normalisation, with a trained scale and shift and running statistics for each channel."""

    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_number(epsilon=self.epsilon)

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
        self._require_whole(size=self.size)
        self._require_number(k=self.k, alpha=self.alpha, beta=self.beta)


@dataclass(frozen=True, kw_only=True)
class Dropout(Layer):
    """Dropout, which zeroes a fraction `rate` of the values in training and does nothing in eval mode."""

    rate: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_number(maximum=1, rate=self.rate)


KINDS: dict[str, type[Layer]] = {
    "conv": Conv,
    "branched_conv": BranchedConv,
    "fc": FullyConnected,
    "max_pool": MaxPool,
    "average_pool": AveragePool,
    "l2_pool": L2Pool,
    "global_average_pool": GlobalPool,
    "global_max_pool": GlobalMaxPool,
    "relu": ReLU,
    "batch_norm": BatchNorm,
    "lrn": LRN,
    "dropout": Dropout,
}
"""The layer types, by their "kind" in JSON."""
KIND_NAMES = {kind: name for name, kind in KINDS.items()}
NAME_PREFIXES = {FullyConnected: "fc", Conv: "conv", ReLU: "relu", BatchNorm: "bn", LRN: "lrn", Dropout: "drop"}
NAME_PREFIXES |= {Pool: "pool", GlobalPool: "pool"}


def is_oblong(layer: Layer) -> bool:
    """Return whether a layer has an oblong kernel."""
    return isinstance(layer, FullyConnected) and layer.kernel_width is not None


def check_square_kernels(layers: Iterable[Layer], purpose: str) -> None:
    """Refuse an oblong kernel, for a `purpose` that takes every window to be square."""
    if layer := next(filter(is_oblong, layers), None):
        raise VGGError(f"{purpose} needs square kernels, and that of {layer.name} is oblong")


def layer_name(kind: type[Layer], *place: int) -> str:
    """Return the paper's name for a layer, from its block's number and any position in that block.

    >>> layer_name(Conv, 3, 2), layer_name(MaxPool, 3), layer_name(FullyConnected, 6)
    ('conv3_2', 'pool3', 'fc6')
    """
    prefix = next(NAME_PREFIXES[base] for base in kind.__mro__ if base in NAME_PREFIXES)
    return prefix + "_".join(map(str, place))
