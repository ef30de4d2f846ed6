"""Coloured noise to train on, and a small model to start from."""

import pytest
from PIL import Image
from support import random_net, write_noise
from training_runs import COLOURS

import vggnet
from vggnet.training import metrics, scoring


@pytest.fixture(autouse=True)
def blank_curves(monkeypatch):
    """Drawing takes longer than the smallest runs, so the curves are blank and no report is written."""
    monkeypatch.setattr(metrics, "save_curves", lambda *arguments: Image.new("L", (1, 1)).save(arguments[-1]))
    monkeypatch.setattr(scoring, "save_report", lambda *arguments, **options: None)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for shift, (name, colour) in enumerate(COLOURS.items()):
        for i in range(11):
            write_noise(folder / ("train" if i < 8 else "val") / name / f"{i}.png", 20 * shift + i, colour, (32, 32))
    return folder


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    path = tmp_path_factory.mktemp("base") / "base.safetensors"
    vggnet.save(random_net("vgg11_bn", width=1 / 8, size=32, classes=4), path)
    return path
