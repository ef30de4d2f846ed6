"""The input of other libraries' models: its convention and its size are recorded, recognised, stated or asked for."""

import numpy as np
import pytest
import torch
from other_tools import (
    KERAS_FILES,
    NARROW,
    X,
    caffe_pixels,
    check,
    keras,
    named_layers,
    narrow_vgg,
    refused,
    save_as,
    save_caffe,
    save_keras,
)
from support import MEAN, STD, relative_error, rescaled, roughen, write_noise
from torch import nn
from torchvision.transforms.functional import normalize

import vggnet
from vggnet.weights import conventions

layers = keras.layers
FILES = ["alone.h5", "new.keras", "old.caffemodel", "plain.pth"]
# Oxford's VGG-16, as Keras prints block1_conv1's kernel[0, 0, :, :3]
OXFORD_CORNERS = [[0.42947, 0.11727, 0.03401], [0.55038, 0.02088, 0.09883], [0.48002, -0.17270, 0.03756]]
FACE_MEAN = 93.594, 104.762, 129.186
SMALL = X[..., :8, :8]


def bgr_less(mean, x):
    return x.flip(1) * 255 - torch.tensor(mean)[:, None, None]


@pytest.fixture
def small_trunk(tmp_path):
    trunk = roughen(nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU()))
    torch.save(trunk.state_dict(), tmp_path / "trunk.pth")
    return tmp_path / "trunk.pth", trunk


@pytest.mark.parametrize(
    ("convention", "prepare"),
    [
        ("x/255", lambda x: x),
        ("x / 127.5 - 1", lambda x: 2 * x - 1),
        ("0-255", lambda x: 255 * x),
        ("0,0,0/255,255,255", lambda x: x),
        ("BGR:x/255", lambda x: x.flip(1)),
        ("bgr:torchvision", lambda x: normalize(x.flip(1), MEAN, STD)),
        ("bgr:93.594,104.762,129.186/1,1,1", lambda x: bgr_less(FACE_MEAN, x)),
        ("123.675,116.28,103.53/58.395,57.12,57.375", lambda x: normalize(x, MEAN, STD)),
    ],
)
def test_stated_conventions(small_trunk, convention, prepare):
    path, trunk = small_trunk
    check(path, trunk(prepare(SMALL)), SMALL, convention=convention)


@pytest.mark.parametrize("name", FILES)
def test_only_a_published_trunk_and_head_go_unasked(tmp_path, monkeypatch, name):
    theirs, path = roughen(narrow_vgg([64, *NARROW[1:]])), tmp_path / name
    save_as(theirs, tmp_path, name)
    refused(path, "no published model.*--convention.*x/255")
    theirs.features[0].weight[:3, :, 0, 0] = torch.tensor(OXFORD_CORNERS).T
    save_as(theirs, tmp_path, name)
    refused(path, "retrained from a model that takes the input caffe.*--convention")
    monkeypatch.setattr(conventions, "PUBLISHED_HEAD", [24, 24, 7])
    net = vggnet.load(path)
    assert relative_error(net(X[:1]), theirs(caffe_pixels(X[:1]))) < 1e-4
    assert net.pool1.ceil_mode == (name not in KERAS_FILES)


@pytest.fixture(scope="module")
def torchvisions_filters():
    return vggnet.load("vgg16", head=False).conv1_1.weight.detach()


def test_a_state_dict_that_was_fine_tuned_from_torchvisions_keeps_its_input(tmp_path, torchvisions_filters):
    theirs = roughen(narrow_vgg([64, *NARROW[1:]]))
    theirs.features[0].weight.copy_(torchvisions_filters + 0.02 * torch.randn_like(torchvisions_filters))
    torch.save(theirs.state_dict(), tmp_path / "tuned.pth")
    assert relative_error(vggnet.load(tmp_path / "tuned.pth")(X[:1]), theirs(normalize(X[:1], MEAN, STD))) < 1e-4


def test_the_same_filters_are_asked_about_in_a_keras_file(tmp_path, torchvisions_filters):
    model = keras_trunk(torchvisions_filters + 0.02 * torch.randn_like(torchvisions_filters))
    refused(save_keras(model, tmp_path / "tuned.keras"), "retrained .* torchvision.*--convention")


def keras_trunk(filters):
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(64, 3, padding="same", activation="relu")])
    model.set_weights([filters.permute(2, 3, 1, 0).numpy(), np.zeros(64)])
    return model


def test_torchvisions_filters_take_rgb_in_a_keras_file_too(tmp_path, torchvisions_filters):
    expected = nn.functional.conv2d(normalize(SMALL, MEAN, STD), torchvisions_filters, padding=1).relu()
    check(save_keras(keras_trunk(torchvisions_filters), tmp_path / "hub.keras"), expected, SMALL)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda filters: filters.flip(1), "no published model"),
        (lambda filters: filters / 58, "no published model"),
    ],
)
def test_ported_filters_are_asked_about(tmp_path, torchvisions_filters, change, cause):
    torch.save({"0.weight": change(torchvisions_filters), "0.bias": torch.zeros(64)}, tmp_path / "trunk.pth")
    refused(tmp_path / "trunk.pth", f"{cause}.*--convention")


def small_keras(*first, size=(8, 8)):
    keras.utils.set_random_seed(0)
    conv = layers.Conv2D(4, 3, padding="same", activation="relu")
    head = layers.MaxPooling2D(), layers.Flatten(), layers.Dense(3)
    return keras.Sequential([keras.Input((*size, 3)), *first, conv, *head])


def adapted():
    layer = layers.Normalization()
    layer.adapt(np.random.default_rng(0).uniform(0, (255, 200, 100), (2, 8, 8, 3)))
    return layer


@pytest.mark.parametrize("name", ["whole.h5", "new.keras"])
@pytest.mark.parametrize(
    "first",
    [
        lambda: [layers.RandomFlip(), layers.Rescaling(1 / 127.5, -1)],
        lambda: [layers.Rescaling(1 / 255), layers.Normalization(mean=MEAN, variance=np.square(STD).tolist())],
        lambda: [adapted()],
    ],
)
def test_a_keras_model_may_record_its_input(tmp_path, name, first):
    model = small_keras(*first())
    path = save_keras(model, tmp_path / name)
    check(path, model(SMALL.permute(0, 2, 3, 1) * 255, training=False), SMALL)
    refused(path, "records its own input convention", convention="0-255")
    vggnet.save(vggnet.load(path), ours := tmp_path / "ours.safetensors")
    assert vggnet.describe(path).macs == vggnet.describe(ours).macs > 0  # which needs no convention


def test_a_recorded_rescaling_may_be_said_to_take_bgr(tmp_path):
    model = small_keras(layers.Rescaling(1 / 255))
    expected = model(SMALL.flip(1).permute(0, 2, 3, 1) * 255)
    check(save_keras(model, tmp_path / "new.keras"), expected, SMALL, convention="bgr:x/255")


@pytest.mark.parametrize(
    "first", [lambda: layers.Rescaling(2, -1), layers.Normalization, lambda: layers.Rescaling(255)]
)
def test_preprocessing_that_may_not_take_bytes_is_asked_about(tmp_path, first):
    refused(save_keras(small_keras(first()), tmp_path / "new.keras"), "range that its layer .* is given.*--convention")


@pytest.mark.parametrize(
    ("convention", "fed"),
    [("x/255", lambda x: x), ("bgr:x/255", lambda x: x.flip(1)), ("torchvision", lambda x: x)],
)
def test_recorded_layers_are_applied_to_the_stated_input_unless_it_is_their_output(tmp_path, convention, fed):
    model = small_keras(layers.Normalization(mean=MEAN, variance=np.square(STD).tolist()))
    expected = model(fed(SMALL).permute(0, 2, 3, 1))
    check(save_keras(model, tmp_path / "new.keras"), expected, SMALL, convention=convention)


def test_preprocessing_that_splits_the_channels_is_no_branch(tmp_path):
    image = keras.Input((8, 8, 3))
    model = keras.Model(image, small_keras()(keras.applications.vgg16.preprocess_input(image)))
    check(save_keras(model, tmp_path / "new.keras"), model(SMALL.permute(0, 2, 3, 1) * 255), SMALL, convention="keras")


@pytest.mark.parametrize("old", [False, True])
def test_a_caffe_model_may_record_its_mean(tmp_path, theirs, old):
    path = save_caffe(named_layers(theirs), tmp_path / "face.caffemodel", old, mean=FACE_MEAN)
    check(path, theirs(bgr_less(FACE_MEAN, X)))


@pytest.mark.parametrize(("name", "size"), [("new.keras", 32), ("whole.h5", 50), ("new.weights.h5", 15)])
def test_a_keras_classifier_sees_the_whole_of_a_square_image(tmp_path, name, size):
    model, image = small_keras(size=(size, size)), write_noise(tmp_path / "noise.png", size=(size, size))
    expected = model(rescaled(image, size).movedim(0, -1)[None]).softmax(1)[0].sort(descending=True).values
    path = save_keras(model, tmp_path / name)
    vggnet.export(path, tmp_path / "own.safetensors", convention=f"x/255@{size}")
    for source in (path, tmp_path / "own.safetensors"):
        found = vggnet.Classifier(source, convention=f"x/255@{size}")(image)
        assert relative_error([one.probability for one in found], expected) < 1e-5
        assert (
            str(vggnet.Locator(source, convention=f"x/255@{size}").members[0].protocol)
            == f"dense, shorter side {size} pixels"
        )


@pytest.mark.parametrize(
    ("pooled", "classes", "convention", "scale"),
    [(1, 10, "x/255", 32), (1, 10, "x/255@96", 96), (7, 10, "x/255", 224), (7, 1000, "x/255", 256)],
)
def test_only_imagenets_classifiers_get_its_crop(tmp_path, pooled, classes, convention, scale):
    theirs = narrow_vgg()
    theirs.classifier = nn.Linear(16 * pooled**2, classes)
    torch.save(theirs.state_dict(), tmp_path / "theirs.pth")
    assert vggnet.Classifier(tmp_path / "theirs.pth", convention=convention).members[0].protocol.scales == (scale,)
