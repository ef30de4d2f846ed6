"""Whole Keras models as tutorials build them, against Keras."""

import numpy as np
import pytest
import torch
from other_tools import keras, refused, save_keras
from support import relative_error

import vggnet
from vggnet.weights import open_architecture

layers = keras.layers
Conv, Dense, Norm = layers.Conv2D, layers.Dense, layers.BatchNormalization


def digits():
    return (28, 28, 1), [
        *(Conv(8, 3, activation="relu"), layers.MaxPooling2D(), Conv(16, 3, activation="relu"), layers.MaxPooling2D()),
        *(layers.Flatten(), layers.Dropout(0.5), Dense(10, "softmax")),
    ]


def zero_padded():
    return (20, 20, 3), [
        *(layers.ZeroPadding2D(), Conv(8, 3, activation="relu"), layers.ZeroPadding2D(((0, 1), (0, 1)))),
        *(Conv(8, 3, strides=2, activation="relu"), layers.ZeroPadding2D(2), Conv(6, 3, padding="same")),
        *(layers.MaxPooling2D(), layers.Flatten(), Dense(12, "relu"), Dense(4, "softmax")),
    ]


def normalised():
    return (16, 16, 3), [
        *(Conv(8, 3, padding="same", use_bias=False), Norm(scale=False), layers.Activation("relu")),
        *(layers.MaxPooling2D(), layers.Flatten(), Norm(), layers.Dropout(0.2), Dense(12, use_bias=False)),
        *(Norm(center=False), layers.ReLU(), Dense(9, "relu"), Norm(), Dense(5), Norm(), layers.Softmax()),
    ]


def dilated():
    return (21, 21, 4), [
        *(Conv(8, 4, padding="same", activation="relu"), Conv(8, 3, padding="same", dilation_rate=2, groups=2)),
        *(layers.ReLU(), Conv(8, 3, dilation_rate=3), layers.GlobalMaxPooling2D(), Norm()),
        Dense(3, "softmax", use_bias=False),
    ]


def strided():
    return (60, 60, 3), [
        *(Conv(8, 5, 2, padding="same", activation="relu"), layers.MaxPooling2D(3, 2, padding="same")),
        *(Conv(8, 3, 2, padding="same"), layers.MaxPooling2D(3, 1, padding="same"), layers.AveragePooling2D(4)),
        *(layers.Flatten(), Dense(3, "softmax")),
    ]


TUTORIALS = [digits, zero_padded, normalised, dilated, strided]


def build(shape, stack):
    """With random biases and statistics, in place of a fresh model's zeros and ones."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input(shape), *stack])
    for weight in model.weights:
        if len(weight.shape) == 1:
            weight.assign(
                np.random.uniform(0.2 if weight.name in ("gamma", "moving_variance") else -0.3, 0.5, weight.shape)
            )
    return model


def error(model, path, shape, scale=1, **options):
    """Of the scores, which a softmax gives away but for a constant."""
    x = torch.rand(3, shape[2], *shape[:2])
    net = vggnet.load(path, **options)
    assert relative_error(vggnet.freeze(net)(x), net(x)) < 1e-4
    ours, theirs = net(x), model(x.permute(0, 2, 3, 1) * scale, training=False).log()
    return relative_error(*(scores - scores.mean(1, keepdim=True) for scores in (ours, theirs)))


@pytest.mark.parametrize("name", ["whole.h5", "new.keras"])
@pytest.mark.parametrize("tutorial", TUTORIALS)
def test_a_plain_chain_gives_kerass_scores(tmp_path, tutorial, name):
    shape, stack = tutorial()
    model = build(shape, stack)
    path = save_keras(model, tmp_path / name)
    assert error(model, path, shape, convention="x/255") < 1e-5
    assert open_architecture(path).input_shape == (shape[2], *shape[:2])


def test_a_grey_model_may_record_its_input(tmp_path):
    shape, stack = digits()
    model = build(shape, [layers.Rescaling(1 / 255), layers.Normalization(mean=0.13, variance=0.09), *stack])
    assert error(model, save_keras(model, tmp_path / "new.keras"), shape, scale=255) < 1e-5


def test_a_grey_model_needs_a_convention_for_grey_and_all_its_layers(tmp_path):
    model = build(*digits())
    path = save_keras(model, tmp_path / "new.keras")
    refused(path, "how its 1-channel images are scaled")
    refused(path, "1-channel images, and the stated convention is for 3", convention="torchvision")
    refused(path, "for BGR", convention="bgr:x/255")
    refused(save_keras(model, tmp_path / "new.weights.h5"), "1-channel images.*whole model", convention="x/255")


def test_a_stride_on_any_size_needs_the_size(tmp_path):
    model = build((None, None, 3), [Conv(4, 3, 2, padding="same"), layers.GlobalMaxPooling2D(), Dense(3, "softmax")])
    path = save_keras(model, tmp_path / "new.keras")
    refused(path, "depends on the image's size.*@", convention="x/255")
    for side in (8, 9):
        assert error(model, path, (side, side, 3), convention=f"x/255@{side}") < 1e-5


@pytest.mark.parametrize(
    ("stack", "cause"),
    [
        (lambda: [Conv(4, (1, 3))], r"kernel_size=\[1, 3\], and only square"),
        (lambda: [layers.ZeroPadding2D((1, 2)), Conv(4, 3)], "pads rows and columns alike"),
        (lambda: [layers.ZeroPadding2D(), layers.MaxPooling2D()], "is a ZeroPadding2D"),
        (lambda: [layers.AveragePooling2D(3, padding="same")], "leaves its padding out of the average"),
        (lambda: [layers.MaxPooling2D(2, 1, padding="same")], "padded more at one end"),
        (lambda: [Norm(axis=1)], "along the axis 1"),
    ],
)
def test_what_cannot_be_read_exactly_is_refused(tmp_path, stack, cause):
    model = build((10, 10, 3), [Conv(8, 3), *stack()])
    refused(save_keras(model, tmp_path / "new.keras"), cause, convention="x/255")
