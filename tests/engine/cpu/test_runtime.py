"""The compiler with its cache, and the checks that a program makes of its steps."""

import ctypes
import os
import shutil
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numba
import pytest
import torch
from llvmlite import binding
from support import ROOT, python

from vggnet import VGGError
from vggnet.architecture import Shape
from vggnet.engine.cpu.kernels import jobs, pointwise, worker
from vggnet.engine.cpu.runtime import arrays, compiler
from vggnet.engine.cpu.runtime.program import BUFFER_SHIFT, Program
from vggnet.engine.cpu.runtime.target import LANES, REGISTER_TILES

KERNEL_TESTS = (
    *(f"tests/engine/cpu/test_{name}.py" for name in ("engine", "fast", "layers")),
    "tests/nn/test_accelerate.py",
)
LOAD = """
from vggnet.engine.cpu.runtime import compiler
compiler.LIBRARIES = {"small": (compiler.worker.omp_entry,)}
compiler.compiled(compiler.worker.omp_entry)
"""
DAY = 24 * 60 * 60


@pytest.mark.slow
def test_other_lane_counts():
    """LLVM splits or joins vectors as this processor needs, so their code runs anywhere."""

    def with_lanes(lanes):
        options = "-q", "-n0", "-p", "no:cacheprovider", "--hypothesis-profile=few", "-k", "any_ or nan or tiny"
        return python("-m", "pytest", *options, *KERNEL_TESTS, VGGNET_LANES=lanes, OMP_NUM_THREADS=1)

    with ThreadPoolExecutor() as side_by_side:
        for run in side_by_side.map(with_lanes, REGISTER_TILES.keys() - {LANES}):
            assert run.returncode == 0, run.stdout + run.stderr


def test_the_life_of_the_cache(tmp_path):
    install, cache = tmp_path / "install", tmp_path / "cache"
    shutil.copytree(ROOT / "src", install, ignore=shutil.ignore_patterns("__pycache__"))
    files = sorted(install.rglob("*"))

    def load():
        run = python("-B", "-c", LOAD, PYTHONPATH=install, NUMBA_CACHE_DIR=cache)
        assert run.returncode == 0
        return run.stderr

    assert load().count("compiling") == 1
    assert sorted(install.rglob("*")) == files, "the install may be read-only"
    assert load() == ""

    with (install / "vggnet/engine/cpu/kernels/simd.py").open("a") as source:
        source.write("# a file that holds no kernel of its own\n")
    assert "compiling" in load()


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """A cache folder that does not exist yet, for a compiler that has only one small kernel."""
    monkeypatch.setattr(compiler, "LIBRARIES", {"small": (worker.omp_entry,)})
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_damaged_cache_is_rebuilt(cache, capsys):
    compiler._cached_code("small")
    (file,) = cache.iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert compiler._cached_code("small") == compiler._cached_code("small")
    assert capsys.readouterr().err.count("compiling") == 2


def test_without_a_usable_cache_the_engine_still_runs(cache, capsys):
    cache.touch()
    assert compiler._link("small", compiler._cached_code("small"))[worker.omp_entry]
    assert "each time, until NUMBA_CACHE_DIR" in capsys.readouterr().err


def make_older(path, days):
    path.touch()
    os.utime(path, (time.time() - days * DAY,) * 2)
    return path


def test_compiling_deletes_only_kernels_that_have_long_gone_unused(cache):
    cache.mkdir()
    make_older(cache / "kernels-0123456789abcdef", days=31)
    kept = make_older(cache / "kernels-fedcba9876543210", days=29), make_older(cache / "kernels-notes", days=400)
    compiler._cached_code("small")
    assert set(cache.iterdir()) == {*kept, compiler._cache_path("small")}


def test_code_that_is_in_use_outlives_another_versions_pruning(cache, monkeypatch):
    compiler._cached_code("small")
    in_use = make_older(compiler._cache_path("small"), days=40)
    compiler._cached_code("small")
    monkeypatch.setattr(compiler, "_fingerprint", lambda library: "0" * compiler.FINGERPRINT_DIGITS)
    compiler._cached_code("small")
    assert in_use.exists()


def test_code_that_lacks_a_kernel_is_refused(cache, monkeypatch):
    code = compiler._cached_code("small")

    def never_compiled(address, task, scratch): ...

    monkeypatch.setattr(compiler, "LIBRARIES", {"small": (worker.omp_entry, never_compiled)})
    with pytest.raises(VGGError, match=r"lacks never_compiled: delete .*kernels-"):
        compiler._link("small", code)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads an ELF file")
@pytest.mark.parametrize("library", compiler.LIBRARIES)
def test_the_code_needs_nothing_of_numba_or_python(library):
    """It is loaded without them, so a kernel that could raise an exception would crash the loader."""
    code = binding.ObjectFileRef.from_data(compiler._cached_code(library))
    sections = {section.name(): section.data() for section in code.sections()}
    defined, needed = set(), set()
    for start, section_index in struct.iter_unpack("<I2xH16x", sections[b".symtab"]):
        name = sections[b".strtab"][start:].partition(b"\0")[0].decode()
        (defined if section_index else needed).add(name)
    assert defined >= set(map(compiler._symbol, compiler.LIBRARIES[library]))
    assert needed <= {"", "sqrtf", "powf", "memcpy", "memmove", "memset"}


def test_a_ctrl_c_that_a_ctypes_callback_swallows_while_compiling_is_raised_afterwards(cache, monkeypatch):
    """A callback of ours stands in for Numba's compiler. So this does not show that LLVM's lose a Ctrl-C that way."""

    @ctypes.CFUNCTYPE(None)
    def callback():
        raise KeyboardInterrupt

    monkeypatch.setattr(numba, "cfunc", lambda *_, **__: lambda kernel: callback())
    with pytest.raises(KeyboardInterrupt):
        compiler._cached_code("small")


def test_a_job_that_is_too_long_for_a_step_is_refused():
    class Long(NamedTuple):
        first: jobs.ConvJob = jobs.NO_CONV
        second: jobs.ConvJob = jobs.NO_CONV
        third: jobs.ConvJob = jobs.NO_CONV

    with pytest.raises(AssertionError, match="Long is too long"):
        Program(1).add(pointwise.affine, Long(), tasks=1)


def test_a_map_is_recycled_only_once_no_view_or_tensor_holds_it():
    shape = Shape(64, 129, 131)
    maps = arrays.recycled_maps(1, shape)
    start, tensor = arrays.address(maps), torch.from_numpy(maps[:, :3].T)
    del maps
    other = arrays.recycled_maps(1, shape)
    assert arrays.address(other) != start
    del tensor
    assert arrays.address(arrays.recycled_maps(1, shape)) == start


def test_idle_maps_stay_under_their_limit(monkeypatch):
    monkeypatch.setattr(arrays, "MAX_RECYCLED_FLOATS", 5 << 20)
    maps = [arrays.recycled_maps(1, Shape(64, 128, 128)) for _ in range(9)]
    maps.clear()
    assert sum(map(len, arrays._idle_maps)) == 5 << 20


def test_only_an_address_may_name_a_buffer():
    program = Program(1)
    maps = jobs.NO_MAP._replace(address=program.argument())
    program.add(pointwise.relu_backward, jobs.ReluMaskJob(maps, maps), tasks=1)
    with pytest.raises(AssertionError, match=r"Map\.row_stride would be taken for a buffer"):
        program.add(pointwise.relu_backward, jobs.ReluMaskJob(maps, maps._replace(row_stride=maps.address)), tasks=1)
    with pytest.raises(AssertionError, match="tasks would be taken for a buffer"):
        program.add(pointwise.relu_backward, jobs.ReluMaskJob(maps, maps), tasks=1 << BUFFER_SHIFT)
