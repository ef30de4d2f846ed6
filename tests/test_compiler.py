import shutil

import pytest
from support import ROOT, python

from vggnet.engine.cpu.target import LANES, REGISTER_TILES

LOAD = "from vggnet.engine.cpu.compiler import compiled; print(sum(not f.cache_hits for f in compiled().values()))"


@pytest.mark.parametrize("lanes", sorted(REGISTER_TILES.keys() - {LANES}))
def test_other_lane_counts(lanes):
    """LLVM splits or joins vectors as this processor needs, so their code runs anywhere."""
    run = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/test_engine.py", VGGNET_LANES=lanes)
    assert run.returncode == 0, run.stdout


def test_the_life_of_the_cache(tmp_path):
    install, cache = tmp_path / "install", tmp_path / "cache"
    shutil.copytree(ROOT / "src", install, ignore=shutil.ignore_patterns("__pycache__"))
    files = sorted(install.rglob("*"))

    def load():
        run = python("-B", "-c", LOAD, PYTHONPATH=install, NUMBA_CACHE_DIR=cache)
        return int(run.stdout), run.stderr

    compilations, message = load()
    assert compilations > 0
    assert message.count("compiling") == 1
    assert sorted(install.rglob("*")) == files, "the install may be read-only"
    assert load() == (0, "")

    for file in cache.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:100])
    assert "damaged" in load()[1]
    assert load() == (0, "")

    with (install / "vggnet/engine/cpu/kernels/simd.py").open("a") as source:
        source.write("# a file that holds no kernel of its own\n")
    assert load()[0] == compilations


def test_without_a_usable_cache_the_engine_still_runs(tmp_path):
    (tmp_path / "file").touch()
    run = python("-c", LOAD, NUMBA_CACHE_DIR=tmp_path / "file" / "cache")
    assert int(run.stdout) > 0
    assert "each time, until NUMBA_CACHE_DIR" in run.stderr
