import sys

import gpu  # noqa: F401, since it must set Triton up before anything imports that
import pytest
import torch
from hypothesis import settings
from support import random_net, roughen

import vggnet
from vggnet import cli
from vggnet.engine.cpu.runtime.compiler import LIBRARIES, compiled
from vggnet.tasks.evaluate import journal

for profile, count in {"seeded": 33, "full": 100, "few": 12}.items():
    settings.register_profile(profile, max_examples=count, derandomize=True, deadline=None, database=None)
settings.register_profile("random", max_examples=100, derandomize=False, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def warm_kernels():
    """So that no test sees the first run's message on stderr."""
    for kernels in LIBRARIES.values():
        compiled(kernels[0])


@pytest.fixture(autouse=True)
def journals(tmp_path_factory, monkeypatch):
    """Where evaluations in this process keep their progress."""
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(journal, "user_cache_path", lambda name: cache)
    return cache / "evaluations"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_gpu_by_default(monkeypatch):
    """Training takes a GPU if it sees one, and then rounds too differently for its tests."""
    monkeypatch.setattr("vggnet.training.distributed.default_device", lambda: "cpu")


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """The file of a narrow, random network with seven named classes."""
    path = tmp_path_factory.mktemp("model") / "small.safetensors"
    vggnet.save(random_net(width=1 / 16, labels=["ant", "bee", "cat", "dog", "eel", "fox", "gnu"]), path)
    return path


@pytest.fixture(scope="module")
def theirs():
    """A narrow, random VGG as torchvision builds it."""
    from other_tools import narrow_vgg  # which imports Keras, and most tests can spare that

    torch.manual_seed(0)
    return roughen(narrow_vgg())


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `vgg` in this process, in an empty folder, and gives its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    for setting in ("gc.freeze", "gc.set_threshold", "vggnet.images.configure_pillow"):  # they would outlast the test
        monkeypatch.setattr(setting, lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["vgg", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or 0, *capsys.readouterr()

    return run
