"""Pretrained ImageNet weights by name, each downloaded once.

torchvision's VGGs and the authors' RepVGGs are timm's copies on the Hugging Face hub. The paper's own VGG-16 and
VGG-19 (CC BY 4.0), whose names end in `_oxford`, are the files that Keras publishes.
"""

import hashlib
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from platformdirs import user_cache_path

from vggnet.architecture import MaxPool, build
from vggnet.architecture.architecture import FUSED
from vggnet.errors import VGGError
from vggnet.weights.conventions import KERAS, TORCHVISION
from vggnet.weights.formats import detect, keras, native
from vggnet.weights.fusion import fused
from vggnet.weights.model import Model

VGGS = tuple(f"vgg{depth}{suffix}" for depth in (11, 13, 16, 19) for suffix in ("", "_bn"))
REPVGGS = tuple(f"repvgg_{size}" for size in ("a0", "a1", "a2", "b0", "b1", "b1g4", "b2", "b2g4", "b3", "b3g4"))
OXFORD_MD5 = {"vgg16_oxford": "64373286793e3c8b2b4e3219cbf3544b", "vgg19_oxford": "cbe5617147190e668d6c5d5026f83318"}
NAMES = (*VGGS, *OXFORD_MD5, *REPVGGS)
HUB_FILE = "model.safetensors"
KERAS_URL = "https://storage.googleapis.com/tensorflow/keras-applications"
TIMEOUT_SECONDS = 30


def is_published(name: str) -> bool:
    """Return whether there are pretrained weights for this canonical name."""
    return name.removesuffix(FUSED) in NAMES


def read(name: str) -> Model:
    """Return the pretrained model with this canonical name, and download it if this is its first use."""
    if not is_published(name):
        raise VGGError(f"no weights are published for {name}: choose from {', '.join(NAMES)}, or give a model file")
    if name.endswith(FUSED):
        return fused(read(name.removesuffix(FUSED)))
    tag = "rvgg_in1k" if name in REPVGGS else "tv_in1k"
    path = _fetch_oxford(name) if name in OXFORD_MD5 else _fetch_from_hub(f"timm/{name}.{tag}")
    try:
        if name in OXFORD_MD5:
            return detect.read(path, None)
        # The hub's cache names each file by its content, so this one is never rewritten.
        return replace(detect.read(path, TORCHVISION, mapped=True), architecture=build(name))
    except VGGError as error:
        raise VGGError(f"the downloaded weights are damaged: delete {path.resolve()} to fetch them again") from error


def _fetch_from_hub(repository: str) -> Path:
    """Return the path of a repository's weights in the hub's cache."""
    # The cache's layout is documented. The library's own lookup would first import its client, for a tenth of a second.
    folder = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    with suppress(OSError):
        if (cached := folder / "snapshots" / (folder / "refs" / "main").read_text() / HUB_FILE).is_file():
            return cached
    print(f"vggnet: fetching {repository} from the Hugging Face hub, once...", file=sys.stderr, flush=True)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, HUB_FILE))
    except Exception as error:  # the hub's client passes on whatever its transports raise
        cause = str(error).strip().partition("\n")[0]
        raise VGGError(f"cannot download {repository}: {cause}") from error


def _fetch_oxford(name: str) -> Path:
    """Return the path of Oxford's weights in our cache. They are kept in our format, which opens without h5py."""
    path = user_cache_path("vggnet") / "weights" / f"{name}.safetensors"
    if not path.exists():
        from filelock import FileLock

        keras.import_h5py(f"{name} is published as a Keras file, and reading that")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():  # another process may have fetched it meanwhile
                native.write(_download_oxford(name, path.with_suffix(".download")), path)
    return path


def oxford_url(name: str) -> str:
    """Return where Keras publishes these weights."""
    stem = name.removesuffix("_oxford")
    return f"{KERAS_URL}/{stem}/{stem}_weights_tf_dim_ordering_tf_kernels.h5"


def _download_oxford(name: str, download: Path) -> Model:
    """Return the model in Keras's file, with Caffe's pools, as it was trained.

    `download` always has the same name, so the next try replaces what a killed process has left.
    """
    try:
        _download(oxford_url(name), OXFORD_MD5[name], download)
        model = detect.read(download, KERAS)
    finally:
        download.unlink(missing_ok=True)
    old = model.architecture
    layers = tuple(replace(layer, round_up=True) if isinstance(layer, MaxPool) else layer for layer in old.layers)
    return replace(model, architecture=replace(old, name=name, layers=layers))


def _download(url: str, md5: str, path: Path) -> None:
    """Download a file, and refuse it unless it has this MD5."""
    from http.client import HTTPException
    from urllib.request import urlopen

    print(f"vggnet: fetching {url}, once...", file=sys.stderr, flush=True)
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response, path.open("wb") as file:
            shutil.copyfileobj(response, file)
    except (OSError, HTTPException) as error:
        raise VGGError(f"cannot download {url} ({error}): fetch it another way, and give its path") from error
    with path.open("rb") as file:
        if (digest := hashlib.file_digest(file, "md5").hexdigest()) != md5:
            raise VGGError(f"the download of {url} is damaged: its MD5 is {digest}, not {md5}; try again")
