"""Descriptors (Appendix B of the paper): an image as one vector, for retrieval, clustering or a linear classifier."""

import os
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from vggnet import images
from vggnet.errors import PictureError, check_choice
from vggnet.images import Picture
from vggnet.tasks.ensemble import POOLINGS, Ensemble, MemberViews
from vggnet.tasks.members import InferenceOptions, Models
from vggnet.tasks.results import named_error, path_or
from vggnet.utils.display import html_table, html_text
from vggnet.utils.files import replacing
from vggnet.utils.progress import Progress, no_progress
from vggnet.utils.text import first_few, format_count
from vggnet.weights import Floats

SHOWN_VALUES = 6


class Embedding(NamedTuple):
    """The descriptors of a set of images."""

    paths: list[Any]
    """The images that could be read, one for each row of `descriptors`."""
    descriptors: Floats
    """(images, length)."""
    unreadable: list[tuple[Any, str]]
    """The images that were skipped, each with the cause."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an .npz file with the arrays `paths` and `descriptors`."""
        with replacing(Path(path).expanduser()) as draft, draft.open("wb") as file:
            np.savez(file, paths=np.array(self._names(), str), descriptors=self.descriptors)

    def __repr__(self) -> str:
        return f"<Embedding of {self._summary()}>"

    def _repr_html_(self) -> str:
        starts = (
            first_few([f"{value:.4f}" for value in row[: SHOWN_VALUES + 1]], SHOWN_VALUES) for row in self.descriptors
        )
        rows = zip(self._names(), starts, strict=True)
        return html_text(self._summary()) + html_table(("image", "descriptor"), rows, total=len(self.paths))

    def _names(self) -> list[str]:
        return [path_or(picture, f"picture {row}") for row, picture in enumerate(self.paths)]

    def _summary(self) -> str:
        skipped = f"; {len(self.unreadable):,} unreadable" if self.unreadable else ""
        return f"{format_count(len(self.paths), 'image')}, each as {self.descriptors.shape[1]:,} numbers{skipped}"


class Embedder:
    """Turns each image into an embedding vector, or descriptor.

    The output of `layer` is pooled over positions by `pool`, "mean" or "max", and averaged over views. By default the
    layer is the input to each model's output layer, such as relu7. Scales are averaged, or concatenated if `stack`.
    Several models are concatenated. `normalise` gives the result unit length.

    `model` and the `options` are as for `Classifier`, but the default protocol is "dense".

    >>> descriptors = Embedder("vgg16", layer="relu3_3", scales=[64, 96], stack=True)("examples/cat.jpg").descriptors
    >>> descriptors.shape, round(float(np.linalg.norm(descriptors)), 3), int(descriptors.argmax())
    ((1, 512), 1.0, 78)
    """

    def __init__(
        self,
        model: Models = "vgg16",
        *,
        layer: str | None = None,
        pool: str = "mean",
        stack: bool = False,
        normalise: bool = True,
        **options: Unpack[InferenceOptions],
    ) -> None:
        self._pool = check_choice("pooling", pool, POOLINGS)
        self._stack = stack
        self._normalise = normalise
        options["protocol"] = options.get("protocol") or "dense"
        self._ensemble = Ensemble(model, options, attrgetter("descriptor_layer") if layer is None else layer)
        self.members = self._ensemble.members
        self.length = sum(
            member.model.architecture.shapes()[member.layer].channels * (len(member.protocol.scales) if stack else 1)
            for member in self.members
        )

    def __call__(
        self, pictures: Picture | Iterable[Picture], *, skip_unreadable: bool = False, progress: Progress = no_progress
    ) -> Embedding:
        """Return the embeddings of images and folders.

        The result has `paths`, `descriptors` with a float32 row for each, `unreadable` and `save`. An unreadable image
        raises `PictureError`, unless `skip_unreadable`. `progress=tqdm.tqdm` shows a progress bar.
        """
        inputs = list(images.expand_folders(images.several(pictures)))
        descriptors = np.empty((len(inputs), self.length), np.float32)
        paths: list[Picture] = []
        unreadable = []
        for picture, result in progress(self._ensemble.pooled(inputs, self._pool), total=len(inputs)):
            if not isinstance(result, PictureError):
                descriptor = np.concatenate([self._describe(views) for views in result.members])
                descriptors[len(paths)] = unit_length(descriptor) if self._normalise else descriptor
                paths.append(picture)
            elif skip_unreadable:
                unreadable.append((picture, str(result)))
            else:
                raise named_error(result, picture, len(paths))
        return Embedding(paths, descriptors[: len(paths)], unreadable)

    def _describe(self, views: MemberViews[Floats]) -> Floats:
        """Return one member's part of a descriptor: (C,), or (scales * C,) if scales are stacked."""
        means = views.means()
        means = means.reshape(-1, len(views.member.protocol.scales), means.shape[-1])  # (methods, scales, C)
        descriptor: Floats = means.mean(axis=0 if self._stack else (0, 1)).ravel()
        return descriptor


def embed(
    pictures: Picture | Iterable[Picture],
    model: Models = "vgg16",
    *,
    skip_unreadable: bool = False,
    progress: Progress = no_progress,
    **options: Any,
) -> Embedding:
    """Return images' embeddings in one call. The arguments are those of `Embedder` and of its call."""
    return Embedder(model, **options)(pictures, skip_unreadable=skip_unreadable, progress=progress)


def unit_length(descriptors: Floats) -> Floats:
    """Divide each vector along the last axis by its length. A vector of zeros stays so."""
    lengths: Floats = np.linalg.norm(descriptors, axis=-1, keepdims=True)
    lengths[lengths == 0] = 1
    return descriptors / lengths
