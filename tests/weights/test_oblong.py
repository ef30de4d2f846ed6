"""Models for oblong images, whose head flattens an oblong map."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from other_tools import keras, save_keras
from PIL import Image
from safetensors import safe_open
from support import CAT, in_float64, random_net, relative_error, roughen, write_noise
from torch import nn
from torchvision.transforms import functional

import vggnet
from vggnet import VGGError
from vggnet.architecture import Architecture, Conv, FullyConnected, MaxPool, ReLU, resolve
from vggnet.effective_field import effective_fields
from vggnet.engine.cpu.engine import CpuEngine
from vggnet.nn.detection import RegionHead

layers = keras.layers
LAYERS = [{"kind": "conv", "channels": 5}, {"kind": "relu"}, {"kind": "max_pool"}, {"kind": "fc", "channels": 4}]


def oblong(rows=3, columns=4, channels=5, hidden=7):
    trunk = Conv("conv1_1", channels=channels), ReLU("relu1_1"), MaxPool("pool1")
    fc6 = FullyConnected("fc6", channels=hidden, kernel=rows, kernel_width=columns)
    chain = (*trunk, fc6, ReLU("relu6"), FullyConnected("fc8", channels=4))
    return Architecture("oblong", chain, 2 * rows, image_width=2 * columns)


def in_keras(height, width):
    blocks = [one for _ in range(5) for one in (layers.Conv2D(6, 3, padding="same"), layers.MaxPooling2D())]
    head = layers.Flatten(), layers.Dense(9, "relu"), layers.Dense(4)
    return keras.Sequential([keras.Input((height, width, 3)), *blocks, *head])


def write_json(path, **data):
    path.write_text(json.dumps({"size": 6, "image_width": 8, "layers": LAYERS} | data))
    return path


@pytest.mark.parametrize(
    ("name", "height", "width"), [("new.keras", 96, 128), ("whole.h5", 130, 70), ("new.keras", 32, 128)]
)
def test_a_whole_keras_model_is_read_exactly(tmp_path, name, height, width):
    model, x = in_keras(height, width), torch.rand(2, 3, height, width)
    path = save_keras(model, tmp_path / name)
    net, expected = vggnet.load(path, convention="x/255"), model(x.permute(0, 2, 3, 1))
    assert net.architecture.input_shape == (3, height, width)
    assert relative_error(net(x), expected) < 1e-5
    assert relative_error(vggnet.freeze(net)(x), expected) < 1e-5
    description = vggnet.describe(path)
    assert description.parameters == model.count_params()
    filtered = (one for one in model.layers if isinstance(one, layers.Conv2D | layers.Dense))
    assert description.macs == sum(np.prod(one.kernel.shape) * np.prod(one.output.shape[1:-1]) for one in filtered)


@pytest.mark.parametrize(("size", "resized"), [((96, 128), (96, 128)), ((60, 200), (96, 320)), ((128, 64), (256, 128))])
def test_an_image_is_rescaled_to_cover_the_centre_crop(tmp_path, size, resized):
    model, photo = in_keras(96, 128), write_noise(tmp_path / "noise.png", size=size)
    path = save_keras(model, tmp_path / "new.keras")
    crop = functional.to_tensor(functional.center_crop(functional.resize(Image.open(photo), resized), (96, 128)))[None]
    assert torch.equal(vggnet.preprocess(photo, vggnet.load(path, convention="x/255")), crop)
    expected = model(crop.permute(0, 2, 3, 1)).softmax(1)[0].sort(descending=True).values
    found = vggnet.Classifier(path, convention="x/255")(photo)
    assert relative_error([one.probability for one in found], expected) < 1e-5


def test_a_state_dict_takes_an_oblong_architecture(tmp_path):
    theirs = roughen(
        nn.Sequential(nn.Conv2d(3, 5, 3, 1, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(60, 4))
    )
    torch.save(theirs.state_dict(), path := tmp_path / "theirs.pth")
    x, architecture = torch.rand(2, 3, 6, 8), write_json(tmp_path / "layers.json")
    assert relative_error(vggnet.load(path, architecture=architecture, convention="x/255")(x), theirs(x)) < 1e-5
    with pytest.raises(VGGError, match="oblong ones of 6x8"):
        vggnet.load(path, architecture=architecture, convention="x/255@6")


@pytest.mark.parametrize("extra", [(0, 0), (5, 2)])
@pytest.mark.parametrize("settings", [(3, 4), (4, 1), (1, 5, 32, 70), (3, 4, 96, 1000)])
def test_the_engine_agrees_with_float64(settings, extra):
    net = random_net(oblong(*settings))
    _, height, width = net.architecture.input_shape
    x = torch.rand(3, 3, height + extra[0], width + extra[1], requires_grad=True)
    expected, frozen = in_float64(net).score_map(x.double()), vggnet.freeze(net)
    with torch.no_grad():
        assert relative_error(frozen.score_map(x), expected) < 1e-5
        assert relative_error(vggnet.freeze(net, precision="fast").score_map(x), expected) < 1e-2
    upstream = torch.randn(expected.shape)
    found, exact = (torch.autograd.grad(y, x, upstream)[0] for y in (frozen.score_map(x), expected))
    assert relative_error(found, exact) < 1e-5
    assert np.array_equal(frozen.to_model().tensors["fc6.weight"], net.fc6.weight)


@pytest.mark.parametrize("precision", ["float32", "fast"])
def test_packing_a_large_head_changes_no_result(precision):
    engine = CpuEngine(random_net(oblong(3, 4, 96, 1000)).to_model(), precision)
    x = torch.rand(1, 3, 6, 8).numpy()
    unpacked, *_, packed = (engine.activations(x, ["fc6"])["fc6"] for _ in range(12))
    assert np.array_equal(unpacked, packed)


def test_files_keep_the_shape(tmp_path):
    net, x = random_net(oblong()), torch.rand(2, 3, 8, 8)
    vggnet.save(net, path := tmp_path / "own.safetensors")
    assert vggnet.load(path).architecture == net.architecture
    assert torch.equal(vggnet.load(path)(x), net(x))
    with safe_open(path, "np") as file:
        assert json.loads(file.metadata()["vggnet"])["version"] == 4
    assert resolve(write_json(tmp_path / "layers.json", **net.architecture.to_data())) == net.architecture
    vggnet.export(path, tmp_path / "own.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "own.onnx")
    assert relative_error(session.run(["score_map"], {"image": x.numpy()})[0], net.score_map(x)) < 1e-5
    assert session.get_modelmeta().custom_metadata_map["image_width"] == "8"


def test_the_module_can_be_changed_and_accelerated():
    net, x = random_net(oblong()), torch.rand(2, 3, 8, 12)
    expected = net.score_map(x)
    assert relative_error(vggnet.accelerate(net).score_map(x), expected) < 1e-5
    linear = nn.Linear(net.fc6.in_features, 7)
    linear.load_state_dict({"weight": net.fc6.weight.flatten(1), "bias": net.fc6.bias})
    net.fc6 = linear
    assert relative_error(net.score_map(x), expected) < 1e-5
    assert relative_error(vggnet.freeze(net).score_map(x), expected) < 1e-5
    assert resolve(net.architecture, classes=9, width=2).tensor_shapes["fc6.weight"] == (14, 10, 3, 4)


def test_the_description_shows_both_sides():
    description = vggnet.describe(oblong())
    assert all(part in str(description) for part in ("at 6x8", " 3x4 ", "smallest input is 6x8"))
    for formula in description.explain("fc6").formulas:
        assert eval(formula.numbers.replace(",", ""), {"floor": int}) == formula.value
    with pytest.raises(VGGError, match="at least 6x8: fc6's 3x4 window gets 4x3"):
        vggnet.describe(oblong(), size=(8, 6))


def test_a_square_shows_neither_field():
    square = oblong(3, 3)
    assert "width" not in square.definition + json.dumps(square.to_data())
    assert square.layers[3].has_plain_window and not oblong().layers[3].has_plain_window


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        ({"kind": "fc", "channels": 4, "padding": 1}, "oblong kernel takes no padding"),
        ({"kind": "fc", "channels": 4, "kernel_width": 2}, 'needs its rows as "kernel"'),
        ({"kind": "fc", "channels": 4, "kernel": 2, "kernel_width": 0}, "kernel_width"),
        ({"kind": "conv", "channels": 4, "stride": 2, "padding": "same"}, "differs between the sides"),
    ],
)
def test_a_wrong_layer_is_refused(tmp_path, layer, cause):
    with pytest.raises(VGGError, match=cause):
        resolve(write_json(tmp_path / "layers.json", layers=[*LAYERS[:3], layer]))


@pytest.mark.parametrize(
    "use",
    [
        lambda path: vggnet.Classifier(path, protocol="ten-crop"),
        lambda path: vggnet.Embedder(path),
        lambda path: vggnet.Locator(path, protocol="center"),
        lambda path: vggnet.export(path, path.with_suffix(".pth")),
        lambda path: vggnet.describe(path, train_size=12),
        lambda path: vggnet.PerceptualLoss({"relu6": 1}, value_range=(0, 1), model=path)(*torch.rand(2, 1, 3, 6, 8)),
        lambda path: effective_fields(path, CAT, "fc6"),
        RegionHead,
    ],
)
def test_what_needs_a_square_says_so(tmp_path, use):
    vggnet.save(random_net(oblong()), path := tmp_path / "own.safetensors")
    with pytest.raises(VGGError, match=r"oblong (ones|images) of 6x8|fc6 is oblong"):
        use(path)


def test_the_commands_classify_but_do_not_train(command, tmp_path):
    vggnet.save(random_net(oblong()), "own.safetensors")
    photos = [write_noise(tmp_path / "data" / str(index % 2) / f"{index}.png", index) for index in range(4)]
    assert command("classify", photos[0], "--model", "own.safetensors")[0] == 0
    assert command("embed", "data", "--model", "own.safetensors", "--protocol", "center", "--out", "x.npz")[0] == 0
    assert command("evaluate", "data", "--model", "own.safetensors")[0] == 0
    status, _, error = command("train", "data", "--model", "own.safetensors", "--out", "run")
    assert status == 2 and "oblong" in error
