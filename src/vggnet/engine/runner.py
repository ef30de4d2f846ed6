"""The calls that the engine offers: scores, the score map and named activations."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from math import ceil
from typing import TYPE_CHECKING, Any

import numpy as np

from vggnet.architecture import Conv, Shape
from vggnet.engine.cpu.packing import absorbs, aligned, pack, padded_channels, unpack
from vggnet.engine.stages import fuse
from vggnet.errors import VGGError
from vggnet.threads import in_parallel, thread_count
from vggnet.weights import Floats, Model

if TYPE_CHECKING:
    from vggnet.engine.cpu.program import Program

# A longer batch runs in parts, so that the workspace does not grow with it.
MOST_VALUES_AT_ONCE = 32 * 3 * 224 * 224
MOST_IMAGES_AT_ONCE = 256
FEWEST_IMAGES_FOR_A_TEAM = 16
"""A long batch goes to two teams of threads, which share no maps: up to 12% quicker where cores share no cache."""


class Engine:
    """A private copy of a model's weights, run by our kernels. Any number of threads may call it at once.

    Inputs are (N, 3, H, W) float32 arrays of RGB in [0, 1], with any strides.
    """

    def __init__(self, model: Model) -> None:
        self.architecture, self.convention, self.labels = model.architecture, model.convention, model.labels
        self.protocol = model.protocol
        fuse(self.architecture.layers, (), absorbs)  # refuses what no kernel can run
        self._convs = {f"{layer.name}.weight": layer for layer in self.architecture.layers if isinstance(layer, Conv)}
        keys = sorted(self._convs, key=lambda key: -model.tensors[key].size)
        packing = [partial(pack, self._convs[key], model.tensors[key]) for key in keys]
        # Loading the kernels holds the interpreter's lock and packing does not, so the two overlap.
        calls: list[Callable[[], Any]] = [_load_kernels, *packing]
        self._tensors: dict[str, Floats] = dict(zip(keys, in_parallel(calls, thread_count(None))[1:], strict=True))
        self._tensors |= {key: tensor.copy() for key, tensor in model.tensors.items() if key not in self._convs}
        self._plan = lru_cache(maxsize=32)(partial(_plan, self._tensors))

    def scores(self, x: Floats, *, threads: int | None = None) -> Floats:
        """(N, classes) before softmax: the score map's mean."""
        scores: Floats = self.score_map(x, threads=threads).mean(axis=(2, 3))
        return scores

    def score_map(self, x: Floats, *, threads: int | None = None) -> Floats:
        name = self.architecture.score_layer
        return self.activations(x, [name], threads=threads)[name]

    def activations(
        self, x: Floats, names: Iterable[str], *, after: str | None = None, threads: int | None = None
    ) -> dict[str, Floats]:
        """The named layers' outputs as (N, C, H, W), stored channels last. With `after`, `x` is that layer's output."""
        names = tuple(names)
        stages = tuple(fuse(self.architecture.route(x.shape, names, after), names, absorbs))
        if x.dtype != np.float32:
            raise VGGError(f"the engine takes float32, not {x.dtype}")
        if not x.flags.aligned or min(x.strides) < 0:
            x = x.copy()

        shape, buffers, results = Shape(*x.shape[1:]), [], {}
        for stage in stages:
            shape = stage.output(shape)
            if stage.name in names:
                buffers.append(aligned(len(x), shape.height, shape.width, padded_channels(stage.conv, shape.channels)))
                results[stage.name] = buffers[-1][..., : shape.channels].transpose(0, 3, 1, 2)

        convention = self.convention if after is None else None
        parts, teams, team_size = _divide(x, thread_count(threads))
        runs = []
        for arguments in zip(*(np.array_split(array, parts) for array in (x, *buffers)), strict=True):
            if len(arguments[0]):
                program = self._plan(team_size, arguments[0].shape, x.strides, convention, stages, names)
                runs.append(partial(program.run, arguments))
        in_parallel(runs, teams)
        return {name: results[name] for name in names}

    def to_model(self) -> Model:
        tensors = {
            key: unpack(self._convs[key], tensor) if key in self._convs else tensor.copy()
            for key, tensor in self._tensors.items()
        }
        return Model(self.architecture, tensors, self.convention, self.labels, self.protocol)

    def fingerprint(self) -> str:
        """A hash of everything in the model that decides a result."""
        digest = hashlib.sha256(repr((self.architecture, self.convention, self.labels)).encode())
        for key in sorted(self._tensors):
            digest.update(self._tensors[key].data)
        return digest.hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.to_model(),)  # the packing suits only this processor


def _divide(x: Floats, threads: int) -> tuple[int, int, int]:
    """How many parts the batch runs in, how many of them at once, and on how many threads each."""
    at_once = max(1, min(MOST_IMAGES_AT_ONCE, MOST_VALUES_AT_ONCE * len(x) // max(1, x.size)))
    teams = 2 if threads % 2 == 0 and min(at_once, len(x) // 2) >= FEWEST_IMAGES_FOR_A_TEAM else 1
    return teams * max(1, ceil(len(x) / (teams * at_once))), teams, threads // teams


def _load_kernels() -> None:
    from vggnet.engine.cpu.compiler import compiled

    compiled()


def _plan(tensors: Mapping[str, Floats], threads: int, *task: Any) -> "Program":
    from vggnet.engine.cpu.planner import Planner

    return Planner(tensors, threads).plan(*task)
