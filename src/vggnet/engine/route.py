"""What one call runs: the stages from an input of some shape to the layers that are wanted."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from vggnet.architecture import Architecture, MaxPool, Shape
from vggnet.engine.cpu.packing import absorbs
from vggnet.engine.stages import Stage, fuse
from vggnet.errors import VGGError
from vggnet.weights import Convention

WIDEST_RECORDED_POOL = 16
"""A winner's place in its window takes one byte."""


@dataclass(frozen=True, eq=False)
class Route:
    stages: tuple[Stage, ...]
    shapes: tuple[Shape, ...]
    """One image's input to each stage, and then the last output."""
    wanted: tuple[str, ...]
    """In the order of the stages."""
    convention: Convention | None
    """None unless the input is pictures."""
    records: bool
    """Whether it keeps a tape for the backward pass."""

    @classmethod
    def find(
        cls,
        architecture: Architecture,
        convention: Convention,
        shape: tuple[int, ...],
        names: tuple[str, ...],
        after: str | None,
        records: bool,
    ) -> Self:
        layers = architecture.route(shape, names, after)
        for layer in layers:
            if records and isinstance(layer, MaxPool) and layer.kernel > WIDEST_RECORDED_POOL:
                raise VGGError(f"the engine has no gradient for {layer.name}'s wide window: use the module, unfrozen")
        # Telling a pool's ties takes all of a pixel's channels, which a convolution's task does not have.
        stages = tuple(fuse(layers, names, lambda conv, pool: not records and absorbs(conv, pool)))
        shapes = tuple(accumulate(stages, lambda shape, stage: stage.output(shape), initial=Shape(*shape[1:])))
        wanted = tuple(stage.name for stage in stages if stage.name in names)
        return cls(stages, shapes, wanted, convention if after is None else None, records)

    def outputs(self) -> list[tuple[Stage, Shape]]:
        """Each wanted stage, with the shape that it gives."""
        return [pair for pair in zip(self.stages, self.shapes[1:], strict=True) if pair[0].name in self.wanted]
