"""Runs that start from a grey model, or from a network in place of a file."""

import numpy as np
import pytest
import torch
from support import random_net, write_noise
from training_runs import assert_same_weights, stop_after

import vggnet
from vggnet.architecture import build, file_format

QUICK = {"batch": 8, "epochs": 2, "threads": 1}


@pytest.fixture
def shades(tmp_path):
    for i in range(40):
        name, level = ("dark", 70) if i % 2 else ("light", 170)
        write_noise(tmp_path / "shades" / ("train" if i < 32 else "val") / name / f"{i}.png", i, level, (32, 32))
    return tmp_path / "shades"


@pytest.mark.parametrize("accelerate", [True, False])
def test_a_grey_architecture_learns_from_colour_files(shades, tmp_path, accelerate):
    file_format.write(build("vgg11", blocks=[1], width=1 / 8, size=8, in_channels=1), tmp_path / "grey.json")
    settings = QUICK | {"epochs": 6, "model": tmp_path / "grey.json", "accelerate": accelerate}
    result = vggnet.train(shades, tmp_path / "run", "modern", **settings)
    net = vggnet.load(result.model)
    assert (result.accuracy, net.conv1_1.in_channels) == (1, 1)
    assert np.allclose(net.convention.mean, [120 / 255], atol=0.01)


def test_a_grey_model_is_fine_tuned(shades, base, tmp_path):
    result = vggnet.train(shades, tmp_path / "run", model=vggnet.load(base, in_channels=1), **QUICK)
    assert (result.accuracy, vggnet.load(result.model).conv1_1.in_channels) == (1, 1)


def test_channels_that_no_image_has_are_refused(data, tmp_path):
    with pytest.raises(vggnet.VGGError, match="takes 4 channels"):
        vggnet.train(data, tmp_path / "run", model=random_net(width=1 / 16, size=32, in_channels=4))
    assert not (tmp_path / "run").exists()


def test_a_network_trains_resumes_and_repeats_as_its_file_does(data, base, tmp_path):
    net = vggnet.load(base)
    vggnet.train(data, tmp_path / "file", model=base, **QUICK)
    with pytest.raises(KeyboardInterrupt):
        vggnet.train(data, tmp_path / "network", model=net, progress=stop_after(2), **QUICK)
    with pytest.raises(vggnet.VGGError, match="differs in its model"):
        vggnet.train(data, tmp_path / "network", model=vggnet.load(base, classes=9), **QUICK)
    vggnet.train(data, tmp_path / "network", model=net, **QUICK)
    vggnet.train(data, tmp_path / "again", tmp_path / "network" / "recipe.toml", threads=1)
    assert_same_weights(tmp_path / "network", tmp_path / "file")
    assert_same_weights(tmp_path / "again", tmp_path / "file")
    assert all(map(torch.equal, net.parameters(), vggnet.load(base).parameters(), strict=True))
