"""What holds for other libraries' files of every kind."""

import gzip
import json
import pickle
import shutil
import sys
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from other_tools import (
    KERAS_FILES,
    X,
    check,
    refused,
    save_as,
)
from support import CAT, MEAN, STD, python, write_noise
from torchvision.transforms.functional import normalize
from typer.main import get_command

import vggnet
from vggnet import VGGError
from vggnet.cli import build_app

FILES = [*KERAS_FILES, "old.caffemodel", "zipped.pth", "plain.pth", "theirs.safetensors"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, theirs):
    folder = tmp_path_factory.mktemp("formats")
    save_as(theirs, folder, *FILES)
    return folder


@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_said_to_be(folder, tmp_path, name):
    whole = (folder / name).read_bytes()
    for length in (100, len(whole) // 2, len(whole) - 1):
        (tmp_path / name).write_bytes(whole[:length])
        refused(tmp_path / name, "cut short")


class Payload:
    def __reduce__(self):
        return pytest.fail, ("code in a weights file ran",)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html><title>404</title>", "a web page"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "a web page"),
        (b'{"error": "Entry not found"}', "text, not weights.*Entry not found"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (gzip.compress(b"weights"), "unpack it"),
        (CAT.read_bytes(), "an image"),
        (b"\7" * 1000, "not a safetensors, PyTorch, Keras or Caffe file"),
        (pickle.dumps(Payload(), 2), "could run code"),
        (pickle.dumps(Payload(), 4), "could run code"),
        (pickle.dumps({"weights": [1.0]}), "not from a plain torch.save"),
        ((files("lpips") / "weights/v0.1/vgg.pth").read_bytes(), "LPIPS's calibration, not a network"),
        ((files("DISTS_pytorch") / "weights.pt").read_bytes(), "DISTS's calibration, not a network"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_said_to_be_what_it_is(tmp_path, content, cause):
    (tmp_path / "vgg.pth").write_bytes(content)
    refused(tmp_path / "vgg.pth", cause)


@pytest.mark.parametrize("name", FILES)
def test_rewriting_a_file_leaves_the_loaded_network(folder, tmp_path, name):
    path = Path(shutil.copy(folder / name, tmp_path))
    net = vggnet.load(path, convention="torchvision")
    vggnet.save(net, tmp_path / "own.safetensors")
    own, before = vggnet.load(tmp_path / "own.safetensors"), net(X)
    for file in (path, tmp_path / "own.safetensors"):
        with file.open("r+b") as opened:  # in place, as cp does it
            opened.write(bytes(file.stat().st_size))
    assert torch.equal(net(X), before) and torch.equal(own(X), before)


def test_without_h5py_only_keras_files_are_refused(folder, theirs, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    for name in FILES:
        if name in KERAS_FILES:
            refused(folder / name, "needs h5py.*Python 3.14", convention="torchvision")
        else:
            check(folder / name, theirs(normalize(X, MEAN, STD)), convention="torchvision")


def test_a_stated_convention_wins_unless_the_model_records_its_own(folder, theirs, small_model):
    for name in ("whole.h5", "old.caffemodel"):
        check(folder / name, theirs(normalize(X, MEAN, STD)), convention="torchvision")
    vggnet.load(small_model, convention="torchvision")
    refused(small_model, "records its own", convention="caffe")
    for wrong in ("bgr", "0,0/1,1,1", "0,0,0/1,0,1", "nan,0,0/1,1,1", "bgr:caffe", "x/255@0", "x/255@"):
        with pytest.raises(VGGError, match="there is no convention"):
            vggnet.load(small_model, convention=wrong)


def test_the_convention_reaches_every_task(folder, theirs, tmp_path):
    path, options = folder / "theirs.safetensors", {"convention": "caffe"}
    own = tmp_path / "own.safetensors"
    vggnet.save(vggnet.load(path, **options), own)
    for name in ("0/a.png", "0/b.png", "1/c.png", "1/d.png"):
        write_noise(tmp_path / "data" / name, seed=ord(name[2]))
    image = tmp_path / "data/0/a.png"
    for task in (
        lambda model, **more: vggnet.Classifier(model, **more)(image),
        lambda model, **more: vggnet.embed([image], model, **more).descriptors.tolist(),
        lambda model, **more: vggnet.evaluate(tmp_path / "data", model, **more).top1_error,
        lambda model, **more: vggnet.PerceptualLoss("relu2_2", value_range=(0, 1), model=model, **more)(*X.split(1)),
        lambda model, **more: vggnet.stylize(image, CAT, size=48, steps=1, model=model, **more).tobytes(),
    ):
        assert task(path, **options) == task(own)
    run = vggnet.train(tmp_path / "data", tmp_path / "run", model=path, epochs=1, holdout=0, **options)
    assert vggnet.load(run.model).convention == vggnet.load(own).convention


def test_every_command_that_takes_weights_takes_the_convention():
    for command in get_command(build_app([])).commands.values():
        assert "convention" in [parameter.name for parameter in command.params]


def test_the_command_asks_in_one_line_and_does_without_torch(command, folder):
    status, stdout, stderr = command("classify", CAT, "--model", folder / "theirs.safetensors")
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert "--convention" in stderr
    models = [f"--model={folder / name}" for name in ("theirs.safetensors", "new.keras", "old.caffemodel")]
    run = python("-X", "importtime", "-m", "vggnet", "classify", CAT, *models, "--convention", "caffe", "--json")
    assert not {"torch", "keras"} & {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    found = json.loads(run.stdout)[0]["predictions"][0]
    expected = vggnet.Classifier(folder / "alone.h5", convention="keras")(CAT)[0]
    assert (found["index"], found["probability"]) == (expected.index, pytest.approx(expected.probability, rel=1e-4))
