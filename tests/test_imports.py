"""Each use imports only the slow libraries that it needs. import-linter holds the order of the packages."""

import pytest
from support import CAT, python

import vggnet


def imported(*arguments):
    run = python("-X", "importtime", *arguments)
    assert run.returncode == 0, run.stderr
    return {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}


@pytest.mark.parametrize("arguments", [("-c", "import vggnet"), ("-m", "vggnet", "--help")])
def test_starting_imports_nothing_heavy(arguments):
    assert imported(*arguments) & {"vggnet", "numpy", "numba", "torch"} == {"vggnet"}


def test_classify_imports_neither_torch_nor_numba():
    assert imported("-m", "vggnet", "classify", CAT) & {"llvmlite", "numba", "torch"} == {"llvmlite"}


def test_feature_maps_import_neither_torch_nor_numba(tmp_path):
    assert not imported("-m", "vggnet", "show", "maps", CAT, "--out", tmp_path / "maps.png") & {"numba", "torch"}


def test_every_public_name_resolves():
    assert [getattr(vggnet, name).__name__ for name in vggnet.__all__] == vggnet.__all__
