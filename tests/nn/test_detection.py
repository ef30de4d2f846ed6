"""A detector's parts, from networks that differ from the paper's."""

import pytest
import torch
from support import random_net, relative_error

import vggnet
from vggnet.architecture import Architecture, BatchNorm, Conv, FullyConnected, ReLU


def saved(path, in_channels=3, **fc6):
    hidden = FullyConnected("fc6", channels=8, kernel=3, **fc6), BatchNorm("bn6"), ReLU("relu6")
    layers = Conv("conv", channels=4), ReLU("relu"), *hidden, FullyConnected("fc8", channels=2)
    net = random_net(Architecture("small", layers, 5, in_channels=in_channels))
    vggnet.save(net, path / "net.safetensors")
    return net, path / "net.safetensors"


def test_a_dilated_region_head_takes_all_that_its_window_spans(tmp_path):
    net, path = saved(tmp_path, dilation=2, bias=False)
    head, maps = vggnet.RegionHead(path).eval(), net.activations(torch.rand(2, 3, 5, 5), ["relu", "relu6"])
    assert head.side == 5 and relative_error(head(maps["relu"]), maps["relu6"].flatten(1)) < 1e-6


def test_a_grey_backbone_and_a_padded_fc6_are_refused(tmp_path):
    _, path = saved(tmp_path, in_channels=1, extra_padding=1)
    with pytest.raises(vggnet.VGGError, match="3 channels, and small takes 1"):
        vggnet.Backbone(path, tune="conv")
    with pytest.raises(vggnet.VGGError, match="no fc6"):
        vggnet.RegionHead(path)
