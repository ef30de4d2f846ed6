"""From pictures to their most probable classes, on the engine."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, overload

import numpy as np

from vggnet import images
from vggnet.engine import Engine
from vggnet.errors import PictureError, VGGError
from vggnet.images import Picture
from vggnet.threads import in_parallel, thread_count
from vggnet.weights import Floats, Source, open_model

BATCH = 32


class Prediction(NamedTuple):
    index: int  # type: ignore[assignment]
    label: str
    probability: float


class Classifier:
    """A pretrained model by name, or a saved one by its path.

    >>> Classifier("vgg16")("cat.jpg", top=1)
    [Prediction(index=285, label='Egyptian cat', probability=0.598...)]
    """

    def __init__(self, model: Source = "vgg16", *, threads: int | None = None) -> None:
        self._threads = thread_count(threads)
        opened = open_model(model)
        count = opened.architecture.class_count
        self.labels = tuple(label.name for label in opened.labels) or tuple(map(str, range(count)))
        self._engine = Engine(opened)

    @overload
    def __call__(self, pictures: Picture, top: int = 5) -> list[Prediction]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, pictures: Iterable[Picture], top: int = 5) -> list[list[Prediction]]: ...
    def __call__(self, pictures: Any, top: int = 5) -> Any:
        """The `top` classes of a path, a PIL image or an (H, W, C) array; for several pictures, a list of those."""
        single = isinstance(pictures, str) or not isinstance(pictures, Iterable) or getattr(pictures, "ndim", 4) != 4
        results: list[list[Prediction]] = []
        for picture, result in self.each([pictures] if single else pictures, top):
            if isinstance(result, PictureError):
                name = picture if isinstance(picture, str | os.PathLike) else f"picture {len(results)}"
                raise PictureError(f"{name}: {result}") from result
            results.append(result)
        return results[0] if single else results

    def each(
        self, pictures: Iterable[Picture], top: int = 5
    ) -> Iterator[tuple[Picture, list[Prediction] | PictureError]]:
        """Each picture with its classes, or with what is wrong with it. Memory does not grow with their number."""
        if top < 1:
            raise VGGError(f"top must be at least 1, not {top}")
        remaining = iter(pictures)
        while batch := list(islice(remaining, BATCH)):
            crops = in_parallel([partial(self._crop, picture) for picture in batch], self._threads)
            good = [crop for crop in crops if not isinstance(crop, PictureError)]
            scores = iter(
                self._engine.scores(np.stack(good).transpose(0, 3, 1, 2), threads=self._threads) if good else ()
            )
            for picture, crop in zip(batch, crops, strict=True):
                yield picture, crop if isinstance(crop, PictureError) else self._best(next(scores), top)

    def _crop(self, picture: Picture) -> Floats | PictureError:
        size = self._engine.architecture.size
        try:
            return np.divide(
                images.centre_crop(np.asarray(images.read(picture, size * 8 // 7)), size), 255, dtype=np.float32
            )
        except PictureError as error:
            return error

    def _best(self, scores: Floats, top: int) -> list[Prediction]:
        if not np.isfinite(scores).all():
            raise VGGError("the model's scores are not finite: its weights are damaged, or its training diverged")
        odds = np.exp(scores - scores.max(), dtype=float)
        best = np.argsort(-scores, kind="stable")[:top].tolist()
        return [Prediction(index, self.labels[index], float(odds[index] / odds.sum())) for index in best]
