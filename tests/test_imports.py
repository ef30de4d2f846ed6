"""Each use imports only the slow libraries that it needs. import-linter holds the order of the packages."""

import inspect

import pytest
from support import CAT, python

import vggnet
from vggnet import images, plots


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


def test_every_public_function_has_a_signature():
    functions = [getattr(module, name) for module in (vggnet, images, plots) for name in module.__all__]
    assert all(inspect.signature(function) for function in functions if inspect.isfunction(function))
