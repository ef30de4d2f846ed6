"""Groups layers into stages that one kernel can run in one pass."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from vggnet.architecture import LRN, BatchNorm, Conv, Dropout, Layer, MaxPool, ReLU, Shape


@dataclass(frozen=True)
class Stage:
    """Any of these layers, in this order. With none it is a copy."""

    name: str
    """The last layer in it, whose output it gives."""
    conv: Conv | None = None
    norm: BatchNorm | None = None
    relu: ReLU | None = None
    lrn: LRN | None = None
    pool: MaxPool | None = None

    def output(self, shape: Shape) -> Shape:
        for layer in (self.conv, self.pool):
            shape = layer.output(shape) if layer else shape
        return shape


_ORDER: dict[str, type[Layer]] = {"conv": Conv, "norm": BatchNorm, "relu": ReLU, "lrn": LRN, "pool": MaxPool}


def fuse(layers: Sequence[Layer], wanted: Collection[str]) -> list[Stage]:
    """The fewest stages such that each `wanted` layer ends one."""
    stages: list[Stage] = []
    reached = len(_ORDER)
    for layer in layers:
        if isinstance(layer, Dropout):
            if not stages or stages[-1].name in wanted:
                stages.append(Stage(layer.name))
                reached = -1
            stages[-1] = replace(stages[-1], name=layer.name)
            continue
        rank, field = next((i, field) for i, (field, kind) in enumerate(_ORDER.items()) if isinstance(layer, kind))
        if rank <= reached or stages[-1].name in wanted:
            stages.append(Stage(layer.name))
        stages[-1], reached = replace(stages[-1], name=layer.name, **{field: layer}), rank  # type: ignore[arg-type]
    return stages
