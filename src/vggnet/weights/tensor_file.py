"""Safetensors files, mapped into memory so that only the tensors that get used are read."""

import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from vggnet.errors import VGGError
from vggnet.weights.model import Floats

TYPES = {"F32": "<f4", "I64": "<i8"}


def map_tensors(path: Path) -> tuple[dict[str, Floats], dict[str, str]]:
    """The file's float32 and int64 tensors and its metadata. Writing to a tensor leaves the file as it is."""
    try:
        with path.open("rb") as file, safe_open(path, "numpy"):  # the library checks the header, but it copies tensors
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data = np.asarray(np.memmap(file, np.uint8, "c", file.tell()))
    except OSError as error:
        raise VGGError(f"cannot read {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise VGGError(f"{path} is not a whole safetensors file ({error})") from error
    metadata = header.pop("__metadata__", None) or {}
    tensors = {
        key: data[slice(*entry["data_offsets"])].view(TYPES[entry["dtype"]]).reshape(entry["shape"])
        for key, entry in header.items()
        if entry["dtype"] in TYPES
    }
    return tensors, metadata
