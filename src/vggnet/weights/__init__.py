"""A `Model` is an architecture with its weights. `open_model` gets one by name (`hub`) or from a file (`formats`)."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Protocol, runtime_checkable

from vggnet.architecture import Architecture, canonical_name, resolve
from vggnet.errors import VGGError
from vggnet.utils.files import WEIGHT_FORMATS
from vggnet.weights import conventions, hub
from vggnet.weights.formats import detect
from vggnet.weights.model import Convention, Floats, Label, Model
from vggnet.weights.task import Task

__all__ = ["Convention", "Floats", "HoldsModel", "Label", "Model", "Source", "Task", "open_architecture", "open_model"]

Source = str | os.PathLike[str]


@runtime_checkable
class HoldsModel(Protocol):
    """A network, frozen or not."""

    def to_model(self) -> Model:
        """Return the model as it is now."""


def open_model(
    source: Source | HoldsModel,
    convention: str | None = None,
    *,
    architecture: Source | Architecture | None = None,
    labels: Source | Iterable[str] | None = None,
) -> Model:
    """Return the model for a pretrained name, a file of ours or of another library, or a network as it is now.

    `convention` names the input that the weights take, and `architecture` gives a state dict's layers. `labels` are
    the classes' names, or a text file with one on each line. Of the hub's weights, no tensor is read until it is used.

    >>> open_model("vgg16").tensors["conv1_1.weight"][0, 0, 0].astype(float).round(3).tolist()
    [-0.554, 0.143, 0.529]
    """
    stated = None if convention is None else conventions.parse(convention)
    if isinstance(source, HoldsModel):
        _refuse_architecture(architecture, "the network")
        model = conventions.check_agrees(source.to_model(), stated, "the network")
    elif isinstance(source, str) and (name := canonical_name(source)):
        _refuse_architecture(architecture, source)
        model = conventions.check_agrees(hub.read(name), stated, source)
    else:
        model = detect.read(_file_path(source), stated, architecture=_resolved(architecture))
    return model if labels is None else _with_labels(model, labels)


def open_architecture(
    source: Source | HoldsModel, convention: str | None = None, architecture: Source | Architecture | None = None
) -> Architecture:
    """Return the architecture of a network or a file, even one whose input convention is unknown."""
    if isinstance(source, HoldsModel):
        return source.to_model().architecture
    stated = conventions.ANY if convention is None else conventions.parse(convention)
    # The mapping ends with this call.
    return detect.read(_file_path(source), stated, mapped=True, architecture=_resolved(architecture)).architecture


def _resolved(architecture: Source | Architecture | None) -> Architecture | None:
    return None if architecture is None else resolve(architecture)


def _refuse_architecture(architecture: object, subject: str) -> None:
    if architecture is not None:
        raise VGGError(f"{subject} has its own layers, and {detect.ONLY_STATE_DICTS}")


def _with_labels(model: Model, labels: Source | Iterable[str]) -> Model:
    """Return the model with these names for its classes, in the order of its scores."""
    if not model.architecture.head:
        raise VGGError(f"this {model.architecture.name} is a trunk, and has no classes to name")
    names = _read_lines(Path(labels).expanduser()) if isinstance(labels, str | os.PathLike) else list(map(str, labels))
    if len(names) != model.architecture.class_count:
        raise VGGError(f"there are {len(names)} labels for {model.architecture.class_count} classes")
    return replace(model, labels=tuple(map(Label, names)), task=model.task.renamed(model.names, names))


def _read_lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise VGGError(
            f"cannot read the labels in {path} ({cause}): give a text file with a name on each line"
        ) from error


def _file_path(source: Source) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise VGGError(f"a model is a name, a file or one of vggnet's networks, not {type(source).__name__}")
    path = Path(source).expanduser()
    if not path.exists():
        if path.suffix.lower() in WEIGHT_FORMATS:
            is_training = path.with_name("checkpoint.safetensors").exists()
            fix = "its run is unfinished, so repeat vgg train to resume it" if is_training else "check the path"
            raise VGGError(f"there is no file {source}: {fix}")
        raise VGGError(f"{source} is neither a file nor a pretrained model: choose from {', '.join(hub.NAMES)}")
    if path.is_dir():
        raise VGGError(f"{source} is a folder: give a model file, such as {path / 'model.safetensors'}")
    return path
