"""Exported models give the answers of `vgg classify`, through the example program and the manual's lines."""

import json
import runpy
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from documented import end_to_end_predictor
from PIL import ExifTags, Image, ImageCms
from support import CAT, ROOT, random_net, relative_error

import vggnet
from examples.onnx_predict import Predictor
from vggnet import VGGError
from vggnet.images.protocols import Protocol
from vggnet.weights import Task, open_model

SMALL = {"width": 1 / 16, "size": 32}
DENSE = Protocol("dense", (32, 45), mirror=True)
CASES = {
    "usual": (None, "classify", {"classes": 3}),
    "dense": (DENSE, "classify", {"classes": 3}),
    "svm": (replace(DENSE, averages_scores=True), "classify", {"classes": 3}),
    "grey": (Protocol("center", (37,), mirror=True), "classify", {"classes": 3, "in_channels": 1}),
    "tags": (DENSE, "multi-label", {"classes": 3}),
    "one tag": (replace(DENSE, averages_scores=True), "multi-label", {"classes": 1}),
    "one number": (DENSE, "regress", {"classes": 1}),
}
SEVERAL_CROPS = {
    name: (Protocol(name, (39,), mirror=True), "classify", {"classes": 3}) for name in ("ten-crop", "dense+multi-crop")
}


def network(protocol, task, variation):
    """A small network whose answers depend strongly on its pixels."""
    net = random_net(**SMALL | variation)
    net.protocol, net.task = protocol, Task(task)
    x = torch.rand(8, net.architecture.in_channels, 1, 1).expand(-1, *net.architecture.input_shape)
    gain = 1 / net(x).std(dim=0).mean()
    net.fc8.bias.sub_(net(x).mean(dim=0)).mul_(gain)
    net.fc8.weight.mul_(gain)
    return net


def swapped_profile():
    """A colour profile whose red and blue are those of sRGB's blue and red."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Plain photos, then those whose decoding matters."""
    folder, cat, exif = tmp_path_factory.mktemp("photos"), Image.open(CAT), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    cat.crop((200, 100, 219, 131)).save(folder / "tiny.png")
    cat.convert("L").save(folder / "grey.jpg", exif=exif)
    cat.resize((2451, 1700)).save(folder / "large.jpg", exif=exif, icc_profile=swapped_profile())
    Image.merge("RGBA", (*cat.split(), cat.convert("L"))).save(folder / "transparent.png")
    cat.convert("CMYK").save(folder / "print.jpg", icc_profile=swapped_profile())
    names = "tiny.png", "grey.jpg", "large.jpg", "transparent.png", "print.jpg"
    return [CAT, *(folder / name for name in names)]


def assert_same_answers(predict, net, photos):
    expected = np.array([outputs for _, outputs in vggnet.Classifier(net).outputs(photos)])
    assert np.ptp(expected, axis=0).max() > 0.01
    np.testing.assert_allclose(list(map(predict, photos)), expected, atol=2e-5)


@pytest.mark.parametrize("case", CASES)
def test_the_example(tmp_path, photos, case):
    vggnet.export(net := network(*CASES[case]), tmp_path / "net.onnx")
    assert_same_answers(Predictor(tmp_path / "net.onnx"), net, photos)


def test_the_example_runs_as_a_program(tmp_path, monkeypatch, capsys):
    vggnet.export(net := network(*CASES["usual"]), tmp_path / "net.onnx")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "net.onnx"), str(CAT)])
    runpy.run_path(str(ROOT / "examples/onnx_predict.py"), run_name="__main__")
    best = vggnet.Classifier(net)(CAT)[0]
    assert capsys.readouterr().out.splitlines()[1].split() == [f"{best.probability:.3f}", best.label]


def test_the_example_applies_the_pixel_range(tmp_path):
    net = network(replace(DENSE, pixel_range=(100, 4095)), "classify", {"classes": 3})
    grey = np.asarray(Image.open(CAT).convert("L"), np.uint16)
    for gain in 9, 25:
        Image.fromarray(grey * gain).save(tmp_path / f"{gain}.png")
    vggnet.export(net, tmp_path / "net.onnx")
    assert_same_answers(Predictor(tmp_path / "net.onnx"), net, sorted(tmp_path.glob("*.png")))


@pytest.mark.parametrize("case", CASES | SEVERAL_CROPS)
def test_preprocessing_inside_the_graph(tmp_path, photos, case):
    vggnet.export(net := network(*(CASES | SEVERAL_CROPS)[case]), tmp_path / "net.onnx", end_to_end=True)
    onnx.checker.check_model(tmp_path / "net.onnx", full_check=True)
    assert_same_answers(end_to_end_predictor(tmp_path / "net.onnx"), net, photos[:3])


@pytest.mark.parametrize("task", ["classify", "multi-label"])
@pytest.mark.parametrize("offsets", [{}, {0: -0.01}, {0: 0.01}, {2: 0.01}, {0: -0.01, 1: -0.01}, {1: 0.01, 2: 0.01}])
def test_the_graph_decides_as_the_classifier_does(tmp_path, task, offsets):
    """Each threshold lies just below or above its label's probability. `offsets` go from the least probable."""
    net = network(None, task, {"classes": 3})
    ((_, probabilities),) = vggnet.Classifier(net).outputs([CAT])
    ranked = probabilities.argsort()
    thresholds = {str(ranked[i]): probabilities[ranked[i]] * (1 + by) for i, by in offsets.items()}
    vggnet.export(net, tmp_path / "net.onnx", end_to_end=True, thresholds=thresholds)
    (decisions,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(
        ["decisions"], {"photo": np.asarray(Image.open(CAT))}
    )
    answers = vggnet.Classifier(net, thresholds=thresholds)(CAT)
    expected = [answers[0].index] if task == "classify" else sorted(tag.index for tag in answers if tag.present)
    assert decisions.nonzero()[0].tolist() == expected


def test_an_oblong_model_needs_its_preprocessing_inside(tmp_path, photos):
    model = network(Protocol("center", (35,), mirror=False), "classify", {"classes": 3}).to_model()
    net = vggnet.nn.network.Network.from_model(replace(model, architecture=replace(model.architecture, image_width=45)))
    vggnet.export(net, tmp_path / "inside.onnx", end_to_end=True)
    assert_same_answers(end_to_end_predictor(tmp_path / "inside.onnx"), net, photos[:3])
    vggnet.export(net, tmp_path / "usual.onnx")
    with pytest.raises(ValueError, match="--end-to-end"):
        Predictor(tmp_path / "usual.onnx")


def test_float16_halves_a_file_and_keeps_weights_outside_its_range(tmp_path):
    net, x = random_net(width=1 / 16, classes=3), torch.rand(2, 3, 224, 224)
    net.conv1_1.weight.mul_(1e-7), net.conv1_1.bias.mul_(1e-7), net.conv2_1.weight.mul_(1e7)
    for suffix in ".onnx", ".safetensors", ".pth":
        vggnet.export(net, whole := tmp_path / f"whole{suffix}")
        vggnet.export(net, half := tmp_path / f"half{suffix}", float16=True)
        assert half.stat().st_size < 0.55 * whole.stat().st_size
        if suffix == ".onnx":
            scores, _ = onnxruntime.InferenceSession(half).run(None, {"image": x.numpy()})
        else:
            scores = vggnet.load(half, convention="torchvision" if suffix == ".pth" else None)(x)
        assert 0 < relative_error(scores, net(x)) < 2e-3


def test_thresholds_are_stored_and_follow_new_labels(command, small_model, tmp_path):
    assert "bee=0.2" in command("export", small_model, "--out", "a.safetensors", "--threshold", "Bee=20%")[1]
    assert open_model(tmp_path / "a.safetensors").task == Task(thresholds=(("bee", 0.2),))
    assert "does not hold" in command("export", "a.safetensors", "--out", "a.pth")[1]
    vggnet.export(tmp_path / "a.safetensors", tmp_path / "a.onnx", labels=list("ABCDEFG"), thresholds={"C": 0.9})
    recorded = onnxruntime.InferenceSession(tmp_path / "a.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(recorded["thresholds"]) == {"B": 0.2, "C": 0.9}


@pytest.mark.parametrize(
    ("variation", "out", "options", "cause"),
    [
        ({}, "a.pth", {"thresholds": {"0": 0.2}}, r"must end in \.onnx or \.safetensors to take --threshold"),
        ({}, "a.safetensors", {"end_to_end": True}, r"must end in \.onnx to take --end-to-end"),
        ({}, "a.onnx", {"thresholds": {"cat": 0.2}}, "no such label"),
        ({"head": False}, "a.onnx", {"end_to_end": True}, "trunk"),
        ({"head": False}, "a.onnx", {"thresholds": {"0": 0.2}}, "trunk"),
        ({"classes": 1}, "a.onnx", {"end_to_end": True}, "single score"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(tmp_path, variation, out, options, cause):
    with pytest.raises(VGGError, match=cause):
        vggnet.export(random_net(**SMALL | variation), tmp_path / out, **options)
    assert not any(tmp_path.iterdir())
