"""Other libraries' models that are not one chain from a square image to a softmax."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from other_tools import X, check, keras, named_layers, refused, save_caffe, save_keras
from scipy import ndimage
from support import roughen
from torch import nn

import vggnet

layers = keras.layers


def conv(**options):
    return layers.Conv2D(3, 3, padding="same", activation="relu", **options)


def two_heads(image):
    features = layers.GlobalAveragePooling2D()(conv()(image))
    return keras.Model(image, [layers.Dense(3)(features), layers.Dense(2)(features)])


def shared_layer(image):
    layer = conv()
    return keras.Model(image, layer(layer(image)))


def parallel_trunks(image):
    return keras.Model(image, [conv()(image), conv()(image)])


def nested_heads(image):
    return keras.Model(image, layers.Dense(2)(two_heads(keras.Input((8, 8, 3)))(image)[0]))


def two_inputs(image):
    other = keras.Input((8, 8, 3))
    return keras.Model([image, other], [conv()(image), conv()(other)])


def residual(image):
    features = conv()(image)
    return keras.Model(image, layers.Add()([features, conv()(features)]))


@pytest.mark.parametrize("name", ["whole.h5", "new.keras"])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (two_heads, "one chain"),
        (shared_layer, "one chain"),
        (parallel_trunks, "one chain"),
        (nested_heads, "several outputs"),
        (two_inputs, "several inputs"),
        (residual, "is a Add"),
    ],
)
def test_a_keras_graph_that_is_no_chain_is_refused(tmp_path, name, make, cause):
    refused(save_keras(make(keras.Input((8, 8, 3))), tmp_path / name), cause, convention="x/255")


def test_a_keras_chain_may_give_its_inner_layers_too(tmp_path):
    image, x = keras.Input((8, 8, 3)), X[..., :8, :8]
    inner = conv()(image)
    model = keras.Model(image, [inner, conv()(inner)])
    expected = model(x.permute(0, 2, 3, 1))[1].permute(0, 3, 1, 2)
    check(save_keras(model, tmp_path / "new.keras"), expected, x, convention="x/255")


@pytest.mark.parametrize("only_weights", [False, True])
@pytest.mark.parametrize("bottoms", [{"fc8": "drop6"}, {"conv5_3": "relu5_1"}])
def test_a_caffe_graph_that_is_no_chain_is_refused(tmp_path, theirs, bottoms, only_weights):
    path = save_caffe(named_layers(theirs), tmp_path / "net.caffemodel", False, only_weights, bottoms=bottoms)
    refused(path, "one chain", convention="caffe")


def save_with_head(path, head):
    features = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
    net = roughen(nn.Sequential(OrderedDict(features=features, flatten=nn.Flatten(), classifier=head)))
    torch.save(net.state_dict(), path)
    return net


@pytest.mark.parametrize(
    "heads",
    [
        lambda: {"age": nn.Linear(8, 8), "gender": nn.Linear(8, 2)},
        lambda: {"fc1": nn.Linear(32, 5), "fc2": nn.Linear(32, 2)},
        lambda: {"head1": nn.Sequential(nn.Linear(8, 8)), "head2": nn.Sequential(nn.Linear(8, 3))},
    ],
)
def test_a_state_dict_with_two_heads_is_refused(tmp_path, heads):
    save_with_head(tmp_path / "net.pth", nn.ModuleDict(heads()))
    refused(tmp_path / "net.pth", "two heads", convention="x/255")


def test_named_layers_in_a_row_are_one_head(tmp_path):
    head = OrderedDict(fc1=nn.Linear(32, 6), a=nn.ReLU(), fc2=nn.Linear(6, 6), b=nn.ReLU(), output=nn.Linear(6, 2))
    net, x = save_with_head(tmp_path / "net.pth", nn.Sequential(head)), X[..., :4, :4]
    check(tmp_path / "net.pth", net(x), x, convention="x/255")


def smooth_weights(outputs, channels, height, width):
    """As training leaves them: alike at neighbouring positions."""
    noise = np.random.default_rng(0).normal(size=(outputs, channels, height, width))
    return ndimage.gaussian_filter(noise, (0, 0, 0.7, 0.7), mode="constant").astype(np.float32)


@pytest.mark.parametrize(("height", "width"), [(1, 4), (2, 8), (8, 2), (4, 9), (2, 3), (2, 2), (4, 4), (6, 6)])
def test_a_head_on_an_oblong_map_is_told_from_a_square_one(tmp_path, height, width):
    head, x = nn.Linear(8 * height * width, 200), X[..., : 2 * height, : 2 * width]
    head.weight.data = torch.from_numpy(smooth_weights(200, 8, height, width)).flatten(1)
    net = save_with_head(tmp_path / "net.pth", head)
    if height == width:
        check(tmp_path / "net.pth", net(x), x, convention="x/255")
    else:
        refused(tmp_path / "net.pth", "oblong map", convention="x/255")


def flattening(height, width, head):
    return keras.Sequential([keras.Input((height, width, 3)), conv(), layers.MaxPooling2D(), layers.Flatten(), *head])


@pytest.mark.parametrize("name", ["alone.h5", "new.weights.h5"])
def test_an_oblong_keras_models_weights_alone_are_refused(tmp_path, name):
    refused(save_keras(flattening(4, 16, [layers.Dense(2)]), tmp_path / name), "oblong map", convention="x/255")


def test_keras_weights_show_that_their_map_is_square_or_are_told(tmp_path):
    model, x = flattening(8, 8, [layers.Dense(200)]), X[..., :8, :8]
    path = save_keras(model, tmp_path / "new.weights.h5")
    refused(path, "x/255@8", convention="x/255")
    refused(path, "does not fit images of 16 pixels", convention="x/255@16")
    check(path, model(x.permute(0, 2, 3, 1)), x, convention="x/255@8")
    assert vggnet.describe(path).parameters == model.count_params()
    model.layers[-1].kernel.assign(smooth_weights(200, 3, 4, 4).transpose(2, 3, 1, 0).reshape(-1, 200))
    check(save_keras(model, path), model(x.permute(0, 2, 3, 1)), x, convention="x/255")


@pytest.mark.parametrize("method", ["grad-cam", "layer-cam", "evidence"])
@pytest.mark.parametrize("separate", [False, True])
def test_both_classes_of_one_sigmoid_get_their_own_heat(tmp_path, method, separate):
    """The score counts red against blue, and the image is red on the left and blue on the right."""
    head = [layers.Dense(1), layers.Activation("sigmoid")] if separate else [layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((16, 16, 3)), conv(), layers.GlobalAveragePooling2D(), *head])
    kernel = np.zeros((3, 3, 3, 3))
    kernel[1, 1] = np.eye(3)
    model.set_weights([kernel, np.zeros(3), np.array([[1.0], [0], [-1]]), np.zeros(1)])
    image = np.zeros((16, 16, 3), np.uint8)
    image[:, :8, 0] = image[:, 8:, 2] = 255
    locator = vggnet.Locator(save_keras(model, tmp_path / "new.keras"), convention="x/255")
    blue, red = locator.heat(image, [0, 1], method)
    np.testing.assert_allclose(red, image[..., 0] / 255, atol=1e-4)
    np.testing.assert_allclose(blue, image[..., 2] / 255, atol=1e-4)
    assert [(one.box.xmin, one.box.xmax) for one in locator(image, classes=[0, 1])] == [(8, 16), (0, 8)]
