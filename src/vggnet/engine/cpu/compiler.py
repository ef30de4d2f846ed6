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
from llvmlite import binding
from platformdirs import user_cache_path

from vggnet.engine.cpu.kernels import plain, sparse, winograd, worker
from vggnet.engine.cpu.target import LANES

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

if hasattr(os, "register_at_fork"):  # a child must not inherit a compilation half done
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def compiled() -> dict[Kernel, Any]:
    """Each kernel as a C function, which runs without the interpreter's lock."""
    if not _compiled:
        with _lock:
            _compiled.update(_compiled or _load())
    return _compiled


def _load() -> dict[Kernel, Any]:
    folder = Path(numba.config.CACHE_DIR or user_cache_path("vggnet")) / f"kernels-{_fingerprint()}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()  # or Numba would quietly pick a folder that ignores the fingerprint
        return _compile(folder, "once")
    except OSError as error:
        return _compile(None, f"each time, until NUMBA_CACHE_DIR names a folder that works ({error})")
    except Exception:  # unpickling a damaged file can raise anything
        shutil.rmtree(folder, ignore_errors=True)
        return _compile(folder, "again, since the cached copy was damaged")


def _compile(folder: Path | None, how_often: str) -> dict[Kernel, Any]:
    functions: dict[Kernel, Any] = {}
    announced = False
    users_setting, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder or "")
    try:
        for kernel in KERNELS:
            signature = numba.void(*[numba.int64] * len(inspect.signature(kernel).parameters))
            functions[kernel] = numba.cfunc(signature, cache=folder is not None, error_model="numpy")(kernel)
            if not (functions[kernel].cache_hits or announced):
                print(f"vggnet: compiling the engine for this processor, {how_often}...", file=sys.stderr, flush=True)
                announced = True
    finally:
        numba.config.CACHE_DIR = users_setting
    return functions


def _fingerprint() -> str:
    """Everything that the machine code depends on. Numba itself notices changes only in a function's own file."""
    here = Path(__file__).parent
    sources = [here / "jobs.py", here / "target.py", here / "toom_cook.py", *sorted(here.glob("kernels/*.py"))]
    setting = LANES, numba.__version__, binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    return hashlib.sha256(b"".join([repr(setting).encode(), *map(Path.read_bytes, sources)])).hexdigest()[:16]
