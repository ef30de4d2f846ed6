"""torchvision's ImageNet weights, as timm publishes them on the Hugging Face hub."""

import sys
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np

from vggnet.architecture import Architecture, build
from vggnet.errors import VGGError
from vggnet.weights.model import Convention, Label, Model
from vggnet.weights.tensor_file import map_tensors

NAMES = tuple(f"vgg{depth}{suffix}" for depth in (11, 13, 16, 19) for suffix in ("", "_bn"))
FILE = "model.safetensors"
TIMM_HEAD = {"fc6": "pre_logits.fc1", "fc7": "pre_logits.fc2", "fc8": "head.fc"}


def read(name: str) -> Model:
    if name not in NAMES:
        raise VGGError(f"no weights are published for {name}: choose from {', '.join(NAMES)}, or give a model file")
    architecture, path = build(name), _fetch(f"timm/{name}.tv_in1k")
    try:
        theirs, _ = map_tensors(path)
        tensors: dict[str, Any] = {
            key: theirs[their_key].reshape(shape) if shape else np.zeros((), np.int64)  # batch norm's counter restarts
            for key, their_key, shape in _keys(architecture)
        }
    except (KeyError, ValueError) as error:
        raise VGGError(f"the downloaded weights are damaged: delete {path.resolve()} to fetch them again") from error
    return Model(architecture, tensors, Convention(), imagenet_labels())


def imagenet_labels() -> tuple[Label, ...]:
    lines = (files(__package__) / "imagenet_classes.txt").read_text("utf-8").splitlines()
    rows = (line.split("\t") for line in lines if not line.startswith("#"))
    return tuple(Label(name, (wordnet_id, *synonyms)) for wordnet_id, name, *synonyms in rows)


def _keys(architecture: Architecture) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Our key, timm's and our shape. timm numbers the trunk's layers, and they are the same as ours."""
    for key, shape in architecture.tensor_shapes.items():
        layer, role = key.split(".")
        yield key, TIMM_HEAD.get(layer, f"features.{architecture.index(layer)}") + f".{role}", shape


def _fetch(repository: str) -> Path:
    cached = huggingface_hub.try_to_load_from_cache(repository, FILE)  # a download call asks the hub every time
    if isinstance(cached, str):
        return Path(cached)
    print(f"vggnet: fetching {repository} from the Hugging Face hub, once...", file=sys.stderr, flush=True)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, FILE))
    except Exception as error:  # the hub's client passes on whatever its transports raise
        cause = str(error).strip().partition("\n")[0]
        raise VGGError(f"cannot download {repository}: {cause}") from error
