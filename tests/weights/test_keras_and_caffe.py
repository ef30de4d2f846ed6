"""Keras's and Caffe's files, against the tools that write and run them."""

import shutil

import h5py
import numpy as np
import pytest
from other_tools import (
    KERAS_FILES,
    NARROW,
    X,
    caffe_pixels,
    check,
    in_keras,
    keras,
    keras_scores,
    named_layers,
    narrow_vgg,
    opencv_scores,
    refused,
    save_as,
    save_caffe,
    save_keras,
)
from support import relative_error, roughen
from torch import nn

import vggnet


@pytest.fixture(scope="module")
def folder(tmp_path_factory, theirs):
    folder = tmp_path_factory.mktemp("formats")
    save_as(theirs, folder, *KERAS_FILES)
    return folder


@pytest.mark.parametrize("name", KERAS_FILES)
def test_keras_files_give_kerass_scores(folder, theirs, name):
    net = check(folder / name, keras_scores(in_keras(theirs), X), convention="keras")
    assert (net.architecture.name, net.architecture.size, net.pool1.ceil_mode) == ("vgg16", 224, False)


@pytest.mark.parametrize("name", KERAS_FILES)
@pytest.mark.parametrize("widths", [NARROW, [4, "M", 6, 6, "M", 8, "M", 10, "M", 12, "M"]])
def test_keras_layers_need_no_names(tmp_path, name, widths):
    model = in_keras(roughen(narrow_vgg(widths)), named=False)
    check(save_keras(model, tmp_path / name), keras_scores(model, X), convention="keras")


@pytest.mark.parametrize("name", KERAS_FILES)
def test_a_keras_trunk_alone_and_within_a_new_model(tmp_path, theirs, name):
    whole, layers = in_keras(theirs), keras.layers
    trunk = keras.Model(whole.input, whole.get_layer("block5_pool").output)
    check(save_keras(trunk, tmp_path / name), theirs.features(caffe_pixels(X)), convention="keras")
    head = [layers.GlobalAveragePooling2D(), layers.Dense(9, "relu"), layers.Dropout(0.2), layers.Dense(3, "softmax")]
    for layer in trunk.layers:
        layer.trainable = layer.name.startswith("block5")
    head = [keras.Sequential(head[:2]), *head[2:]] if name == "whole.h5" else head
    tuned = keras.Sequential([keras.Input((224, 224, 3)), layers.RandomFlip(), trunk, *head])
    tuned.compile("adam", "mse")
    tuned.optimizer.build(tuned.trainable_variables)
    check(save_keras(tuned, tmp_path / name), keras_scores(tuned, X), convention="keras")


def small_keras(*layers):
    first = keras.layers.Conv2D(4, 3, padding="same", activation="relu")
    return keras.Sequential([keras.Input((20, 20, 3)), *(first if layer == "conv" else layer for layer in layers)])


@pytest.mark.parametrize("name", ["whole.h5", "new.keras"])
def test_a_whole_keras_model_brings_its_own_layers(tmp_path, name):
    layers, x = keras.layers, X[..., :20, :20]
    pools = layers.AveragePooling2D(2), layers.MaxPooling2D(), layers.MaxPooling2D(padding="same")
    model = small_keras(
        layers.Rescaling(1 / 255),
        "conv",
        norm := layers.BatchNormalization(),
        *pools,
        layers.Flatten(),
        layers.Dense(1, "sigmoid"),
    )
    norm.set_weights(np.random.default_rng(0).uniform(0.01, 0.1, (4, 4)))
    path = save_keras(model, tmp_path / name)
    net = vggnet.load(path)
    assert relative_error(net(x).softmax(1)[:, 1:], model(x.permute(0, 2, 3, 1) * 255)) < 1e-5
    assert net.architecture.size == 20
    refused(save_keras(model, tmp_path / "new.weights.h5"), "save the whole model")


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda: keras.layers.LeakyReLU(name="odd"), "odd is a LeakyReLU"),
        (lambda: keras.layers.Conv2D(4, 3, strides=(1, 2), name="odd"), "odd has strides"),
        (lambda: keras.layers.Conv2D(4, 3, activation="gelu", padding="same", name="odd"), "odd has the activation"),
        (lambda: keras.layers.Dense(4, name="odd"), "odd is a Dense"),
    ],
)
def test_a_keras_layer_that_a_vgg_lacks_is_named(tmp_path, layer, cause):
    refused(save_keras(small_keras("conv", layer()), tmp_path / "odd.keras"), cause)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("alone.h5", lambda file: file["fc1"].pop("fc1/bias"), "fc1/bias is missing"),
        ("whole.h5", lambda file: file["model_weights"].pop("block3_conv2"), "layer block3_conv2 is missing"),
        ("new.weights.h5", lambda file: file.pop("layers/dense_1/vars/1"), "a tensor of fc2 is missing"),
        (
            "new.weights.h5",
            lambda file: file.create_dataset("layers/conv2d/vars/2", [4], "f4"),
            "block1_conv1 is extra",
        ),
        ("new.weights.h5", lambda file: file.pop("layers/conv2d_5"), "missing before block3_conv3"),
        ("new.weights.h5", lambda file: file.pop("layers/conv2d_12"), "conv5_3 of VGG-16 is missing"),
        ("new.weights.h5", lambda file: file.pop("layers/dense_2"), "output layer.* is missing"),
        ("new.weights.h5", lambda file: file.pop("layers"), "no Keras layers"),
    ],
)
def test_a_keras_file_is_read_strictly(folder, tmp_path, name, change, cause):
    with h5py.File(shutil.copy(folder / name, tmp_path), "r+") as file:
        change(file)
    refused(tmp_path / name, cause)


@pytest.mark.parametrize("only_weights", [False, True])
@pytest.mark.parametrize("old", [False, True])
def test_caffe_models_give_opencvs_scores_also_at_an_odd_size(tmp_path, theirs, old, only_weights):
    path = save_caffe(named_layers(theirs), tmp_path / "net.caffemodel", old, only_weights)
    for x in (X, X[..., :199, :211]):
        check(path, opencv_scores(path, x), x, convention="caffe")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda layers: layers[:-1], "output layer.* fc7, is missing"),
        (lambda layers: layers[:12] + layers[14:], "missing before conv3_3"),
        (lambda layers: [*layers[:2], ("norm1", nn.LocalResponseNorm(5)), *layers[2:]], "norm1 is a LRN"),
        (
            lambda layers: [("conv1_1", nn.Conv2d(3, 4, 3, bias=False)), *layers[1:]],
            "conv1_1 needs a weight and a bias",
        ),
        (lambda layers: [("conv1_1", nn.Conv2d(3, 4, 3, stride=2)), *layers[1:]], "conv1_1 has a stride"),
    ],
)
def test_a_caffe_model_is_read_strictly(tmp_path, theirs, change, cause):
    refused(save_caffe(change(list(named_layers(theirs))), tmp_path / "net.caffemodel", old=True), cause)
