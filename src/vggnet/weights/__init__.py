"""Models by name and by file."""

import os
from pathlib import Path

from vggnet.architecture import canonical_name
from vggnet.errors import VGGError
from vggnet.weights import own_format, pretrained
from vggnet.weights.model import Convention, Floats, Label, Model

__all__ = ["Convention", "Floats", "Label", "Model", "Source", "open_model", "own_format"]

Source = str | os.PathLike[str]


def open_model(source: Source) -> Model:
    """Pretrained weights by name, or a saved model. No tensor is read until it is used."""
    if isinstance(source, str) and (name := canonical_name(source)):
        return pretrained.read(name)
    path = Path(source).expanduser()
    if not path.exists():
        raise VGGError(f"{source} is neither a file nor a pretrained model: choose from {', '.join(pretrained.NAMES)}")
    if path.is_dir():
        raise VGGError(f"{source} is a folder: give a model file, such as {path / 'model.safetensors'}")
    return own_format.read(path)
