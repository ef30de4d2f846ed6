"""Our own model file: safetensors, with everything but the tensors as JSON in its metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np

from vggnet.architecture import Architecture, Conv, GlobalMaxPool
from vggnet.architecture.layers import is_oblong
from vggnet.errors import VGGError
from vggnet.images.protocols import Protocol
from vggnet.weights.formats.tensor_file import narrowed, write_tensors
from vggnet.weights.model import Convention, Floats, Label, Model
from vggnet.weights.task import Task

METADATA_KEY = "vggnet"
VERSION = 5


def write(model: Model, path: Path, float16: bool = False) -> None:
    """Write a model file. Weights that are stored as `float16` are widened when it is read."""
    description: dict[str, object] = {
        "version": 5 if float16 else _version(model),
        "architecture": model.architecture.to_data(),
        "convention": asdict(model.convention),
        "labels": [[label.name, *label.aliases] for label in model.labels],
        "protocol": model.protocol and _protocol_data(model.protocol),
    }
    if model.protocol and model.protocol.inferred:  # outside the protocol, where version 1's readers pass over it
        description["inferred_protocol"] = True
    if model.task != Task():
        description["task"] = {"name": model.task.name, "thresholds": dict(model.task.thresholds)}
    write_tensors(path, narrowed(model.tensors) if float16 else model.tensors, {METADATA_KEY: json.dumps(description)})


def _version(model: Model) -> int:
    """Return the first version that can hold the model, so that older releases read all that they can."""
    architecture = model.architecture
    if model.task != Task():
        return 5
    if architecture.image_width or any(map(is_oblong, architecture.layers)):
        return 4
    if architecture.in_channels != 3 or any(
        isinstance(layer, GlobalMaxPool) or (isinstance(layer, Conv) and not (layer.has_plain_window and layer.bias))
        for layer in architecture.layers
    ):
        return 3
    return 2 if model.protocol and model.protocol.pixel_range else 1


def _protocol_data(protocol: Protocol) -> dict[str, object]:
    return {key: value for key, value in asdict(protocol).items() if key != "inferred" and value is not None}


def from_tensors(tensors: Mapping[str, Floats], metadata: Mapping[str, str]) -> Model:
    """Return the model in a safetensors file whose metadata has METADATA_KEY."""
    try:
        description = json.loads(metadata[METADATA_KEY])
        if description["version"] > VERSION:
            raise VGGError(f"it has format version {description['version']}: upgrade vggnet to read it")
        protocol = description.get("protocol")
        inferred = description.get("inferred_protocol", False)
        task = description.get("task")
        return Model(
            Architecture.from_data(description["architecture"]),
            {key: one.astype(np.float32) if one.dtype == np.float16 else one for key, one in tensors.items()},
            Convention(**{field: tuple(values) for field, values in description["convention"].items()}),
            tuple(Label(name, tuple(aliases)) for name, *aliases in description["labels"]),
            protocol and Protocol(**protocol | {"scales": tuple(protocol["scales"])}, inferred=inferred),
            Task(task["name"], tuple(task["thresholds"].items())) if task else Task(),
        )
    except VGGError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise VGGError(f"its description of the model is damaged ({error!r})") from error
