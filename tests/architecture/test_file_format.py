"""Padding, dilation, biases and input channels in architecture files."""

import json

import pytest
import torch
from chains import architectures
from hypothesis import given
from support import random_net, relative_error
from torch.nn import functional

from vggnet import VGGError
from vggnet.architecture import file_format


@pytest.fixture
def read(tmp_path):
    def read(*layers, **top):
        (tmp_path / "net.json").write_text(json.dumps({"size": 12, "layers": layers} | top))
        return file_format.read(tmp_path / "net.json")

    return read


def conv(**settings):
    return {"kind": "conv", "channels": 4} | settings


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("kernel", "dilation"), [(1, 1), (2, 1), (3, 1), (4, 1), (3, 4), (2, 3)])
def test_padding_by_name_is_pytorchs(read, padding, kernel, dilation):
    module = random_net(read(conv(kernel=kernel, dilation=dilation, padding=padding))).conv1_1
    x = torch.rand(1, 3, 12, 15)
    expected = functional.conv2d(x, module.weight, module.bias, padding=padding, dilation=dilation)
    assert relative_error(module(x), expected) < 1e-6


@pytest.mark.parametrize(
    ("size", "kernel", "stride", "before", "after"),
    [(12, 3, 2, 0, 1), (14, 3, 2, 1, 1), (12, 7, 2, 2, 3), (12, 1, 2, 0, 0), (20, 5, 3, 2, 2)],
)
def test_same_with_a_stride_is_tensorflows_for_the_map_that_arrives(read, size, kernel, stride, before, after):
    architecture = read({"kind": "max_pool"}, conv(kernel=kernel, stride=stride, padding="same"), size=size)
    layer = architecture.layers[-1]
    assert (layer.padding, layer.padding + layer.extra_padding) == (before, after)
    assert architecture.shapes()[layer.name].height == -(-size // 2 // stride)


def test_the_defaults_follow_the_dilation(read):
    layers = conv(dilation=6), conv(kernel=5, dilation=2), {"kind": "fc", "channels": 2, "dilation": 3}
    architecture = read(*layers, size=13, in_channels=1)
    assert [tuple(shape) for shape in architecture.shapes().values()] == [(4, 13, 13), (4, 13, 13), (2, 1, 1)]
    assert architecture.tensor_shapes["conv1_1.weight"] == (4, 1, 3, 3)
    assert architecture.tensor_shapes["fc2.weight"] == (2, 4, 5, 5)


@pytest.mark.parametrize("pool", ["global_average_pool", "global_max_pool"])
def test_the_head_begins_at_a_global_pool_before_batch_norm(read, pool):
    kinds = "relu", pool, "batch_norm", "dropout"
    architecture = read(conv(), *({"kind": kind} for kind in kinds), {"kind": "fc", "channels": 2})
    assert (architecture.head[0].name, architecture.feature_layer) == ("pool1", "relu1_1")


@given(architectures())
def test_a_written_file_reads_back(tmp_path_factory, architecture):
    path = tmp_path_factory.mktemp("written") / "net.json"
    file_format.write(architecture, path)
    assert file_format.read(path) == architecture


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (conv(padding="SAME"), """conv1_1: padding must be a whole number, "same" or "valid", not 'SAME'"""),
        (conv(padding=[1, 1]), "conv1_1: padding must be a whole number"),
        (conv(padding="same", extra_padding=1), "sets extra_padding itself"),
        (conv(padding="same", stride=0), "conv1_1: stride must be"),
        (conv(dilation=0), "conv1_1: dilation must be a whole number of at least 1"),
        (conv(dilation=-2), "conv1_1: dilation must be"),
        (conv(dilation=[2, 2]), "conv1_1: dilation must be"),
        (conv(dilation=6, padding=0), "conv1_1's 13x13 window gets 12x12"),
        (conv(dilation=12, padding_mode="reflect"), "at least 13x13: conv1_1's reflected padding gets 12x12"),
        (conv(padding_mode="circular"), "one of zeros, reflect, replicate, not 'circular'"),
        (conv(bias="no"), "bias must be true or false"),
        (conv(extra_padding=-1), "extra_padding must be"),
        (conv(kind="branched_conv", dilation=2), "branches cannot set"),
        (conv(kind="fc", padding="same"), 'fc1 needs a "kernel"'),
        ({"kind": "max_pool", "padding": "same"}, "pool1: only conv and fc .*round_up"),
        ({"kind": "global_max_pool", "kernel": 2}, "pool1 takes no 'kernel'"),
    ],
)
def test_a_bad_setting_is_named(read, layer, cause):
    with pytest.raises(VGGError, match=f"net.json: .*{cause}"):
        read(layer)


@pytest.mark.parametrize("channels", [0, "grey", 1.5, True, None])
def test_bad_input_channels_are_named(read, channels):
    with pytest.raises(VGGError, match="in_channels must be a whole number"):
        read(conv(), in_channels=channels)
