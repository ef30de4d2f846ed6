"""Telling what a file is from its first bytes, and passing it to that format's reader."""

import re
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from zipfile import BadZipFile, ZipFile

from vggnet.architecture import Architecture
from vggnet.errors import VGGError
from vggnet.utils.text import count_and_examples, printable
from vggnet.weights.conventions import InputSpec, check_agrees
from vggnet.weights.formats import caffe, keras, native, pytorch
from vggnet.weights.formats.tensor_file import read_tensors
from vggnet.weights.model import Model

type Reader = Callable[..., Model]
"""Takes a path and the stated input. A reader of state dicts also takes an architecture."""

FIRST_BYTES = 512
ONLY_STATE_DICTS = "an architecture can be given only for a PyTorch state dict: leave it out"
NOT_WEIGHTS = {
    rb"\Z": "it is empty: fetch it again",
    rb"(\xef\xbb\xbf)?\s*<": "it is a web page, saved in place of the download: fetch it again",
    rb"version https://git-lfs": "it is a Git LFS pointer to the weights: run git lfs pull",
    rb"\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!": "it is a compressed archive: unpack it",
    rb"\x93NUMPY": "it is a NumPy file, whose weights would be a pickle that could run code: use Keras's or Caffe's",
    rb"MATLAB": "it is a MATLAB file, as MatConvNet's are: use Keras's or Caffe's",
    rb"\xff\xd8\xff|\x89PNG|GIF8": "it is an image, not a model",
    rb"(?s)\x08.[\x12\x1a\x3a]": "it is an ONNX graph, which is only for export: give the file that it came from",
}
"""How the files start that are often mistaken for weights, and what to say about each."""


def read(path: Path, stated: InputSpec | None, mapped: bool = False, architecture: Architecture | None = None) -> Model:
    """Return the model in a file of any format. `stated` is the input that the user says it takes.

    A safetensors file may be `mapped` into memory, if nobody rewrites it while it is in use. Only a state dict takes
    an `architecture`.
    """
    what = str(path)
    try:
        description, reader = _identify(path, mapped)
        what += f", {description}"
        if not architecture:
            return reader(path, stated)
        if reader is pytorch.read or isinstance(reader, partial):
            return reader(path, stated, architecture=architecture)
        raise VGGError(ONLY_STATE_DICTS)
    except VGGError as error:
        raise VGGError(f"cannot use {what}: {error}") from error
    except BadZipFile as error:
        raise VGGError(f"cannot use {what}: it is a zip archive, cut short or damaged: fetch it again") from error
    except OSError as error:
        raise VGGError(f"cannot read {path}: {error.strerror or error}") from error


def _identify(path: Path, mapped: bool) -> tuple[str, Reader]:
    """Return a description of the file's format, for messages, and its reader. A new format gets a branch here."""
    with path.open("rb") as file:
        start = file.read(FIRST_BYTES)
    if start[4:9] == b"\0\0\0\0{":  # after the header's length
        return "a safetensors file", partial(_read_safetensors, mapped=mapped)
    if start[257:262] == b"ustar":
        return _identify_tar(path)
    for pattern, message in NOT_WEIGHTS.items():
        if re.match(pattern, start):
            raise VGGError(message)
    if start.startswith(b"\x89HDF"):
        return "an HDF5 file, as Keras writes", keras.read
    if start.startswith(b"PK\3\4"):
        return _identify_zip(path)
    if start.startswith(b"\x80"):
        return "a pickle, as PyTorch writes", pytorch.read
    if not re.search(rb"[\0-\x08\x0e-\x1f]", start):
        line = printable(start.decode(errors="replace").strip().partition("\n")[0][:60])
        raise VGGError(f"it is text, not weights, and starts with: {line}")
    if start.startswith((b"\x0a", b"\x12", b"\x1a", b"\xa2\x06")):  # the fields name, layers, input and layer
        return "a Caffe model", caffe.read
    raise VGGError("it is not a safetensors, PyTorch, Keras or Caffe file")


def _identify_zip(path: Path) -> tuple[str, Reader]:
    """Tell a zip archive's format from its members."""
    with ZipFile(path) as archive:
        members = archive.namelist()
    names = {member.rpartition("/")[2] for member in members}
    if "constants.pkl" in names:
        raise VGGError("it is a TorchScript program, which is code: save the state_dict() alone")
    if "data.pkl" in names:
        return "a PyTorch file", pytorch.read
    if "config.json" in members:
        return "a Keras archive", keras.read_archive
    raise VGGError(f"it is a zip archive of other files, {count_and_examples(members)}: unpack it")


def _identify_tar(path: Path) -> tuple[str, Reader]:
    """Tell a tar archive's format from its members."""
    try:
        with tarfile.open(path, "r:") as archive:
            members = archive.getnames()
    except tarfile.TarError as error:
        raise VGGError("it is a tar archive that is cut short or damaged: fetch it again") from error
    if pytorch.pickles.TAR_MEMBERS.isdisjoint(members):
        raise VGGError(f"it is a tar archive of other files, {count_and_examples(members)}: unpack it")
    return "an early PyTorch file", pytorch.read


def _read_safetensors(
    path: Path, stated: InputSpec | None, mapped: bool, architecture: Architecture | None = None
) -> Model:
    """Return the model in one of our own files, or in a state dict."""
    tensors, metadata = read_tensors(path, mapped)
    if native.METADATA_KEY in metadata:
        if architecture:
            raise VGGError(ONLY_STATE_DICTS)
        return check_agrees(native.from_tensors(tensors, metadata), stated)
    return pytorch.from_state_dict(tensors, stated, architecture)
