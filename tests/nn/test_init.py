from dataclasses import replace

import pytest
import torch
from support import random_net, relative_error

import vggnet
from vggnet.architecture import Architecture, BatchNorm, Conv, FullyConnected, ReLU

SMALL = {"width": 1 / 8, "size": 32, "classes": 5}


@pytest.mark.parametrize(
    ("scheme", "variance"), [("he", 2 / (9 * 32)), ("glorot", 2 / (9 * 32 + 9 * 64)), ("paper", 1e-4)]
)
def test_variances(scheme, variance):
    net = vggnet.create("vgg11", init=scheme, **SMALL)
    assert net.conv4_1.weight.var().item() == pytest.approx(variance, rel=0.05)
    assert not net.conv4_1.bias.any()
    assert net.convention.std[0] == (1 / 255 if scheme == "paper" else 0.229)


def test_the_identity_scheme_mixes_a_pass_through_with_he():
    weight = vggnet.create("vgg11", init="identity", **SMALL).conv4_1.weight.detach()
    rest = weight - 0.8**0.5 * torch.nn.init.dirac_(torch.empty_like(weight))
    assert rest.var().item() == pytest.approx(0.4 / (9 * 32), rel=0.05)
    assert rest.abs().max() < 0.25


@pytest.mark.parametrize("scheme", ["identity", "paper"])
def test_the_first_layer_is_random_for_any_input_channels(scheme):
    net = vggnet.create(Architecture("bands", (Conv("conv", channels=64, bias=False),), 8, in_channels=12), init=scheme)
    assert net.conv.weight.var().item() == pytest.approx(2 / (9 * 12) if scheme == "identity" else 1e-4, rel=0.05)
    assert net(torch.rand(1, 12, 8, 8)).shape == (1, 64, 8, 8)


def with_norms_in_the_head(*added, classes=2, **first):
    trunk = Conv("conv1_1", channels=4, **first), ReLU("relu1_1"), *added
    head = FullyConnected("fc", channels=classes), BatchNorm("norm")
    return Architecture("small", (*trunk, *head), 8)


def test_a_staged_start_minds_biases_and_the_classes_batch_norm():
    plain, unbiased = with_norms_in_the_head(), with_norms_in_the_head(bias=False)
    assert vggnet.start_from(random_net(with_norms_in_the_head(classes=3)), random_net(plain)) == ["conv1_1"]
    for new, old in [(plain, unbiased), (unbiased, plain)]:
        with pytest.raises(vggnet.VGGError, match=r"conv1_1\.bias .*absent"):
            vggnet.start_from(random_net(new), random_net(old))


@pytest.mark.parametrize(
    ("settings", "grows"),
    [
        ({"dilation": 2, "padding": 2, "bias": False}, True),
        ({"padding_mode": "reflect"}, True),
        ({"dilation": 2}, False),
        ({"extra_padding": 1}, False),
        ({"kernel": 2, "dilation": 2}, False),
    ],
)
def test_a_new_layer_is_the_identity_or_is_refused(settings, grows):
    net, x = random_net(replace(with_norms_in_the_head(), in_channels=1)), torch.rand(2, 1, 8, 8)
    deeper = with_norms_in_the_head(Conv("conv1_2", channels=4, **settings), ReLU("relu1_2"))
    if grows:
        assert relative_error(vggnet.grow(net, deeper).score_map(x), net.score_map(x)) < 1e-6
    else:
        with pytest.raises(vggnet.VGGError, match="conv1_2 cannot start as the identity"):
            vggnet.grow(net, deeper)


def test_a_staged_start_copies_the_papers_layers_by_name():
    shallow, deep = random_net("A", **SMALL), vggnet.create("E", **SMALL)
    names = ["conv1_1", "conv2_1", "conv3_1", "conv3_2", "fc6", "fc7", "fc8"]
    assert vggnet.start_from(deep, shallow) == names
    theirs = shallow.state_dict()
    copied = {key for key, tensor in deep.state_dict().items() if key in theirs and tensor.equal(theirs[key])}
    assert copied == {f"{name}.{role}" for name in names for role in ("weight", "bias")}
    assert "fc8" not in vggnet.start_from(vggnet.create("E", **SMALL | {"classes": 3}), shallow)
    with pytest.raises(vggnet.VGGError, match="same widths"):
        vggnet.start_from(vggnet.create("E", **SMALL | {"width": 1 / 4}), shallow)


@pytest.mark.parametrize(("old", "new"), [("vgg16", "vgg19"), ("vgg11_bn", "vgg19_bn"), ("vgg13", "vgg16_c")])
def test_growing_keeps_the_outputs(old, new, tmp_path):
    net, x = random_net(old, **SMALL), torch.rand(3, 3, 64, 48)
    vggnet.save(vggnet.grow(net, new.removesuffix("_bn")), tmp_path / "grown")
    grown = vggnet.load(tmp_path / "grown")
    assert grown.architecture == vggnet.create(new, **SMALL).architecture
    assert relative_error(grown(x), net(x)) < 1e-6


def test_grown_batch_norm_is_the_identity_in_training_too():
    net, x = random_net("vgg11_bn", **SMALL), torch.rand(32, 3, 32, 32)
    grown = vggnet.grow(net, "vgg13", x)
    assert relative_error(grown(x), net(x)) < 1e-5
    grown.bn1_2.train()
    grown.bn2_2.train()
    assert relative_error(grown(x), net(x)) < 1e-3


def test_what_cannot_grow_is_refused():
    linear = Architecture("linear", (Conv("conv1_1", channels=4), FullyConnected("fc", channels=2)), 8)
    deeper = Architecture("deeper", (linear.layers[0], Conv("conv1_2", channels=4), ReLU("relu1_2")), 8)
    for net, target, cause in [
        (random_net("vgg19", **SMALL), "vgg16", "no 3x3 conv3_4"),
        (random_net("vgg16_c", **SMALL), "vgg19", "no 1x1 conv3_3"),
        (random_net("vgg16", **SMALL), "vgg16", "adds no layer"),
        (random_net("vgg11", **SMALL), "vgg11_lrn", "lrn1 cannot start as the identity"),
        (random_net(linear), deeper, "conv1_2 cannot start as the identity"),
    ]:
        with pytest.raises(vggnet.VGGError, match=cause):
            vggnet.grow(net, target)
