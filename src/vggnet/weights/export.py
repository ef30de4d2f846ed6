"""Writing a model in the format that the file's extension names."""

import os
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from vggnet.architecture import Architecture
from vggnet.errors import VGGError
from vggnet.utils.files import check_suffix, check_writable
from vggnet.weights import HoldsModel, Model, Source, open_model
from vggnet.weights.task import Thresholds, parse_thresholds

STATE_DICTS = ".pth", ".pt"
WRITERS = {".onnx": "onnx", **dict.fromkeys(STATE_DICTS, "pytorch.torchvision"), ".safetensors": "native"}
"""For each extension, the module in `formats` with its `write`. It is imported only when it is used."""
OPTION_FORMATS = {"end_to_end": (".onnx",), "keep_normalisation": STATE_DICTS, "threshold": (".onnx", ".safetensors")}
"""The extensions for each option that not every format has."""


def export(
    model: Source | HoldsModel,
    out: str | os.PathLike[str],
    *,
    convention: str | None = None,
    architecture: Source | Architecture | None = None,
    labels: Source | Iterable[str] | None = None,
    thresholds: Thresholds | None = None,
    float16: bool = False,
    end_to_end: bool = False,
    keep_normalisation: bool = False,
    overwrite: bool = False,
) -> Model:
    """Export a model as ONNX, a torchvision state dict or safetensors.

    `model` is a pretrained name, a file or a network. The extension of `out` chooses the format: .onnx, .pth, .pt or
    .safetensors. An existing file is replaced only with `overwrite`. It returns the model that was exported.

    - `convention`, `architecture`: how to read another library's file, as for `load`.
    - `labels`: the classes' names, or a text file with one on each line.
    - `thresholds`: decision thresholds, such as `{"defect": 0.2}`, to store in place of the model's own.
    - `float16`: halves the file's size.
    - `end_to_end`: makes an ONNX graph that takes a photo of any size, and gives its probabilities or numbers.
    - `keep_normalisation`: makes a state dict that takes the returned model's `convention`, in place of torchvision's
      usual input.
    """
    path = Path(out).expanduser()
    check_suffix(path, *WRITERS)
    suffix = path.suffix.lower()
    options = {"end_to_end": end_to_end, "keep_normalisation": keep_normalisation}
    for name, value in (options | {"threshold": bool(parse_thresholds(thresholds))}).items():
        if value and suffix not in OPTION_FORMATS[name]:
            raise VGGError(f"{path} must end in {' or '.join(OPTION_FORMATS[name])} to take --{name.replace('_', '-')}")
    if path.exists() and not overwrite:
        raise VGGError(f"{path} exists: choose another name, or pass overwrite=True")
    check_writable(path)
    opened = open_model(model, convention, architecture=architecture, labels=labels)
    if thresholds is not None:
        if not opened.architecture.head:
            raise VGGError(f"this {opened.architecture.name} is a trunk, and has no classes to take a threshold")
        opened = replace(opened, task=opened.task.with_thresholds(thresholds, opened.names))
    writer = import_module(f"vggnet.weights.formats.{WRITERS[suffix]}")
    writer.write(opened, path, float16, **{name: True for name, value in options.items() if value})
    return opened
