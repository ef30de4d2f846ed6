"""The safetensors container, which holds our model files, checkpoints and some state dicts."""

import json
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from vggnet.errors import VGGError
from vggnet.utils.files import replacing
from vggnet.weights.model import Floats

DTYPES = {"F32": "<f4", "I64": "<i8", "F16": "<f2", "F64": "<f8", "BF16": "<u2"}
MAX_FLOAT16_ERROR = 2**-11
"""The relative error of rounding to float16, for values within its range."""


def narrowed(tensors: Mapping[str, Floats]) -> dict[str, NDArray[Any]]:
    """Return the tensors with the filters and matrices as float16.

    The vectors are too small to save space. They stay float32, as do weights too large or too small for float16.
    """
    result: dict[str, NDArray[Any]] = dict(tensors)
    for key, tensor in result.items():
        if tensor.ndim > 1:
            with np.errstate(over="ignore"):
                half = tensor.astype(np.float16)
            if np.linalg.norm(tensor - half) <= MAX_FLOAT16_ERROR * np.linalg.norm(tensor):
                result[key] = half
    return result


def write_tensors(path: Path, tensors: Mapping[str, Floats], metadata: dict[str, str]) -> None:
    """Write a file, so that a failure leaves the old one whole.

    The library makes a temporary file of its own. In a folder named after ours, what a kill leaves can be recognised.
    """
    with replacing(path) as draft, TemporaryDirectory(prefix=draft.name, dir=draft.parent) as folder:
        written = Path(folder, draft.name)
        try:
            save_file({key: np.asarray(tensor, order="C") for key, tensor in tensors.items()}, written, metadata)
        except SafetensorError as error:
            raise OSError(str(error).rpartition("I/O error: ")[2]) from error
        written.replace(draft)


def read_tensors(path: Path, mapped: bool = False) -> tuple[dict[str, Floats], dict[str, str]]:
    """Return the file's tensors and its metadata. Writing to a tensor leaves the file as it is.

    A `mapped` tensor is read only when it is used. Map only a file that nobody rewrites: the tensors would change with
    it, or end the process if it shrank, and Windows would not let it be replaced.
    """
    try:
        with safe_open(path, "numpy"):  # the library checks the header, but its reading needs twice the memory
            pass
    except SafetensorError as error:
        raise VGGError(f"it is cut short or damaged ({error}): fetch or save it again") from error
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        metadata = header.pop("__metadata__", None) or {}
        data_start = file.tell()
        mapping = np.asarray(np.memmap(path, np.uint8, "c")) if mapped else None
        tensors = {}
        for key, entry in header.items():
            start, end = (data_start + offset for offset in entry["data_offsets"])
            file.seek(start)
            data = np.fromfile(file, np.uint8, end - start) if mapping is None else mapping[start:end]
            if len(data) < end - start:
                raise VGGError("it changed while it was being read: try again")
            tensors[key] = _decode(key, entry, data)
    return tensors, metadata


def _decode(key: str, entry: dict[str, Any], data: NDArray[np.uint8]) -> Floats:
    if entry["dtype"] not in DTYPES:
        raise VGGError(f"the tensor {key} is {entry['dtype']}, and quantised weights cannot be used")
    tensor: Floats = data.view(DTYPES[entry["dtype"]]).reshape(entry["shape"])
    return from_bfloat16(tensor) if entry["dtype"] == "BF16" else tensor


def from_bfloat16(bits: NDArray[Any]) -> Floats:
    """Widen bfloat16 values, which NumPy can only hold as 16-bit integers."""
    widened = bits.astype(np.uint32)
    widened <<= 16
    return widened.view(np.float32)
