"""What one call runs: the stages from an input of some shape to the layers that are wanted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate

from vggnet.architecture import Architecture, Conv, MaxPool, Shape
from vggnet.engine.stages import Stage, fuse
from vggnet.errors import VGGError
from vggnet.weights import Convention

WIDEST_RECORDED_POOL = 16
"""A winner's place in its window takes one byte."""
MOST_ROUTES = 256

Absorbs = Callable[[Conv, MaxPool, bool], bool]
"""Whether a back end's convolution takes this pool with it, on a route that records or one that does not."""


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

    def outputs(self) -> list[tuple[Stage, Shape]]:
        """Each wanted stage, with the shape that it gives."""
        return [pair for pair in zip(self.stages, self.shapes[1:], strict=True) if pair[0].name in self.wanted]


class Router:
    """Finds one model's routes. It gives the same one for the same call, so a route can be the key to a plan."""

    def __init__(self, architecture: Architecture, convention: Convention, absorbs: Absorbs) -> None:
        self._find = partial(_find, architecture, convention, absorbs)
        self._known = lru_cache(MOST_ROUTES)(self._find)

    def __call__(self, shape: tuple[int, ...], names: tuple[str, ...], after: str | None, records: bool) -> Route:
        is_symbolic = not all(isinstance(side, int) for side in shape)  # as torch.compile's are, which have no hash
        return (self._find if is_symbolic else self._known)(shape, names, after, records)


def _find(
    architecture: Architecture,
    convention: Convention,
    absorbs: Absorbs,
    shape: tuple[int, ...],
    names: tuple[str, ...],
    after: str | None,
    records: bool,
) -> Route:
    layers = architecture.route(shape, names, after)
    for layer in layers:
        if records and isinstance(layer, MaxPool) and layer.kernel > WIDEST_RECORDED_POOL:
            raise VGGError(f"the engine has no gradient for {layer.name}'s wide window: use the module, unfrozen")
    stages = tuple(fuse(layers, names, lambda conv, pool: absorbs(conv, pool, records)))
    shapes = tuple(accumulate(stages, lambda shape, stage: stage.output(shape), initial=Shape(*shape[1:])))
    wanted = tuple(stage.name for stage in stages if stage.name in names)
    return Route(stages, shapes, wanted, convention if after is None else None, records)
