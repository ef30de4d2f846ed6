"""Plans a call: which layers run, and how they are grouped into stages that one kernel each can take.

A convolution takes its batch norm, ReLU and max-pool into its stage, unless the caller has asked for a layer in between
or the back end's `fuses_pool` declines. RepVGG's branches never get here: they are fused when the snapshot is taken.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate

from vggnet.architecture import (
    LRN,
    Architecture,
    AveragePool,
    BatchNorm,
    Conv,
    Dropout,
    GlobalMaxPool,
    GlobalPool,
    Layer,
    MaxPool,
    Pool,
    ReLU,
    Shape,
)
from vggnet.errors import VGGError
from vggnet.weights import Convention

MAX_POOL_KERNEL = 16
"""The widest max-pool that has a gradient, since the tape gives a winner's place in its window one byte."""
MAX_PLANS = 256

type FusesPool = Callable[[Conv, MaxPool, bool], bool]
"""Whether a back end runs this pool inside this convolution, given whether the call needs a gradient."""


@dataclass(frozen=True)
class Stage:
    """Layers that run in one pass: any of convolution, batch norm, ReLU and pool, in that order; or LRN alone.

    A stage with no layer is a copy.
    """

    name: str
    """The last layer in it, whose output it gives."""
    conv: Conv | None = None
    norm: BatchNorm | None = None
    relu: ReLU | None = None
    pool: Pool | GlobalPool | None = None
    lrn: LRN | None = None

    def output(self, shape: Shape) -> Shape:
        for layer in (self.conv, self.pool):
            shape = layer.output(shape) if layer else shape
        return shape


@dataclass(frozen=True, eq=False)
class Plan:
    """The stages of one call, from an input of one shape to the layers that the caller wants."""

    stages: tuple[Stage, ...]
    shapes: tuple[Shape, ...]
    """One image's input to each stage, and then the last output."""
    outputs: tuple[str, ...]
    """The layers that the caller wants, in the order of the stages."""
    convention: Convention | None
    """How to normalise the input, or None if it is a feature map."""
    needs_grad: bool
    """Whether the forward pass keeps a tape for the backward pass."""

    def output_shapes(self) -> list[tuple[Stage, Shape]]:
        """Return each stage that gives one of the outputs, with that output's shape."""
        pairs = zip(self.stages, self.shapes[1:], strict=True)
        return [(stage, shape) for stage, shape in pairs if stage.name in self.outputs]


class PlanCache:
    """Plans one model's calls. The same call gets the same object, so a back end can key its own caches by the plan."""

    def __init__(self, architecture: Architecture, convention: Convention, fuses_pool: FusesPool) -> None:
        self._make = partial(_make_plan, architecture, convention, fuses_pool)
        self._cached = lru_cache(MAX_PLANS)(self._make)

    def __call__(self, shape: tuple[int, ...], names: tuple[str, ...], after: str | None, needs_grad: bool) -> Plan:
        is_symbolic = not all(isinstance(side, int) for side in shape)  # as torch.compile's are, which have no hash
        return (self._make if is_symbolic else self._cached)(shape, names, after, needs_grad)


def check_supported(layers: Iterable[Layer], needs_grad: bool = False) -> None:
    """Refuse a layer that the engine cannot run."""
    for layer in layers:
        if isinstance(layer, AveragePool) and layer.round_up:
            raise VGGError(
                f"the engine cannot run {layer.name}, an average pool that rounds up: use the PyTorch module, unfrozen"
            )
        if isinstance(layer, Conv) and layer.dilation > 1 < layer.stride:
            raise VGGError(
                f"the engine cannot run {layer.name}, with both dilation and a stride: use the module, unfrozen"
            )
        if needs_grad and isinstance(layer, MaxPool) and layer.kernel > MAX_POOL_KERNEL:
            raise VGGError(f"the engine has no gradient for {layer.name}'s wide window: use the module, unfrozen")


def group[T](items: Iterable[T], can_join: Callable[[Sequence[T], T], bool]) -> list[list[T]]:
    """Split layers or modules into consecutive groups. Each item joins the group before it if it can.

    >>> group([1, 2, 3, 7, 8], lambda before, item: item == before[-1] + 1)
    [[1, 2, 3], [7, 8]]
    """
    groups: list[list[T]] = []
    for item in items:
        if groups and can_join(groups[-1], item):
            groups[-1].append(item)
        else:
            groups.append([item])
    return groups


def _make_plan(
    architecture: Architecture,
    convention: Convention,
    fuses_pool: FusesPool,
    shape: tuple[int, ...],
    names: tuple[str, ...],
    after: str | None,
    needs_grad: bool,
) -> Plan:
    layers = architecture.layers_between(shape, names, after)
    check_supported(layers, needs_grad)
    can_join = partial(_can_join, names, lambda conv, pool: fuses_pool(conv, pool, needs_grad))
    stages = tuple(map(_stage, group(layers, can_join)))
    shapes = tuple(accumulate(stages, lambda shape, stage: stage.output(shape), initial=Shape(*shape[1:])))
    for stage, (_, *sides) in zip(stages, shapes, strict=False):
        if needs_grad and isinstance(stage.pool, GlobalMaxPool):
            check_supported([MaxPool(stage.pool.name, kernel=max(sides))], needs_grad)
    outputs = tuple(stage.name for stage in stages if stage.name in names)
    return Plan(stages, shapes, outputs, convention if after is None else None, needs_grad)


def _can_join(
    outputs: Collection[str], fuses_pool: Callable[[Conv, MaxPool], bool], before: Sequence[Layer], layer: Layer
) -> bool:
    stage = _stage(before)
    if stage.name in outputs:
        return False
    match layer:
        case BatchNorm():
            return not (stage.norm or stage.relu or stage.pool or stage.lrn)
        case ReLU():
            return not (stage.pool or stage.lrn)
        case MaxPool():
            return stage.conv is not None and not stage.pool and fuses_pool(stage.conv, layer)
    return isinstance(layer, Dropout)


def _stage(layers: Sequence[Layer]) -> Stage:
    stage = Stage(layers[-1].name)
    for layer in layers:
        match layer:
            case Conv():
                stage = replace(stage, conv=layer)
            case BatchNorm():
                stage = replace(stage, norm=layer)
            case ReLU():
                stage = replace(stage, relu=layer)
            case Pool() | GlobalPool():
                stage = replace(stage, pool=layer)
            case LRN():
                stage = replace(stage, lrn=layer)
            case Dropout():
                pass  # which does nothing in eval mode
            case _:
                raise NotImplementedError(layer)
    return stage
