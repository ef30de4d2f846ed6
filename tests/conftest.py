import gpu  # noqa: F401, since it must set Triton up before anything imports that
import pytest
import torch
from hypothesis import settings
from support import random_net

import vggnet
from vggnet.engine.cpu.compiler import compiled
from vggnet.evaluation import journal

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def warm_kernels():
    """So that no test sees the first run's message on stderr."""
    compiled()


@pytest.fixture(autouse=True)
def journals(tmp_path_factory, monkeypatch):
    """Where evaluations in this process keep their progress."""
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(journal, "user_cache_path", lambda name: cache)
    return cache / "evaluations"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """The file of a narrow, random network with seven named classes."""
    path = tmp_path_factory.mktemp("model") / "small.safetensors"
    vggnet.save(random_net(width=1 / 16, labels=["ant", "bee", "cat", "dog", "eel", "fox", "gnu"]), path)
    return path
