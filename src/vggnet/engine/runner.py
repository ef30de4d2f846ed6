"""The calls that the engine offers: named activations, the score map and scores."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from vggnet import threads as threading
from vggnet.architecture import Conv, Shape
from vggnet.engine.cpu.packing import aligned, pack, unpack
from vggnet.engine.stages import fuse
from vggnet.weights import Floats, Model

if TYPE_CHECKING:
    from vggnet.engine.cpu.program import Program

PIXELS_AT_ONCE = 32 * 224 * 224


class Engine:
    def __init__(self, model: Model) -> None:
        self.architecture, self.convention, self.labels = model.architecture, model.convention, model.labels
        self._convs = {f"{layer.name}.weight": layer for layer in self.architecture.layers if isinstance(layer, Conv)}
        self._tensors = {
            key: pack(self._convs[key], tensor) if key in self._convs else tensor.copy()
            for key, tensor in model.tensors.items()
        }
        self._programs = {}

    def activations(self, x: Floats, names: Iterable[str], after: str | None = None, threads: int | None = None) -> dict[str, Floats]:
        from vggnet.engine.cpu.planner import Planner, padded_channels
        names = tuple(names)
        stages = fuse(self.architecture.route(x.shape, names, after), names)
        shape, shapes, outputs = Shape(*x.shape[1:]), {}, {}
        for stage in stages:
            shape = stage.output(shape)
            if stage.name in names:
                shapes[stage.name] = shape
                outputs[stage.name] = aligned(len(x), shape.height, shape.width, padded_channels(stage, shape.channels))
        key = x.shape, x.strides, names, after, threads
        if key not in self._programs:
            self._programs[key] = Planner(self._tensors, threading.count(threads)).plan(x, None if after else self.convention, stages, shapes)
        self._programs[key].run([x, *outputs.values()])
        return {name: outputs[name][..., : shapes[name].channels].transpose(0, 3, 1, 2) for name in names}
