import json
import sys
import tracemalloc

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import save_file
from support import CAT, MEAN, ROOT, STD, python, random_net, relative_error, vgg
from torchvision.transforms import functional

import vggnet
from vggnet.images.protocols import Protocol
from vggnet.training.run_folder import RunFolder
from vggnet.weights import open_architecture, open_model
from vggnet.weights.formats import tensor_file
from vggnet.weights.model import imagenet_labels


def test_pretrained_vgg16_against_timm_in_float64():
    x = functional.to_tensor(functional.center_crop(functional.resize(Image.open(CAT), 256), 224))[None]
    net = vggnet.load("vgg16")
    with torch.no_grad():
        exact = (
            timm.create_model("vgg16.tv_in1k", pretrained=True)
            .eval()
            .double()(functional.normalize(x, MEAN, STD).double())
        )
        assert relative_error(net(x), exact) < 1e-5
    assert relative_error(vggnet.freeze(net)(x), exact) < 1e-5
    predictions = vggnet.Classifier()(CAT)
    assert [p.index for p in predictions] == exact[0].topk(5).indices.tolist()
    assert relative_error([p.probability for p in predictions], exact[0].softmax(0).topk(5).values) < 1e-4
    assert "cat" in predictions[0].label


def test_labels_are_in_the_order_of_the_scores():
    ids = [label.aliases[0] for label in imagenet_labels()]
    assert ids == sorted(ids) == timm.data.ImageNetInfo().label_names()


def test_fetched_weights_need_no_network_and_missing_ones_say_so(tmp_path):
    vggnet.load("vgg16")
    offline = {"HF_HUB_OFFLINE": 1}
    assert "Egyptian cat" in vgg("classify", CAT, **offline).stdout
    run = vgg("classify", CAT, HF_HUB_CACHE=tmp_path, **offline)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (2, "", 2)
    assert "cannot download timm/vgg16.tv_in1k" in run.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_using_the_trunk_does_not_read_the_head():
    script = """
import re, torch, vggnet
net = vggnet.load("vgg16")
net.activations(torch.rand(1, 3, 32, 32), ["pool5"])
print(sum(map(int, re.findall(r"/blobs/.*?Rss: +(\\d+)", open("/proc/self/smaps").read(), re.DOTALL))))
"""
    assert 50_000 < int(python("-c", script).stdout) < 100_000  # in kB: the trunk has 59 MB and the head 495
    assert sum(p.numel() for p in vggnet.load("vgg16", head=False).parameters()) == 14_714_688


@pytest.mark.parametrize("options", [{"labels": ["é", "=1+1"]}, {"head": False}])
def test_save_and_load(tmp_path, options):
    net, x = random_net("vgg11_lrn_bn", width=0.1, size=32, **options), torch.rand(2, 3, 32, 32)
    net.train()(x)
    vggnet.save(net.eval().to(memory_format=torch.channels_last), tmp_path / "a")
    vggnet.save(vggnet.freeze(net), tmp_path / "b")
    for loaded in map(vggnet.load, tmp_path.iterdir()):
        assert (loaded.architecture, loaded.labels, loaded.training) == (net.architecture, net.labels, False)
        torch.testing.assert_close(loaded.state_dict(), net.state_dict(), rtol=0, atol=0)
        assert relative_error(loaded(x), net(x)) < 1e-5


def test_training_a_loaded_network_leaves_its_file_until_it_is_saved(tmp_path):
    path = tmp_path / "model.safetensors"
    vggnet.save(random_net(width=0.1), path)
    before, net = path.read_bytes(), vggnet.load(path)
    net.fc8.weight.data += 1
    assert path.read_bytes() == before
    vggnet.save(net, path)
    torch.testing.assert_close(vggnet.load(path).state_dict(), net.state_dict())


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.safetensors"
    path.write_bytes(b"old")
    monkeypatch.setattr(tensor_file, "save_file", fill_the_disk)
    with pytest.raises(vggnet.VGGError, match="No space left"):
        vggnet.save(random_net(width=0.1), path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_format_version_1_opens():
    net = vggnet.load(ROOT / "tests/data/version1.safetensors")
    x = torch.linspace(0, 1, 3 * 8 * 8).reshape(1, 3, 8, 8)
    assert [label.name for label in net.labels] == ["cat", "dog"]
    assert relative_error(net(x), np.load(ROOT / "tests/data/version1_scores.npy")) < 1e-5


@pytest.mark.parametrize(("pixel_range", "version"), [(None, 1), ((0, 4095), 2)])
def test_only_a_pixel_range_needs_format_version_2(tmp_path, pixel_range, version):
    net = random_net(width=1 / 16, size=32)
    net.protocol = Protocol("dense", (32, 40), mirror=True, pixel_range=pixel_range)
    vggnet.save(net, tmp_path / "model")
    assert vggnet.load(tmp_path / "model").protocol == net.protocol
    with safe_open(tmp_path / "model", "pt") as file:
        description = json.loads(file.metadata()["vggnet"])
    expected = {"name": "dense", "scales": [32, 40], "mirror": True, "averages_scores": False}
    expected |= {"pixel_range": [0, 4095]} if pixel_range else {}
    assert (description["version"], description["protocol"]) == (version, expected)


@pytest.mark.parametrize(("read", "copies"), [(open_model, 1.2), (open_architecture, 0.2)])
def test_a_file_takes_its_size_in_memory_and_its_architecture_none(small_model, read, copies):
    tracemalloc.start()
    try:
        read(small_model)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < copies * small_model.stat().st_size


def rewritten(source, path, change):
    with safe_open(source, "pt") as file:
        tensors, description = {key: file.get_tensor(key) for key in file.keys()}, json.loads(file.metadata()["vggnet"])  # noqa: SIM118
    change(tensors, description)
    save_file(tensors, path, {"vggnet": json.dumps(description)})


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda good, path: None, "neither a file nor a pretrained model"),
        (lambda good, path: path.mkdir(), "is a folder"),
        (lambda good, path: path.touch(), "empty"),
        (lambda good, path: path.write_bytes(good.read_bytes()[:-1]), "cut short"),
        (lambda good, path: save_file({"a": torch.ones(1)}, path), "no 2D convolution"),
        (lambda good, path: rewritten(good, path, lambda t, d: t.pop("fc7.bias")), "fc7.bias is missing"),
        (lambda good, path: rewritten(good, path, lambda t, d: t.update({"fc8.bias": torch.ones(1)})), "shape"),
        (lambda good, path: rewritten(good, path, lambda t, d: d.update(version=99)), "upgrade"),
        (lambda good, path: rewritten(good, path, lambda t, d: d.pop("labels")), "damaged"),
    ],
)
def test_a_bad_file_is_named(small_model, tmp_path, write, cause):
    write(small_model, tmp_path / "bad")
    with pytest.raises(vggnet.VGGError, match=cause) as error:
        vggnet.load(tmp_path / "bad")
    assert str(tmp_path / "bad") in str(error.value)


def test_a_missing_file_is_not_taken_for_a_misspelt_name(tmp_path):
    with pytest.raises(vggnet.VGGError, match=r"no file .*: check the path$"):
        vggnet.load(tmp_path / "model.safetensors")
    RunFolder(tmp_path).checkpoint.touch()
    with pytest.raises(vggnet.VGGError, match="unfinished"):
        vggnet.load(RunFolder(tmp_path).model)


def test_an_architecture_without_published_weights_is_not_made_up():
    with pytest.raises(vggnet.VGGError, match="no weights are published for vgg16_c"):
        vggnet.load("C")
