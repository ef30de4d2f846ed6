import json

import numpy as np
import pytest
import torch

import vggnet
from vggnet.architecture import Architecture, Conv, ReLU, build


@pytest.mark.parametrize(
    ("letter", "name", "parameters", "weight_layers"),
    [
        ("A", "vgg11", 132_863_336, 11),
        ("A-LRN", "vgg11_lrn", 132_863_336, 11),
        ("B", "vgg13", 133_047_848, 13),
        ("C", "vgg16_c", 133_638_952, 16),
        ("D", "vgg16", 138_357_544, 16),
        ("E", "vgg19", 143_667_240, 19),
        ("E_bn", "vgg19_bn", 143_678_248, 19),
        ("VGG-13_5x5", "vgg13_5x5", 134_503_528, 8),
    ],
)
def test_the_papers_networks(letter, name, parameters, weight_layers):
    architecture = build(name)
    assert build(letter) == architecture
    assert vggnet.describe(name).parameters == parameters
    assert sum(isinstance(layer, Conv) for layer in architecture.layers) == weight_layers
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in vggnet.create(name).parameters()) == parameters


def test_the_repr_is_one_short_line():
    assert repr(build("vgg16")) == "<Architecture vgg16: 38 layers, conv1_1 to fc8, input 3x224x224>"
    lone = Architecture("lone", (ReLU("relu"),), 8, in_channels=1, image_width=12)
    assert repr(lone) == "<Architecture lone: 1 layer, relu, input 1x8x12>"


def test_variations_reach_the_module():
    net = vggnet.create("vgg16_c", classes=3, width=0.25, blocks=[1, 2, 4], hidden=20, size=32, batch_norm=True)
    shapes = {key: tuple(tensor.shape) for key, tensor in net.named_parameters() if tensor.ndim == 4}
    assert shapes == {
        "conv1_1.weight": (16, 3, 3, 3),
        "conv2_1.weight": (32, 16, 3, 3),
        "conv2_2.weight": (32, 32, 3, 3),
        "conv3_1.weight": (64, 32, 3, 3),
        "conv3_2.weight": (64, 64, 3, 3),
        "conv3_3.weight": (64, 64, 1, 1),
        "conv3_4.weight": (64, 64, 3, 3),
        "fc6.weight": (20, 64, 4, 4),
        "fc7.weight": (20, 20, 1, 1),
        "fc8.weight": (3, 20, 1, 1),
    }
    assert isinstance(net.bn3_4, torch.nn.BatchNorm2d)


def test_shapes_equal_the_modules():
    net = vggnet.create("vgg11_lrn_bn", width=1 / 16).eval()
    outputs = net.activations(torch.rand(1, 3, 237, 301), net.architecture.names)
    assert {name: output.shape[1:] for name, output in outputs.items()} == net.architecture.shapes(237, 301)


def test_an_architecture_survives_json():
    architecture = build("vgg11_lrn_bn", classes=7, size=64)
    assert Architecture.from_data(json.loads(json.dumps(architecture.to_data()))) == architecture


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: build("vgg17"), "vgg16_c"),
        (lambda: build("vgg16", num_classes=10), "num_classes is not an option"),
        (lambda: build("vgg16", classes=0), "fc8"),
        (lambda: build("vgg16", width=64), "factor"),
        (lambda: build("vgg16", blocks=[2, 0]), "at least one layer"),
        (lambda: Conv("conv", channels=np.int64(8)), "conv: channels .* NumPy integer"),
        (lambda: Conv("conv", channels=True), "conv: channels .* bool"),
        (lambda: Conv("conv", channels=10**9 + 1), "at most 1,000,000,000"),
        (lambda: build("vgg16", size=31), "pool5"),
        (lambda: Architecture("twins", (ReLU("a"), ReLU("a"))), "named a"),
    ],
)
def test_an_impossible_architecture_names_the_cause(make, cause):
    with pytest.raises(vggnet.VGGError, match=cause):
        make()
