"""Compiles the kernels once per machine, and loads them from the user's cache after that."""

import hashlib
import inspect
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from platformdirs import user_cache_path

from vggnet.engine.cpu.kernels import plain, sparse, winograd, worker
from vggnet.engine.cpu.target import DEPTH, LANES, SPARSE_DEPTH

Kernel = Callable[..., None]

KERNELS: tuple[Kernel, ...] = (
    worker.work,
    plain.pointwise,
    plain.max_pool,
    plain.normalise,
    sparse.list_nonzeros,
    sparse.convolve_sparse,
    winograd.share_inputs,
    winograd.share_weights,
    winograd.convolve,
)

_compiled: dict[Kernel, Any] = {}
_lock = threading.Lock()


def compiled() -> dict[Kernel, Any]:
    """Each kernel as a C function, which runs without the interpreter's lock."""
    if not _compiled:
        with _lock:
            _compiled.update(_compiled or _load())
    return _compiled


def _load() -> dict[Kernel, Any]:
    folder = _cache_folder()
    try:
        if not (folder / "complete").exists():
            print("vggnet: compiling the engine for this processor, once (about 15 s)", file=sys.stderr, flush=True)
        functions = _compile(folder)
        (folder / "complete").touch()
    except Exception as error:
        raise
    return functions


def _compile(folder: Path | None) -> dict[Kernel, Any]:
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        return {
            kernel: numba.cfunc(
                numba.void(*[numba.int64] * len(inspect.signature(kernel).parameters)),
                cache=folder is not None,
                error_model="numpy",
            )(kernel)
            for kernel in KERNELS
        }
    finally:
        numba.config.CACHE_DIR = users_folder


def _cache_folder() -> Path:
    """A folder named by the kernels' source, since Numba notices changes only in a function's own file."""
    here = Path(__file__).parent
    sources = [here / "jobs.py", here / "target.py", here / "toom_cook.py", *sorted(here.glob("kernels/*.py"))]
    digest = hashlib.sha256(repr((DEPTH, SPARSE_DEPTH)).encode() + b"".join(source.read_bytes() for source in sources))
    return Path(numba.config.CACHE_DIR or user_cache_path("vggnet")) / f"kernels-{digest.hexdigest()[:16]}-{LANES}"
