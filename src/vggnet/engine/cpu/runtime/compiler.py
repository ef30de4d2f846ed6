"""Compiles the kernels once per machine, and loads their machine code from the user's cache after that.

Numba's own cache would first import and set up its compiler, which costs 0.7 s and 70 MB in every process.

Each of the `LIBRARIES` is one file of machine code with a checksum, named by a hash of engine/cpu's source, LLVM's
version and the processor. It goes to NUMBA_CACHE_DIR or the user's cache folder, never into the install. A damaged file
is rebuilt, and an unused one is deleted after 30 days. Without a writable folder, each process compiles and says why.
"""

import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from llvmlite import binding
from platformdirs import user_cache_path

from vggnet.architecture.layers import L2_POOL_EPSILON
from vggnet.engine.backend import ABSOLUTE, SQUARED, UNIT_EPSILON, UNIT_SQUARED
from vggnet.engine.cpu.kernels import (
    direct,
    distance,
    layout,
    lrn,
    pointwise,
    pooling,
    similarity,
    sparse,
    stem,
    ties,
    weight_gradient,
    winograd,
    worker,
)
from vggnet.engine.cpu.runtime.target import LANES
from vggnet.errors import VGGError
from vggnet.utils.files import replacing

type Kernel = Callable[..., None]

LIBRARIES: dict[str, tuple[Kernel, ...]] = {
    "inference": (
        *(worker.work, worker.omp_entry, pointwise.affine, layout.pack_weights),
        *(winograd.convolve_winograd, sparse.list_nonzeros, sparse.convolve_unpacked),
    ),
    "a packed head": (sparse.convolve_sparse,),
    "16-bit products": (winograd.measure_scales, layout.round_weights),
    "many threads": (winograd.transform_inputs_once, winograd.transform_weights_once),
    "other layers": (
        *(stem.convolve_stem, direct.convolve_strided, layout.swap_layout),
        *(pooling.max_pool, pooling.average_pool, lrn.lrn_forward),
    ),
    "gradients": (
        *(pointwise.save_relu_mask, pointwise.relu_backward, pooling.pool_backward, lrn.lrn_backward),
        *(direct.convolve_backward, distance.compare, ties.hash_windows),
        *(similarity.add_moments, similarity.similarity_gradient),
    ),
    "training": (pointwise.batch_norm_reduce, weight_gradient.transform_operands_once, weight_gradient.add_up),
}
"""Every function that a program can call. Those of one library are compiled together, when one is first needed."""
MAX_UNUSED_SECONDS = 30 * 24 * 60 * 60
"""Another version's cached code is deleted once it has gone this long without use."""
FINGERPRINT_DIGITS = 16
DIGEST_BYTES = hashlib.sha256().digest_size

_addresses: dict[Kernel, int] = {}
_linkers: list[Any] = []  # they own the memory that the code lies in
_lock = threading.Lock()

if hasattr(os, "register_at_fork"):  # a child must not inherit a compilation half done
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def compiled(kernel: Kernel) -> int:
    """Return the address of a kernel as a C function, which runs without the interpreter's lock."""
    if kernel not in _addresses:
        with _lock:
            if kernel not in _addresses:
                (library,) = (name for name, kernels in LIBRARIES.items() if kernel in kernels)
                _addresses.update(_link(library, _cached_code(library)))
    return _addresses[kernel]


def _cache_path(library: str) -> Path:
    return Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path("vggnet")) / f"kernels-{_fingerprint(library)}"


def _cached_code(library: str) -> bytes:
    """Return a library as an object file: from the cache if its checksum holds, and otherwise compiled and saved."""
    path = _cache_path(library)
    with suppress(OSError):
        content = path.read_bytes()
        checksum, code = content[:DIGEST_BYTES], content[DIGEST_BYTES:]
        if checksum == hashlib.sha256(code).digest():
            with suppress(OSError):  # a read-only cache still serves
                os.utime(path)
            return code
    print(f"vggnet: compiling the engine's kernels for {library}, once...", file=sys.stderr, flush=True)
    from vggnet.engine.cpu.runtime.lowering import object_code

    code = object_code({_symbol(kernel): kernel for kernel in LIBRARIES[library]}, _machine())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _prune(path.parent)
        with replacing(path) as draft:
            draft.write_bytes(hashlib.sha256(code).digest() + code)
    except (OSError, VGGError) as error:
        advice = "it compiles each time, until NUMBA_CACHE_DIR names a folder that works"
        print(f"vggnet: {advice} ({error})", file=sys.stderr)
    return code


def _prune(folder: Path) -> None:
    """Delete cached code that has long gone unused. Each use sets a file's time, as other installs share the folder."""
    for path in folder.glob("kernels-" + "[0-9a-f]" * FINGERPRINT_DIGITS):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > MAX_UNUSED_SECONDS:
                path.unlink()


def _link(library: str, code: bytes) -> dict[Kernel, int]:
    """Load an object file, and return each kernel's address."""
    linker = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())
    linker.add_object_file(binding.ObjectFileRef.from_data(code))
    linker.finalize_object()
    _linkers.append(linker)
    addresses = {kernel: linker.get_function_address(_symbol(kernel)) for kernel in LIBRARIES[library]}
    if missing := ", ".join(kernel.__name__ for kernel in addresses if not addresses[kernel]):  # a call would crash
        raise VGGError(f"the compiled engine lacks {missing}: delete {_cache_path(library)} to compile it again")
    return addresses


def _symbol(kernel: Kernel) -> str:
    return f"vggnet_{kernel.__name__}"


def _machine() -> Any:
    """Return this processor, with the settings that Numba uses for it."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(binding.get_process_triple())
    cpu, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(cpu, features, opt=3, reloc=relocation, jit=True)


def _fingerprint(library: str) -> str:
    """Return a hash of everything that the machine code depends on."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    processor = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    constants = L2_POOL_EPSILON, ABSOLUTE, SQUARED, UNIT_SQUARED, UNIT_EPSILON
    setting = library, LANES, constants, binding.llvm_version_info, processor
    content = b"".join([repr(setting).encode(), *map(Path.read_bytes, sources)])
    return hashlib.sha256(content).hexdigest()[:FINGERPRINT_DIGITS]
