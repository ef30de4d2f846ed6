"""Writing a model in the format that the file's extension names."""

import os
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path

from vggnet.architecture import Architecture
from vggnet.errors import VGGError
from vggnet.utils.files import check_suffix, check_writable
from vggnet.weights import HoldsModel, Model, Source, open_model

STATE_DICTS = ".pth", ".pt"
WRITERS = {".onnx": "onnx", **dict.fromkeys(STATE_DICTS, "pytorch.torchvision"), ".safetensors": "native"}
"""For each extension, the module in `formats` with its `write(model, path)`. It is imported only when it is used."""


def export(
    model: Source | HoldsModel,
    out: str | os.PathLike[str],
    *,
    convention: str | None = None,
    architecture: Source | Architecture | None = None,
    labels: Source | Iterable[str] | None = None,
    keep_normalisation: bool = False,
    overwrite: bool = False,
) -> Model:
    """Write a name's, a file's or a network's model as ONNX, as a torchvision state dict or as our own file.

    A state dict takes torchvision's usual input, unless it is to `keep_normalisation`. It then takes the `convention`
    of the model that is returned. `architecture` gives the layers of a state dict that is read, and `labels` names
    the classes.
    """
    path = Path(out).expanduser()
    check_suffix(path, *(STATE_DICTS if keep_normalisation else WRITERS))
    if path.exists() and not overwrite:
        raise VGGError(f"{path} exists: choose another name, or pass overwrite=True")
    check_writable(path)
    opened = open_model(model, convention, architecture=architecture, labels=labels)
    options = {"keep_normalisation": True} if keep_normalisation else {}
    import_module(f"vggnet.weights.formats.{WRITERS[path.suffix.lower()]}").write(opened, path, **options)
    return opened
